"""The model's section of a new config, from the config.json of its folder."""

from typing import Any

from msctx.config.schema.releases import MindFormers
from msctx.config.tree import Tree
from msctx.diagnostics import MsctxError, to_yaml
from msctx.job.config_json import Stored, is_plain
from msctx.job.families import AS_LEGACY_LLAMA, Family

_LORA = {"pet_type": "lora", "lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.0}
# MindFormers hides its pad token from attention, and a model's own pad token is often a real one too.
_NO_PAD = {"pad_token_id": -1}
_LEGACY_NAMES = {
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "n_kv_heads",
    "rope_theta": "theta",
    "max_position_embeddings": "max_position_embedding",
    "initializer_range": "init_method_std",
    **{name: name for name in ("hidden_size", "intermediate_size", "vocab_size", "rms_norm_eps")},
    **{name: name for name in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")},
}
# Where Hugging Face's default is not legacy Llama's.
_HUGGING_FACES_DEFAULTS = {"rms_norm_eps": 1e-6, "initializer_range": 0.02}
_LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_WITHOUT_YARN = {"position_embedding_type": "rope", "rotary_scaling_factor": 1.0}  # the factor scales attention too


def mcore_keys(stored: Stored, family: Family, release: MindFormers) -> Tree:
    """The keys of config.json that the family's class reads."""
    conversion = release.conversion(family.name)
    defaults = release.signature("mcore_config", family.name).defaults
    own_fields = {conversion.fields.get(name) for name in defaults}

    def is_read(name: str) -> bool:
        if name in conversion.dropped or name == "use_cache":
            return False
        is_another_name = name in conversion.fields and conversion.fields[name] in own_fields
        return name in defaults or (name in conversion.fields and not is_another_name)

    # null matters only where it replaces a default.
    return {
        name: value for name, value in stored.items() if is_read(name) and (value is not None or defaults.get(name))
    }


def mcore_model(stored: Stored, family: Family, task: str, sequence: int) -> Tree:
    """What mcore needs beyond those keys."""
    model: Tree = {"seq_length": sequence, "compute_dtype": "bfloat16"}
    model["params_dtype"] = "bfloat16" if task in ("lora", "predict") else "float32"
    model |= dict.fromkeys(("layernorm_compute_dtype", "softmax_compute_dtype"), "float32")
    model["rotary_dtype"] = "bfloat16" if task == "predict" else "float32"
    if family.has_qkv_bias:
        model["add_qkv_bias"] = True
    is_latent = "kv_lora_rank" in stored
    if is_latent:
        model |= {"multi_latent_attention": True, "qk_layernorm": True}
        if not stored.get("rope_scaling"):
            model |= _WITHOUT_YARN
    if task == "predict":
        if "tie_word_embeddings" not in stored:
            model["tie_word_embeddings"] = False  # not all have a default
        return model | {"block_size": 32, "num_blocks": 1024}
    model |= {"use_flash_attention": True, "input_sliced_sig": True, "hidden_dropout": 0.0, "offset": 0, **_NO_PAD}
    model |= family.training_keys
    if "router_aux_loss_coef" in stored:
        model["moe_aux_loss_coeff"] = stored["router_aux_loss_coef"]
    if task != "pretrain" and family.balances_on_request and not stored.get("output_router_logits"):
        model["moe_aux_loss_coeff"] = 0.0
    if task == "lora":
        targets = ".*linear_q_up_proj|.*linear_kv_up_proj" if is_latent else ".*linear_qkv"
        frozen = {"freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
        model["pet_config"] = _LORA | {"target_modules": f"{targets}|.*linear_proj"} | frozen
    return model


def legacy_model(stored: Stored, family: Family, task: str, sequence: int) -> Tree:
    given = _HUGGING_FACES_DEFAULTS | {name: value for name, value in stored.items() if value is not None}
    model: Tree = {"type": "LlamaConfig"}
    model |= {ours: given[theirs] for theirs, ours in _LEGACY_NAMES.items() if theirs in given}
    model |= AS_LEGACY_LLAMA[family.name] | _legacy_scaling(stored.get("rope_scaling"))
    model |= {"seq_length": sequence, "compute_dtype": "bfloat16", "use_flash_attention": True}
    model["param_init_type"] = "bfloat16" if task in ("lora", "predict") else "float32"
    model |= dict.fromkeys(("layernorm_compute_type", "softmax_compute_type", "rotary_dtype"), "float32")
    if task == "predict":
        model |= {"use_past": True, "is_dynamic": True, "batch_size": 1, "block_size": 32, "num_blocks": 1024}
    else:
        model |= {"input_sliced_sig": True, "parallel_optimizer": True, "offset": 0, **_NO_PAD}
    if task == "lora":
        model["pet_config"] = _LORA | {"target_modules": ".*wq|.*wk|.*wv|.*wo"}
    return {"arch": {"type": "LlamaForCausalLM"}, "model_config": model}


def legacy_keys(stored: Stored) -> list[str]:
    """The keys of config.json that reach legacy Llama."""
    return [*_LEGACY_NAMES, *(["rope_scaling"] if _legacy_scaling(stored.get("rope_scaling")) else [])]


def _legacy_scaling(scaling: Any) -> Tree:
    if not isinstance(scaling, dict) or "llama3" not in scaling.values():
        return {}
    return {"extend_method": "LLAMA3", "scaling_factor": {name: scaling.get(name) for name in _LLAMA3_SCALING}}


def unknown_keys(stored: Stored, carried: list[str], builder: str) -> list[str]:
    """Lists the keys that mean nothing to transformers. Raises MsctxError for a lost key that changes the model."""
    verdicts = {name: is_plain(name, stored) for name in stored if name not in carried}
    for name, verdict in verdicts.items():
        if verdict is False:
            value = to_yaml(stored[name])[:120]
            raise MsctxError(f"this model has `{name}: {value}`, which init cannot give to {builder}")
    return [name for name, verdict in verdicts.items() if verdict is None]
