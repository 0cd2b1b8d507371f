"""What the keys of a Hugging Face config.json mean, as transformers 4 and 5 write it."""

from collections.abc import Callable, Mapping
from typing import Any

Stored = Mapping[str, Any]

# These describe the file, or a way to run the model. None changes what it computes.
DESCRIPTIVE = frozenset(
    """model_type architectures auto_map _name_or_path _attn_implementation_autoset transformers_version torch_dtype
    dtype use_cache pretraining_tp ep_size output_router_logits initializer_range bos_token_id eos_token_id pad_token_id
    unk_token_id sliding_window max_window_layers quantization_config flash_attn seq_aux aux_loss_alpha
    router_aux_loss_coef""".split()  # noqa: SIM905
)


def _head_size(model: Stored) -> object:
    hidden = model.get("hidden_size")
    heads = model.get("num_attention_heads")
    return model.get("qk_rope_head_dim") or (hidden // heads if type(hidden) is type(heads) is int and heads else None)


# For a class that has no such key: the value that stands for what it builds anyway.
_PLAIN: dict[str, Callable[[Stored], object]] = {
    **dict.fromkeys(("use_sliding_window", "attention_bias", "mlp_bias", "rope_interleaved"), lambda _: False),
    **dict.fromkeys(("embed_layernorm", "share_attention", "share_ffn", "use_qk_norm"), lambda _: False),
    **dict.fromkeys(("decoder_sparse_step", "partial_rotary_factor"), lambda _: 1),
    "attention_dropout": lambda _: 0,
    "mlp_only_layers": lambda _: [],
    "hidden_act": lambda _: "silu",
    "scoring_func": lambda _: "sigmoid",
    "rope_interleave": lambda _: True,
    "rope_scaling": lambda _: None,
    "head_dim": _head_size,
    "qk_head_dim": lambda model: model["qk_head_dim"],  # the sum of two other keys
    "layer_types": lambda model: ["full_attention"] * len(model["layer_types"]),
}
# transformers 5's names.
_RENAMED = {"num_local_experts": "num_experts"}
_IN_ROPE_PARAMETERS = ("rope_theta", "partial_rotary_factor")


def in_older_form(stored: Stored) -> dict[str, Any]:
    """Gives the keys their names in transformers 4, which are those that MindFormers reads."""
    model = {_RENAMED.get(name, name): value for name, value in stored.items()}
    rope = model.get("rope_parameters") or model.get("rope_scaling")
    if isinstance(rope, Mapping):
        scaling = {name: value for name, value in rope.items() if name not in _IN_ROPE_PARAMETERS}
        is_scaled = (scaling.get("rope_type") or scaling.get("type") or "default") != "default"
        model |= {name: rope[name] for name in _IN_ROPE_PARAMETERS if name in rope}
        model["rope_scaling"] = scaling if is_scaled else None
    model.pop("rope_parameters", None)
    return model


def is_plain(name: str, model: Stored) -> bool | None:
    """Whether a model can do without this key of its config.json. None for a key that transformers does not read."""
    if name in DESCRIPTIVE or model[name] is None:
        return True
    try:
        return bool(model[name] == _PLAIN[name](model)) if name in _PLAIN else None
    except TypeError:
        return False
