base_config: dense.yaml
model:
  model_config:
    model_type: qwen3_moe
    architectures: [Qwen3MoeForCausalLM]
    num_hidden_layers: 2
    num_experts: 16
    num_experts_per_tok: 4
    moe_intermediate_size: 1024
    moe_grouped_gemm: true
    routed_scaling_factor: 1.0
    moe_router_pre_softmax: true
    hidden_act: silu
    gated_linear_unit: true
