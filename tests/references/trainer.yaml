# The least that MindFormers' trainer needs around a model. The files beside this one add the model.
run_mode: train
use_parallel: true
use_legacy: false
context:
  device_target: Ascend
  max_device_memory: 58GB
  jit_config:
    jit_level: O0
parallel:
  parallel_mode: 1
  enable_alltoall: true
  enable_parallel_optimizer: false
parallel_config:
  data_parallel: 8
runner_config:
  batch_size: 1
  sink_mode: false
trainer:
  type: CausalLanguageModelingTrainer
  model_name: reference
optimizer:
  type: AdamW
lr_schedule:
  type: ConstantWarmUpLR
  learning_rate: 0.0001
  total_steps: -1
  warmup_ratio: 0
runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense: 1.0
  use_clip_grad: true
callbacks:
  - type: MFLossMonitor
model:
  model_config:
    hidden_size: 2048
    vocab_size: 32768
    seq_length: 4096
    max_position_embeddings: 32768
    compute_dtype: bfloat16
    use_flash_attention: true
    input_sliced_sig: true
    offset: 0
