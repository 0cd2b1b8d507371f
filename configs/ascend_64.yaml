# A 32B-parameter Qwen3 on eight hosts of eight devices.
base_config: ascend_8.yaml
parallel_config:
  data_parallel: 2
  model_parallel: 8
  pipeline_stage: 4
  micro_batch_num: 32
model:
  model_config:
    num_hidden_layers: 64
    offset: [-1, 1, 1, -1]
    hidden_size: 5120
    intermediate_size: 25600
    num_attention_heads: 64
