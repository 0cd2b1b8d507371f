base_config: trainer.yaml
use_legacy: true
model:
  arch:
    type: LlamaForCausalLM
  model_config:
    type: LlamaConfig
    num_layers: 4
    num_heads: 16
    n_kv_heads: 4
    intermediate_size: 7168
    param_init_type: float32
