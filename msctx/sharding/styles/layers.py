"""Recognises linear layers and attention cells by what they hold, whichever library wrote them."""

from dataclasses import dataclass
from typing import Any

from mindspore import mint, nn

from msctx.sharding.cells import Cell, own_parameters
from msctx.sharding.placement import placement_of

QUERY_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "dim_head")
_WIDTHS = ("hidden_size", "embed_dim", "split_size", "all_head_size", "inner_dim", "kv_inner_dim")

# The usual names of an attention cell's query, key, value and output layers.
PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("to_q", "to_k", "to_v", "to_out.0"),
    ("query", "key", "value", "out"),
    ("wq", "wk", "wv", "wo"),
    ("q", "k", "v", "o"),
)


@dataclass(frozen=True)
class Linear:
    """The dims of its weight for output and input channels, and the dim of the channels in its data."""

    outputs: int
    inputs: int
    channels: int
    operator: str | None = None  # the attribute that multiplies, where the bias is added apart


_LINEAR = {
    nn.Dense: Linear(0, 1, 1, "matmul"),
    nn.Conv2d: Linear(0, 1, 1, "conv2d"),
    nn.Conv3d: Linear(0, 1, 1, "conv3d"),
    mint.nn.Linear: Linear(0, 1, -1),
    mint.nn.Conv1d: Linear(0, 1, 1),
    mint.nn.Conv2d: Linear(0, 1, 1),
    mint.nn.Conv3d: Linear(0, 1, 1),
}


def linear_of(cell: Cell) -> Linear | None:
    """Another library's layer is known by its `out_features` or `nf`. Its weight may be transposed, as in GPT-2."""
    if known := next((linear for kind, linear in _LINEAR.items() if isinstance(cell, kind)), None):
        return known
    parameters = own_parameters(cell)
    if set(parameters) - {"bias"} != {"weight"} or parameters["weight"].ndim != 2:
        return None
    if hasattr(cell, "nf"):
        return Linear(1, 0, -1)
    if hasattr(cell, "out_features"):
        is_transposed = cell.out_features not in (parameters["weight"].shape[0], _whole_shape(cell)[0])
        return Linear(1, 0, -1) if is_transposed else Linear(0, 1, -1)
    return None


def widths(cell: Cell) -> tuple[int, int]:
    """The input and output channels of a whole linear layer."""
    linear = linear_of(cell)
    assert linear
    return _whole_shape(cell)[linear.inputs], _whole_shape(cell)[linear.outputs]


def _whole_shape(cell: Cell) -> tuple[int, ...]:
    return placement_of(own_parameters(cell)["weight"]).shape


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    size: int | None


def heads_of(cell: Cell) -> Heads | None:
    """A Hugging Face attention cell may keep only the size of a head, and leave the counts in its config."""
    size = _first_number(_HEAD_SIZES, cell)
    sources = (cell, getattr(cell, "config", None)) if size else (cell,)
    query = _first_number(QUERY_HEADS, *sources)
    return Heads(query, _first_number(KEY_VALUE_HEADS, *sources) or query, size) if query else None


def local_counts(cell: Cell, ranks: int) -> dict[str, Any]:
    """The attributes with which an attention cell's own code computes one rank's share of the heads."""
    heads = heads_of(cell)
    assert heads
    query = heads.query // ranks
    key_value = max(heads.key_value // ranks, 1)
    counts = dict.fromkeys(QUERY_HEADS, query) | dict.fromkeys(KEY_VALUE_HEADS, key_value)
    local: dict[str, Any] = counts | {"num_key_value_groups": query // key_value}
    for name in _WIDTHS:
        if (width := _first_number([name], cell)) and heads.size in (None, width // heads.query):
            local[name] = width // ranks
    local = {name: value for name, value in local.items() if _first_number([name], cell)}
    if hasattr(cell, "config") and heads.size:
        local["config"] = _LocalConfig(cell.config, counts)
    return local


class _LocalConfig:
    """The model's config, which all of its cells share, with one rank's counts of heads."""

    def __init__(self, config: object, counts: dict[str, int]) -> None:
        vars(self).update({name: count for name, count in counts.items() if hasattr(config, name)}, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)


def _first_number(names: Any, *sources: object) -> int | None:
    values = (getattr(source, name, None) for source in sources for name in names)
    return next((value for value in values if type(value) is int), None)
