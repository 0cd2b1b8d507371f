"""Small Hugging Face folders, one for each family that `init` knows."""

import json
from pathlib import Path

import pytest

from tests.rules.files import write_safetensors

DENSE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "hidden_act": "silu",
}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 512, "rms_norm_eps": 2e-6}
DENSE |= {"bos_token_id": 1, "eos_token_id": 2, "rope_theta": 500000.0, "tie_word_embeddings": False}
DENSE |= {"torch_dtype": "bfloat16", "transformers_version": "4.51.0", "use_cache": True, "initializer_range": 0.02}
EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "norm_topk_prob": True}
SHARED_EXPERTS = {**EXPERTS, "n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
SHARED_EXPERTS |= {"topk_group": 1, "routed_scaling_factor": 1.5}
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
QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
QWEN3_32B |= {"num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": False}
ONLY_PREDICT = ("telechat", "glm4", "glm4_moe")
NEED_CONVERTED_WEIGHTS = ("deepseek_v3", "telechat3", "telechat3_moe")
OFFERED = [
    *((family, "pretrain") for family in MODELS if family not in ONLY_PREDICT),
    *((family, task) for family in ("llama", "qwen2", "qwen3", "qwen3_moe") for task in ("finetune", "lora")),
    *((family, "predict") for family in MODELS if family != "telechat3_moe"),
]
WORDS = "a b c d e f g ASSISTANT :".split()  # noqa: SIM905


def as_transformers_5_saves(stored):
    rope = {"rope_type": "default", **(stored.get("rope_scaling") or {}), "rope_theta": stored["rope_theta"]}
    rope["rope_type"] = rope.get("type", rope["rope_type"])
    renamed = {"torch_dtype": "dtype", "num_experts": "num_local_experts"}
    kept = {renamed.get(name, name): value for name, value in stored.items() if not name.startswith("rope_")}
    return {"pad_token_id": None, **kept, "rope_parameters": rope, "transformers_version": "5.0.0"}


def write_folder(parent, family, transformers=4, **changes):
    architecture, sizes = MODELS[family]
    folder = parent / family
    folder.mkdir(exist_ok=True)
    stored = {"model_type": family, "architectures": [architecture], **sizes, **changes}
    is_newer = transformers == 5 and "rope_theta" in stored
    (folder / "config.json").write_text(json.dumps(as_transformers_5_saves(stored) if is_newer else stored))
    words = {
        "type": "WordLevel",
        "vocab": {word: n for n, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])},
        "unk_token": "<unk>",
    }
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_weights(folder):
    """Hugging Face's tensors for the folder's config.json. Each is filled with its own number, which this returns."""
    import numpy as np
    from safetensors.numpy import save_file

    shapes = dict(shapes_of(json.loads((folder / "config.json").read_text())))
    numbers = {name: number for number, name in enumerate(shapes, 2)}  # a norm starts at 1
    assert len(numbers) < 256, "bfloat16 holds no more whole numbers"
    tensors = {name: np.full(shape, numbers[name], np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return numbers


def write_sparse_weights(folder, files):
    """The same tensors in several files, with an index. They are holes, so that any size costs nothing."""
    shapes = list(shapes_of(json.loads((folder / "config.json").read_text())))
    size, index = -(-len(shapes) // files), {}
    for number in range(files):
        name, part = f"model-{number + 1:05}-of-{files:05}.safetensors", dict(shapes[number * size :][:size])
        write_safetensors(folder / name, part)
        index |= dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def write_random_weights(folder, layers):
    """bfloat16 at a trained model's scale, in the first layers and outside the layers. The rest is holes."""
    import numpy as np

    from msctx.job.weights import layer_of
    from msctx.system import headers

    write_sparse_weights(folder, 4)
    draw = np.random.default_rng(0)
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            for name, header in headers.safetensors(path).items():
                if (layer_of(name) or 0) < layers:
                    values = 0.02 * draw.standard_normal(header.size // 2, np.float32) + ("norm" in name)
                    file.seek(header.start)
                    (values.view(np.uint32) >> 16).astype(np.uint16).tofile(file)
    return folder


def smollm2():
    """The published folder, from the model hub's cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    except LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


def shapes_of(model):
    hidden, vocab = model["hidden_size"], model["vocab_size"]
    is_telechat2 = model["model_type"] == "telechat"
    yield "transformer.word_embeddings.weight" if is_telechat2 else "model.embed_tokens.weight", (vocab, hidden)
    yield "transformer.ln_f.weight" if is_telechat2 else "model.norm.weight", (hidden,)
    if not model.get("tie_word_embeddings"):
        yield "lm_head.weight", (vocab, hidden)
    for layer in range(model.get("n_layer") or model["num_hidden_layers"]):
        inside = _telechat2_layer(model) if is_telechat2 else [*_attention(model), *_feed_forward(model, layer)]
        norms = [(f"{name}_layernorm.weight", (hidden,)) for name in ("input", "post_attention")]
        prefix = "transformer.h" if is_telechat2 else "model.layers"
        yield from ((f"{prefix}.{layer}.{name}", shape) for name, shape in (*inside, *norms))


def _attention(model):
    family, hidden, heads = model["model_type"], model["hidden_size"], model["num_attention_heads"]
    if "kv_lora_rank" in model:
        query, kv, rotary = model["q_lora_rank"], model["kv_lora_rank"], model["qk_rope_head_dim"]
        plain, value = model["qk_nope_head_dim"], model["v_head_dim"]
        shapes = {"q_a_proj": (query, hidden), "q_a_layernorm": (query,), "q_b_proj": (heads * (plain + rotary), query)}
        shapes |= {"kv_a_proj_with_mqa": (kv + rotary, hidden), "kv_a_layernorm": (kv,)}
        shapes |= {"kv_b_proj": (heads * (plain + value), kv), "o_proj": (hidden, heads * value)}
        return [(f"self_attn.{name}.weight", shape) for name, shape in shapes.items()]
    size = model.get("head_dim", hidden // heads)
    widths = {"q": heads * size, **dict.fromkeys("kv", model["num_key_value_heads"] * size)}
    shapes = {f"self_attn.{name}_proj.weight": (width, hidden) for name, width in widths.items()}
    shapes["self_attn.o_proj.weight"] = (hidden, heads * size)
    if family in ("qwen2", "glm4"):
        shapes |= {f"self_attn.{name}_proj.bias": (width,) for name, width in widths.items()}
    if family.startswith("qwen3"):
        shapes |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    if family == "glm4":
        shapes |= {f"post_{name}_layernorm.weight": (hidden,) for name in ("self_attn", "mlp")}
    return shapes.items()


def _feed_forward(model, layer):
    hidden = model["hidden_size"]
    experts = model.get("num_experts") or model.get("num_local_experts") or model.get("n_routed_experts")

    def gated(prefix, width):
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return [(f"{prefix}.{name}_proj.weight", shape) for name, shape in shapes.items()]

    if model["model_type"] == "glm4":
        width = model["intermediate_size"]
        return [("mlp.gate_up_proj.weight", (2 * width, hidden)), ("mlp.down_proj.weight", (hidden, width))]
    if not experts or layer < model.get("first_k_dense_replace", 0):
        return gated("mlp", model["intermediate_size"])
    width = model["moe_intermediate_size"]
    shapes = [("mlp.gate.weight", (experts, hidden))]
    shapes += [each for expert in range(experts) for each in gated(f"mlp.experts.{expert}", width)]
    if "n_shared_experts" in model:
        shapes += [("mlp.gate.e_score_correction_bias", (experts,)), *gated("mlp.shared_experts", width)]
    return shapes


def _telechat2_layer(model):
    hidden, ffn = model["hidden_size"], model["ffn_hidden_size"]
    kv = 2 * model["num_key_value_heads"] * hidden // model["n_head"]
    shapes = {"self_attention.query": (hidden, hidden), "self_attention.key_value": (kv, hidden)}
    shapes |= {"self_attention.dense": (hidden, hidden), "mlp.down_proj": (hidden, ffn)}
    shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (ffn, hidden))
    biases = [(f"{name}.bias", (hidden,)) for name in ("self_attention.dense", "mlp.down_proj")]
    return [*((f"{name}.weight", shape) for name, shape in shapes.items()), *biases]
