base_config: trainer.yaml
callbacks:
  - type: MFLossMonitor
  - type: TopkBiasBalanceCallback
model:
  model_config:
    model_type: deepseek_v3
    architectures: [DeepseekV3ForCausalLM]
    num_hidden_layers: 3
    first_k_dense_replace: 1
    num_nextn_predict_layers: 0
    mtp_loss_scaling_factor: 0.3
    num_attention_heads: 16
    multi_latent_attention: true
    q_lora_rank: 1024
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 192
    qk_layernorm: true
    intermediate_size: 6144
    n_routed_experts: 16
    n_shared_experts: 1
    num_experts_per_tok: 4
    n_group: 1
    topk_group: 1
    moe_intermediate_size: 1024
    moe_shared_expert_intermediate_size: 1024
    moe_grouped_gemm: true
    routed_scaling_factor: 1.0
    moe_router_load_balancing_type: seq_aux_loss
    moe_aux_loss_coeff: 0.001
    scoring_func: sigmoid
    hidden_act: silu
    gated_linear_unit: true
    hidden_dropout: 0.0
    add_bias_linear: false
    position_embedding_type: yarn
    scaling_factor: 40
    beta_fast: 32
    beta_slow: 1
    mscale: 1
    mscale_all_dim: 1
    params_dtype: float32
