base_config: trainer.yaml
model:
  model_config:
    model_type: qwen3
    architectures: [Qwen3ForCausalLM]
    num_hidden_layers: 4
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 7168
    hidden_act: swiglu
    hidden_dropout: 0.0
    qk_layernorm: true
    add_bias_linear: false
    position_embedding_type: rope
    params_dtype: float32
