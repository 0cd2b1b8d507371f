# One Ascend device, and no cluster.
run_mode: train
use_parallel: false
context:
  device_target: Ascend
  mode: GRAPH_MODE
  max_device_memory: 58GB
  jit_config:
    jit_level: O0
