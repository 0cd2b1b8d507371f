# A 4B-parameter Qwen3 on one host of eight devices, for MindFormers' trainer. Add your `train_dataset`.
base_config: ascend_1.yaml
use_parallel: true
use_legacy: false

parallel:
  parallel_mode: SEMI_AUTO_PARALLEL
  enable_alltoall: true
  enable_parallel_optimizer: true
parallel_config:
  data_parallel: 2
  model_parallel: 2
  pipeline_stage: 2
  micro_batch_num: 16
  use_seq_parallel: true
runner_config:
  batch_size: 1

model:
  model_config:
    model_type: qwen3
    architectures: [Qwen3ForCausalLM]
    num_hidden_layers: 36
    offset: 0
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 151936
    seq_length: 4096
    hidden_act: swiglu
    hidden_dropout: 0.0
    qk_layernorm: true
    add_bias_linear: false
    position_embedding_type: rope
    use_flash_attention: true
    input_sliced_sig: true
    params_dtype: float32
    compute_dtype: bfloat16

trainer: {type: CausalLanguageModelingTrainer, model_name: qwen3}
optimizer: {type: AdamW, betas: [0.9, 0.95]}
lr_schedule: {type: CosineWithWarmUpLR, learning_rate: 0.0003, warmup_ratio: 0.01, total_steps: -1}
runner_wrapper: {type: MFTrainOneStepCell, scale_sense: 1.0, use_clip_grad: true}
callbacks:
  - type: MFLossMonitor

msctx:
  bind_cpus: on
