"""What transformers calls a decoder's weights."""

import re
from collections.abc import Iterator

from msctx.huggingface.architecture import Architecture, LayerKind

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
# Within a layer. Each is a module, which has a `.weight`, and perhaps a `.bias`.
ATTENTION_NORM = "input_layernorm"
QUERY = "self_attn.q_proj"
KEY = "self_attn.k_proj"
VALUE = "self_attn.v_proj"
OUTPUT = "self_attn.o_proj"
QUERY_NORM = "self_attn.q_norm"
KEY_NORM = "self_attn.k_norm"
MLP_NORM = "post_attention_layernorm"
MLP = "mlp"
ROUTER = "mlp.gate"
# Within an MLP or an expert.
GATE = "gate_proj"
UP = "up_proj"
DOWN = "down_proj"

_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")


def layer(index: int) -> str:
    return f"model.layers.{index}"


def expert(index: int) -> str:
    return f"{MLP}.experts.{index}"


def expert_of(name: str) -> int | None:
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def shapes_of(model: Architecture) -> dict[str, Shape]:
    """Lists every tensor that transformers needs for this model."""
    shapes: dict[str, Shape] = {EMBEDDING: (model.vocab, model.hidden)}
    for index, kind in enumerate(model.layers):
        for module, shape, has_bias in _modules(model, kind):
            shapes[f"{layer(index)}.{module}.weight"] = shape
            if has_bias:
                shapes[f"{layer(index)}.{module}.bias"] = shape[:1]
    shapes[FINAL_NORM] = (model.hidden,)
    if not model.tied_embeddings:
        shapes[HEAD] = (model.vocab, model.hidden)
    return shapes


def _modules(model: Architecture, kind: LayerKind) -> Iterator[tuple[str, Shape, bool]]:
    """Yields each module's name, the shape of its weight, and whether it has a bias."""
    hidden = model.hidden
    yield ATTENTION_NORM, (hidden,), False
    yield QUERY, (model.heads * model.head_size, hidden), model.qkv_bias
    yield KEY, (model.kv_heads * model.head_size, hidden), model.qkv_bias
    yield VALUE, (model.kv_heads * model.head_size, hidden), model.qkv_bias
    yield OUTPUT, (hidden, model.heads * model.head_size), model.output_bias
    if model.qk_norm:
        yield QUERY_NORM, (model.head_size,), False
        yield KEY_NORM, (model.head_size,), False
    yield MLP_NORM, (hidden,), False
    if kind.has_experts:
        yield ROUTER, (model.experts, hidden), False
    width = model.expert_ffn if kind.has_experts else model.ffn
    mlps = map(expert, range(model.experts)) if kind.has_experts else [MLP]
    for mlp in mlps:
        yield f"{mlp}.{GATE}", (width, hidden), model.mlp_bias
        yield f"{mlp}.{UP}", (width, hidden), model.mlp_bias
        yield f"{mlp}.{DOWN}", (hidden, width), model.mlp_bias
