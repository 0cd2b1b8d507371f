"""Counts the operations and the bytes of the operators that run in PyNative mode."""

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore.communication import GlobalComm

from msctx.sharding.cells import tensors_in

Tensors = list[Any]

_VIEWS = {
    *("Reshape", "View", "Narrow", "Transpose", "TransposeView", "TransposeExtView", "ExpandDims", "ExpandDimsView"),
    *("Squeeze", "Split", "Chunk", "SliceExtView", "SelectExtView", "BroadcastTo", "BroadcastToView", "typeof"),
}
# The times that each goes round its ring, with the larger of its input and its output.
_ROUNDS = {"AllReduce": 2, "AllGather": 1, "ReduceScatter": 1, "AlltoAll": 1, "AllToAll": 1, "Broadcast": 1}


def _of_product(inputs: Tensors, outputs: Tensors) -> float:
    """Of m x k and k x n, however they are transposed: (m k) (k n) / (m n) is the square of k."""
    first, second, result = (prod(each.shape[-2:]) for each in (inputs[0], inputs[1], outputs[0]))
    return 2 * outputs[0].size * (first * second / max(result, 1)) ** 0.5  # type: ignore[no-any-return]


def _of_layer(inputs: Tensors, outputs: Tensors) -> float:
    """Each output of a linear layer or a convolution takes one row of the weight."""
    return 2.0 * outputs[0].size * prod(inputs[1].shape[1:])  # type: ignore[no-any-return]


def _of_convolution_gradient(inputs: Tensors, outputs: Tensors) -> float:
    """The gradient comes first. The weight, or its gradient, is the smallest tensor with as many dims."""
    alike = [each for each in (*inputs[1:], *outputs) if each.ndim == inputs[0].ndim]
    weight = min(alike, key=lambda each: each.size)
    results = sum(each.ndim == weight.ndim for each in outputs)
    return 2.0 * inputs[0].size * prod(weight.shape[1:]) * results  # type: ignore[no-any-return]


_MATRIX_OPERATIONS: dict[str, Callable[[Tensors, Tensors], float]] = {
    **dict.fromkeys(("MatMul", "MatMulExt", "BatchMatMul", "BatchMatMulExt", "Mm"), _of_product),
    **dict.fromkeys(("Dense", "Conv2D", "Conv3D", "Conv1DExt", "Conv2DExt", "Conv3DExt", "Convolution"), _of_layer),
    **dict.fromkeys(
        ("ConvolutionGrad", "Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv3DBackpropInput"),
        _of_convolution_gradient,
    ),
}
# Products of queries and keys. A backward pass computes the scores again, and has four products of its own.
_ATTENTION_PRODUCTS = {"FlashAttentionScore": 2, "FlashAttentionScoreGrad": 5}


class OperationCounter(ms.MsDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self.matrix_operations = 0.0
        self.attention_operations = 0.0
        self.moved_bytes = 0.0
        self.exchanged: Counter[str] = Counter()  # bytes, by the name of the group

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        result = func(*args)
        if not self.is_paused and func.name not in _VIEWS:
            self._count(func.name, args, tensors_in(args), tensors_in(result))
        return result

    def _count(self, name: str, args: Any, inputs: Tensors, outputs: Tensors) -> None:
        sizes = [each.size * each.itemsize for each in (*inputs, *outputs)]
        if rounds := next((count for kind, count in _ROUNDS.items() if kind in name), 0):
            self.exchanged[_group_in(args)] += rounds * max(sizes)
        elif name in _MATRIX_OPERATIONS:
            self.matrix_operations += _MATRIX_OPERATIONS[name](inputs, outputs)
        elif name in _ATTENTION_PRODUCTS:
            query, key = inputs[:2]
            self.attention_operations += _ATTENTION_PRODUCTS[name] * 2 * query.size * key.shape[-2]
        else:
            self.moved_bytes += sum(sizes)


def _group_in(args: Any) -> str:
    """An operator of `ops` holds its group, and one of `mint` gets it as its last text."""
    held = [each.attrs["group"] for each in args if isinstance(each, ops.Primitive) and "group" in each.attrs]
    texts = [each for each in args if isinstance(each, str)]
    return str(next(iter(held or texts[-1:]), GlobalComm.WORLD_COMM_GROUP))
