"""Batch normalisation over the whole batch, so that the ranks' statistics stay equal and are those of one rank."""

import logging

import mindspore as ms
from mindspore import nn, ops

from msctx.sharding.axis import Axis, Tensor, note_collectives_in_backward
from msctx.sharding.cells import Cell, override


def is_batch_norm(cell: Cell) -> bool:
    return any("BatchNorm" in kind.__name__ for kind in type(cell).__mro__)


def synchronise(path: str, cell: Cell, axis: Axis) -> None:
    if isinstance(cell, nn.BatchNorm1d | nn.BatchNorm2d) and cell.format == "NCHW":
        note_collectives_in_backward()
        override(cell, "bn_train", _over_all_ranks(axis, cell.eps, cell.momentum))
    elif is_batch_norm(cell) and "Sync" not in type(cell).__name__ and not cell._cells:
        logging.getLogger("msctx").warning(
            "%s is a %s, whose statistics will differ between the ranks; use mint.nn.SyncBatchNorm",
            path,
            type(cell).__name__,
        )


def _over_all_ranks(axis: Axis, eps: float, momentum: float) -> object:
    """Takes the place of the layer's operator. AllReduce has its own gradient, and `ms.jit` can compile this."""
    reduce = ops.AllReduce(group=axis.group)

    def normalise(x: Tensor, gamma: Tensor, beta: Tensor, moving_mean: Tensor, moving_variance: Tensor) -> Tensor:
        values = x.astype(ms.float32).reshape(x.shape[0], x.shape[1], -1)
        count = reduce(ops.full((1,), values.shape[0] * values.shape[2], dtype=ms.float32))
        mean = reduce(values.sum((0, 2))) / count
        centred = values - mean.reshape(-1, 1)
        variance = reduce((centred * centred).sum((0, 2))) / count
        unbiased = variance * count / ops.maximum(count - 1, 1)
        ops.assign(moving_mean, ops.stop_gradient(moving_mean + momentum * (mean - moving_mean)))
        ops.assign(moving_variance, ops.stop_gradient(moving_variance + momentum * (unbiased - moving_variance)))
        scale = gamma * ops.rsqrt(variance + eps)
        return ((centred * scale.reshape(-1, 1) + beta.reshape(-1, 1)).reshape(x.shape).astype(x.dtype),)

    return normalise
