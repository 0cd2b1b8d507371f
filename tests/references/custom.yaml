run_mode: train
context:
  device_target: CPU
  mode: PYNATIVE_MODE
