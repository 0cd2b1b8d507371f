# A network of your own on eight devices: MindSpore spreads the strategies that you give to the rest.
base_config: ascend_1.yaml
use_parallel: true
parallel:
  parallel_mode: AUTO_PARALLEL
  search_mode: sharding_propagation
parallel_config:
  data_parallel: 4
  model_parallel: 2
msctx:
  sharding:
    blocks.*.up: column
    blocks.*.down: row
    recompute: Block
