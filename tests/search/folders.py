"""Small Hugging Face folders, one for each family that `init` knows."""

import json

DENSE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "hidden_act": "silu",
}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 512, "rms_norm_eps": 1e-6}
DENSE |= {"bos_token_id": 1, "eos_token_id": 2, "rope_theta": 10000.0, "tie_word_embeddings": False}
DENSE |= {"torch_dtype": "bfloat16", "transformers_version": "4.51.0", "use_cache": True, "initializer_range": 0.02}
EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "norm_topk_prob": True}
SHARED_EXPERTS = {**EXPERTS, "n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
SHARED_EXPERTS |= {"topk_group": 1, "routed_scaling_factor": 2.5}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 512, "beta_fast": 32, "beta_slow": 1}
LATENT = {**SHARED_EXPERTS, "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
LATENT |= {"v_head_dim": 128, "num_key_value_heads": 8, "num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
LATENT |= {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TELECHAT2 = {"n_layer": 2, "n_head": 8, "ffn_hidden_size": 1024, "hidden_size": 512, "vocab_size": 1024}

MODELS = {
    "llama": ("LlamaForCausalLM", DENSE | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}}),
    "qwen2": ("Qwen2ForCausalLM", DENSE | {"tie_word_embeddings": True, "use_sliding_window": False}),
    "qwen3": ("Qwen3ForCausalLM", DENSE | {"head_dim": 128, "tie_word_embeddings": True, "sliding_window": None}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DENSE | EXPERTS | {"head_dim": 128, "num_experts": 8, "mlp_only_layers": []}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DENSE | LATENT),
    "telechat3": ("TeleChat3ForCausalLM", DENSE | {"head_dim": 64}),
    "telechat3_moe": ("TeleChat3MoeForCausalLM", DENSE | LATENT),
    "telechat": ("TeleChat2ForCausalLM", TELECHAT2 | {"num_key_value_heads": 4}),
    "glm4": ("Glm4ForCausalLM", DENSE | {"head_dim": 64, "pad_token_id": 0}),
    "glm4_moe": ("Glm4MoeForCausalLM", DENSE | SHARED_EXPERTS | {"head_dim": 64}),
}
ONLY_PREDICT = ("telechat", "glm4", "glm4_moe")
OFFERED = [
    (family, task)
    for family in MODELS
    for task in ("pretrain", "finetune", "lora", "predict")
    if (family != "telechat3_moe" if task == "predict" else family not in ONLY_PREDICT)
]


def write_folder(parent, family, **changes):
    architecture, sizes = MODELS[family]
    folder = parent / family
    folder.mkdir(exist_ok=True)
    stored = {"model_type": family, "architectures": [architecture], **sizes, **changes}
    (folder / "config.json").write_text(json.dumps(stored))
    words = {"type": "WordLevel", "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2}, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
