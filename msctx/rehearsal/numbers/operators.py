"""The operators that MindFormers' models use and that MindSpore has only for Ascend, written with the CPU's.

They take effect only where a network runs eagerly, with MS_JIT=0. All 16-bit types become float32.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.ops import auto_generate as primitives

Tensor = Any

_native_cast = ops.Cast.__call__
_native_batch_matmul = primitives.BatchMatMul.__call__
_WHOLE_MASK_MODES = (0, 1)
_CAUSAL_MODES = (2, 3)
_BAND_MODES = (4, 8)  # 8 is for packed samples; legacy Llama gives it the band that is causal


def _rms_norm(operator: Any, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = ops.rsqrt(ops.ReduceMean(keep_dims=True)(inputs * inputs, -1) + operator.epsilon)
    return inputs * scale * weight, scale


def _flash_attention(
    operator: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    real_shift: Tensor = None,
    drop_mask: Tensor = None,
    padding_mask: Tensor = None,
    attn_mask: Tensor = None,
    prefix: Tensor = None,
    actual_seq_qlen: Tensor = None,
    actual_seq_kvlen: Tensor = None,
) -> tuple[Tensor, None, None, Tensor]:
    layout = _layout_of(operator)
    if layout not in ("BNSD", "TND") or any(each is not None for each in (real_shift, drop_mask, padding_mask, prefix)):
        raise NotImplementedError(f"Unsupported op [FlashAttentionScore with the layout {layout}, ALiBi or dropout]")
    if layout == "TND":
        query, key, value = (each.transpose(1, 0, 2).expand_dims(0) for each in (query, key, value))
    batch, heads, length, width = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, width)  # consecutive query heads share a key head
    scores = ops.BatchMatMul(transpose_b=True)(grouped, key).reshape(batch, heads, length, -1) * operator.scale_value
    hidden = _hidden_by(operator, length, attn_mask, actual_seq_qlen if layout == "TND" else None)
    weights = ops.Softmax(-1)(scores - ms.Tensor(1e30 * hidden.astype(np.float32)))
    output = ops.BatchMatMul()(weights.reshape(*grouped.shape[:3], -1), value).reshape(batch, heads, length, -1)
    largest = ops.ReduceMax(keep_dims=True)(scores, -1)
    if layout == "TND":
        return largest[0].transpose(1, 0, 2), None, None, output[0].transpose(1, 0, 2)
    return largest, None, None, output


def _layout_of(operator: Any) -> str:
    """MindSpore turns the name into a number."""
    layout = operator.input_layout
    return ("BSH", "BNSD", "SBH", "BSND", "TND", "TH")[layout] if isinstance(layout, int) else str(layout)


def _hidden_by(operator: Any, length: int, mask: Tensor, sample_ends: Tensor) -> Any:
    """Says for each query which keys it does not see. A compressed mask only stands for what `sparse_mode` says."""
    positions = np.arange(length)
    distances = positions[:, None] - positions[None, :]
    if operator.sparse_mode in _WHOLE_MASK_MODES:
        hidden = np.zeros((length, length), bool) if mask is None else mask.asnumpy() != 0
    elif operator.sparse_mode in _CAUSAL_MODES:
        hidden = distances < 0
    elif operator.sparse_mode in _BAND_MODES:
        hidden = (distances > operator.pre_tokens) | (-distances > operator.next_tokens)
    else:
        raise NotImplementedError(f"Unsupported op [FlashAttentionScore with sparse_mode {operator.sparse_mode}]")
    if sample_ends is None:
        return hidden
    samples = np.searchsorted(sample_ends.asnumpy(), positions, side="right")
    return hidden | (samples[:, None] != samples[None, :])


def _batch_matmul(operator: Any, left: Tensor, right: Tensor) -> Tensor:
    if right.ndim < left.ndim:  # the CPU's kernel does not broadcast
        right = right.broadcast_to(left.shape[:-2] + right.shape[-2:])
    return _native_batch_matmul(operator, left, right)


def _cast(operator: Any, inputs: Tensor, dtype: Any) -> Tensor:
    """mcore casts to float16 before attention, whatever the config says."""
    return _native_cast(operator, inputs, ms.float32 if dtype in (ms.float16, ms.bfloat16) else dtype)


def _split_with_size(_operator: Any, inputs: Tensor, sizes: list[int], dim: int = 0) -> tuple[Tensor, ...]:
    """The CPU has this kernel, but its gradient is wrong after a transpose."""
    ends = accumulate(sizes)
    return tuple(inputs.narrow(dim, end - size, size) for size, end in zip(sizes, ends, strict=True))


def _swiglu(_operator: Any, inputs: Tensor, dim: int = -1) -> Tensor:
    gate, up = primitives.Split(dim, 2)(inputs)
    return gate * ops.sigmoid(gate) * up


def _grouped_matmul(_operator: Any, inputs: list[Tensor], weights: list[Tensor], *others: Any) -> list[Tensor]:
    """The last argument says where each expert's tokens end."""
    products = []
    start = 0
    for expert, end in enumerate(others[-1].asnumpy().tolist()):
        if end > start:
            products.append(ops.matmul(inputs[0][start:end], weights[0][expert]))
        start = end
    return [ops.cat(products)]


def _sort(_operator: Any, inputs: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    values = inputs.asnumpy()
    return ms.Tensor(np.sort(values, dim)), ms.Tensor(np.argsort(values, dim, kind="stable"))


def _top_k(_operator: Any, inputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    indexes = ms.Tensor(np.argsort(-inputs.asnumpy(), -1, kind="stable")[..., :count])
    return primitives.GatherD()(inputs, -1, indexes), indexes


def _one_hot(operator: Any, indexes: Tensor, depth: int, on: Tensor, off: Tensor) -> Tensor:
    return ops.OneHot(operator.axis)(indexes, depth, on.float(), off.float()).astype(on.dtype)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    primitives.RmsNorm: _rms_norm,
    primitives.FlashAttentionScore: _flash_attention,
    primitives.BatchMatMul: _batch_matmul,
    ops.Cast: _cast,
    primitives.SplitWithSize: _split_with_size,
    primitives.Swiglu: _swiglu,
    primitives.GroupedMatmul: _grouped_matmul,
    primitives.SortExt: _sort,
    primitives.TopkExt: _top_k,
    primitives.OneHotExt: _one_hot,
    ops.Morph: lambda operator, *inputs: operator.__morph_fn__(*inputs),  # graph mode would inline the function
    ops.MoveTo: lambda _, inputs, *__: inputs,
    primitives.Outer: lambda _, column, row: column.reshape(-1, 1) * row.reshape(1, -1),
    primitives.CumsumExt: lambda _, inputs, dim: ms.Tensor(np.cumsum(inputs.asnumpy(), dim)),
    primitives.FmodScalar: lambda _, inputs, divisor: ms.Tensor(np.fmod(inputs.asnumpy(), divisor)),
    primitives.IndexSelect: lambda _, inputs, dim, indexes: ops.gather(inputs, indexes, dim),
    primitives.ZerosLikeExt: lambda _, inputs, dtype=None: ops.zeros(inputs.shape, dtype or inputs.dtype),
}


def install() -> None:
    for primitive, replacement in _REPLACEMENTS.items():
        primitive.__call__ = replacement
    ms.mint.nn.functional.embedding = lambda tokens, table: ops.gather(table, tokens, 0)


def run_eagerly() -> None:
    """Call this once the network is built: graph mode chooses its class."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    ms.runtime.launch_blocking()
