# A MindFormers 2 PyNative file.
checkpoint:
  enable_save: false
training:
  steps: 1
  global_batch_size: 8
  local_batch_size: 1
parallelism:
  data_parallel_shard: -1
model:
  model_type: qwen3
  architectures: Qwen3ForCausalLM
  num_hidden_layers: 2
  hidden_size: 384
  num_attention_heads: 8
  num_key_value_heads: 4
  intermediate_size: 1024
  vocab_size: 1024
  seq_length: 256
optimizer:
  type: AdamW
lr_scheduler:
  type: ConstantWarmUpLR
  learning_rate: 0.0001
  warmup_steps: 0
train_dataset:
  num_parallel_workers: 1
  dataloader:
    type: BlendedMegatronDatasetDataLoader
    datasets_type: GPTDataset
    sizes: [64, 0, 0]
    column_names: [input_ids, labels, loss_mask, position_ids]
    config:
      seq_length: 256
      split: 1, 0, 0
      seed: 1
      eod: 1
      pad: -1
      data_path: ["1", "obs://bucket/corpus"]
      create_attention_mask: false
      create_compressed_eod_mask: false
