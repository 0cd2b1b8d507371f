# A config with one mistake, for `msctx check --fix`.
base_config: ../configs/ascend_8.yaml
lr_schedule:
  learning_rate: 1e-5
