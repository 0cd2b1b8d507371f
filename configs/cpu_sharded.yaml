# Two tensor-parallel ranks on the CPU, for `ctx.shard` in PyNative mode.
base_config: cpu.yaml
parallel:
  parallel_mode: STAND_ALONE
parallel_config:
  data_parallel: 1
  model_parallel: 2
