"""The model that transformers builds from a config.json, for the families whose weights MindFormers can train."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.config.document import read_document
from msctx.config.tree import thaw
from msctx.diagnostics import ConfigError, MsctxError, some_of, to_yaml
from msctx.huggingface.rope import RotaryEmbedding
from msctx.job.config_json import DESCRIPTIVE, Stored, in_older_form, is_plain


class NotCovered(MsctxError):
    """The folder's model has something that msctx does not know. The message says what."""


_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
# The keys that each family's class reads, with transformers' defaults.
_KEYS: dict[str, dict[str, Any]] = {
    "llama": _COMMON
    | {
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "mistral": _COMMON
    | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128, "attention_bias": False},
    "qwen3_moe": _QWEN
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
}
_ALWAYS_QKV_BIAS = ("qwen2",)
_QK_NORM = ("qwen3", "qwen3_moe")
_ONE_WINDOW_FOR_ALL_LAYERS = ("mistral", "qwen3_moe")
# Beyond DESCRIPTIVE: what tools leave in a config.json, and the settings of generation that older folders keep there.
_WITHOUT_EFFECT = (
    "is_llama_config",
    "transformers.js_config",
    "unsloth_fixed",
    "unsloth_version",
    "use_mrope",
    "_attn_implementation",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "torchscript",
    "tokenizer_class",
    "sep_token_id",
    "max_length",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
)


@dataclass(frozen=True)
class LayerKind:
    has_experts: bool
    window: int | None  # the tokens that attention looks back over, the current one included


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: tuple[LayerKind, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab: int
    norm_eps: float
    tied_embeddings: bool
    rope: RotaryEmbedding
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_dropout: float
    experts: int
    experts_per_token: int
    expert_ffn: int
    normalises_top_k: bool

    def layer_parameters(self, kind: LayerKind) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        width = self.experts * self.expert_ffn if kind.has_experts else self.ffn
        return self.hidden * (attention + 3 * width)


def read_architecture(folder: Path) -> Architecture:
    try:
        return architecture_of(thaw(read_document(folder / "config.json", strict_json=True).tree))
    except ConfigError as error:
        raise NotCovered(f"its config.json cannot be read: {error.diagnostics[0].message}") from error


def architecture_of(config_json: Stored, *, strict: bool = True) -> Architecture:
    """Raises NotCovered; if `strict`, also for any unknown key that could change the model."""
    stored = in_older_form(config_json)
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in _KEYS:
        raise NotCovered(f"msctx has no reference for the model_type {to_yaml(family)}, only for {', '.join(_KEYS)}")
    try:
        architecture = _architecture(family, _KEYS[family] | stored)
        unknown = [*_unknown_keys(stored, _KEYS[family]), *architecture.rope.unknown_keys]
        if unknown and strict:
            raise NotCovered(f"msctx does not know {some_of([f'`{name}`' for name in unknown])} of its config.json")
        architecture.rope.rates(1)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise NotCovered(f"its config.json has a value that transformers would refuse: {error!r}") from error
    return architecture


def with_defaults(config_json: Stored) -> dict[str, Any]:
    """Adds the values that transformers takes for the keys that are left out."""
    model = architecture_of(config_json, strict=False)
    derived = {"head_dim": model.head_size, "num_key_value_heads": model.kv_heads}
    return _KEYS[model.family] | dict(config_json) | derived


def _unknown_keys(stored: Stored, read: Mapping[str, Any]) -> list[str]:
    known = {*read, *DESCRIPTIVE, *_WITHOUT_EFFECT} - {"quantization_config", "auto_map"}
    unknown = [name for name, value in stored.items() if name not in known and value is not None]
    # A remote class may compute anything, and quantised weights are no plain numbers.
    unknown = [name for name in unknown if name in DESCRIPTIVE or not is_plain(name, stored)]
    if stored.get("hidden_act", "silu") not in ("silu", "swish"):
        unknown.append(f"hidden_act: {stored['hidden_act']}")
    return unknown


def _architecture(family: str, keys: Stored) -> Architecture:
    read = _KEYS[family]
    heads = int(keys["num_attention_heads"])
    head_size = int(keys["head_dim"] or keys["hidden_size"] // heads)
    has_bias = "attention_bias" in read and bool(keys["attention_bias"])
    has_experts = "num_experts" in read
    return Architecture(
        family=family,
        layers=tuple(_layer_kind(family, keys, layer) for layer in range(keys["num_hidden_layers"])),
        hidden=int(keys["hidden_size"]),
        heads=heads,
        kv_heads=int(keys["num_key_value_heads"] or heads),
        head_size=head_size,
        ffn=int(keys["intermediate_size"]),
        vocab=int(keys["vocab_size"]),
        norm_eps=float(keys["rms_norm_eps"]),
        tied_embeddings=bool(keys["tie_word_embeddings"]),
        rope=RotaryEmbedding(
            float(keys["rope_theta"]), head_size, int(keys["max_position_embeddings"]), keys["rope_scaling"] or {}
        ),
        qk_norm=family in _QK_NORM,
        qkv_bias=has_bias or family in _ALWAYS_QKV_BIAS,
        output_bias=has_bias,
        mlp_bias="mlp_bias" in read and bool(keys["mlp_bias"]),
        attention_dropout=float(keys["attention_dropout"] or 0),
        experts=int(keys["num_experts"]) if has_experts else 0,
        experts_per_token=int(keys["num_experts_per_tok"]) if has_experts else 0,
        expert_ffn=int(keys["moe_intermediate_size"]) if has_experts else 0,
        normalises_top_k=has_experts and bool(keys["norm_topk_prob"]),
    )


def _layer_kind(family: str, keys: Stored, layer: int) -> LayerKind:
    has_experts = False
    if "num_experts" in _KEYS[family] and keys["num_experts"]:
        is_dense = layer in (keys["mlp_only_layers"] or ())
        has_experts = not is_dense and (layer + 1) % keys["decoder_sparse_step"] == 0
    return LayerKind(has_experts, _window(family, keys, layer))


def _window(family: str, keys: Stored, layer: int) -> int | None:
    if "sliding_window" not in _KEYS[family] or not keys.get("use_sliding_window", True):
        return None
    if family in _ONE_WINDOW_FOR_ALL_LAYERS:
        slides = True
    elif keys["layer_types"]:
        slides = keys["layer_types"][layer] == "sliding_attention"
    else:
        slides = layer >= keys["max_window_layers"]
    return int(keys["sliding_window"]) if slides and keys["sliding_window"] else None
