"""One axis of the mesh in PyNative mode: collectives that know their own gradients."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.common._grad_function import _Function
from mindspore.common.api import _pynative_executor
from mindspore.communication import GlobalComm

from msctx.job.mesh import Mesh
from msctx.sharding.placement import Cut, placement_of

Tensor = Any

# HCCL adds none of these. A sum of flags is true where any is.
_SUMMED_AS = {ms.float64: ms.float32, **dict.fromkeys((ms.bool_, ms.uint8, ms.uint16), ms.int32), ms.uint32: ms.int64}


class _WithGradient(_Function):  # type: ignore[misc]
    was_used = False

    @staticmethod
    def forward(saved: Any, forward: Callable[..., Any], backward: Callable[..., Any], *tensors: Tensor) -> Any:
        saved.gradient_of = backward
        return forward(*tensors)

    @staticmethod
    def backward(saved: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        result = saved.gradient_of(*gradients)
        return (None, None, *result) if isinstance(result, tuple) else (None, None, result)


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any], *tensors: Tensor) -> Any:
    """`forward(*tensors)`, whose gradients are `backward` of the results' gradients."""
    note_collectives_in_backward()
    return _WithGradient.apply(forward, backward, *tensors)


def has_collectives_in_backward() -> bool:
    return _WithGradient.was_used


def note_collectives_in_backward() -> None:
    _WithGradient.was_used = True


@dataclass(frozen=True)
class Axis:
    """Outside a split region every rank holds the same tensors, and the same gradients.

    The gradient of each collective is another of them, so that it can be differentiated again.
    """

    size: int
    index: int
    group: str

    def enter(self, tensor: Tensor) -> Tensor:
        """A whole tensor that each rank uses in its own way: the gradients add up."""
        return with_gradient(_same, self.leave, tensor)

    def leave(self, tensor: Tensor) -> Tensor:
        """Partial results become their sum."""
        return with_gradient(self.sum, self.enter, tensor)

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        return with_gradient(lambda whole: self.slice(whole, dim), lambda part: self.gather(part, dim), tensor)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        return with_gradient(lambda part: self.join(part, dim), lambda whole: self.split(whole, dim), tensor)

    def exchange(self, tensor: Tensor, split: int, join: int) -> Tensor:
        """All-to-all: a tensor that is split along `join` becomes one that is split along `split`."""
        return with_gradient(
            lambda part: self._all_to_all(part, split, join), lambda part: self.exchange(part, join, split), tensor
        )

    def sliced(self, parameter: Any, dim: int) -> Any:
        """This rank's part, as a new parameter: MindSpore remembers the shape of one that it has used."""
        return placement_of(parameter).cut(self, Cut(dim)).parameter(self.slice(parameter, dim), like=parameter)

    # Those below carry no gradient of their own. Within a group the CPU can only sum, so the rest is made of that.

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        summed = _collective(
            ops.AllReduce(group=self.group), tensor.astype(_SUMMED_AS.get(tensor.dtype, tensor.dtype), copy=False)
        )
        return summed.astype(tensor.dtype, copy=False)

    def slice(self, tensor: Tensor, dim: int) -> Tensor:
        length = tensor.shape[dim] // self.size
        return _same(tensor.narrow(dim, self.index * length, length))  # a copy, so that the whole can be freed

    def join(self, tensor: Tensor, dim: int) -> Tensor:
        if on_cpu() and self.group != GlobalComm.WORLD_COMM_GROUP:
            zeros = ops.zeros_like(tensor)
            return self.sum(ops.cat([tensor if index == self.index else zeros for index in range(self.size)], dim))
        rows = _collective(ops.AllGather(group=self.group), tensor)
        return rows if dim == 0 else ops.cat(ops.chunk(rows, self.size), dim)

    def sum_and_slice(self, tensor: Tensor) -> Tensor:
        """Reduce-scatter, along the first dim."""
        if on_cpu():
            return self.slice(self.sum(tensor), 0)
        return ops.ReduceScatter(group=self.group)(tensor.contiguous())

    def _all_to_all(self, tensor: Tensor, split: int, join: int) -> Tensor:
        if on_cpu():
            return self.slice(self.join(tensor, join), split)
        return ops.AlltoAll(self.size, split % tensor.ndim, join % tensor.ndim, self.group)(tensor.contiguous())


@dataclass(frozen=True)
class RankPosition:
    """This rank in the mesh of one network. `group` makes a communication group of some ranks, and names it."""

    mesh: Mesh
    rank: int
    group: Callable[[str, list[int]], str]

    def axis(self, name: str) -> Axis:
        ranks = self.mesh.group(name, self.rank)
        return Axis(len(ranks), ranks.index(self.rank), self.group(name, ranks) if len(ranks) > 1 else "")

    @property
    def world(self) -> Axis:
        return Axis(self.mesh.size, self.rank, GlobalComm.WORLD_COMM_GROUP)


def unpacked(packed: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """Views along the last dim, one of each part's size."""
    starts = accumulate((part.size for part in parts), initial=0)
    return [packed.narrow(packed.ndim - 1, start, part.size) for start, part in zip(starts, parts, strict=False)]


def unpacked_means(sums: Tensor, parts: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
    """New tensors, each with its part's shape and type. A view would not do as a gradient: `ops.assign` refuses it."""
    if on_cpu():  # where each operator on a view makes MindSpore's threads wait for one another
        arrays = np.split(sums.asnumpy().ravel() / count, np.cumsum([part.size for part in parts[:-1]], dtype=int))
        means = [ms.Tensor(array.reshape(part.shape)) for array, part in zip(arrays, parts, strict=True)]
    else:
        means = [view.reshape(part.shape) / count for view, part in zip(unpacked(sums, parts), parts, strict=True)]
    return tuple(mean.astype(part.dtype, copy=False) for mean, part in zip(means, parts, strict=True))


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """An operator's result that is assigned a tensor from the host no longer waits for MindSpore's queue.

    The script's next `assign_value` would then free it while an operator reads it. Parameters always wait.
    """
    tensor.assign_value(value if isinstance(tensor, ms.Parameter) else _same(value))


def is_simulated() -> bool:
    """In a dry run, tensors have shapes but no values."""
    return bool(os.environ.get("MS_SIMULATION_LEVEL"))


@contextmanager
def uncast() -> Iterator[None]:
    """Inside a cell with `to_float`, as under amp's O2, MindSpore would cast the inputs of our operators too."""
    _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET)
    try:
        yield
    finally:
        _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)


@uncast()
def _collective(operator: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if on_cpu():  # whose collectives take only float32
        return operator(tensor.astype(ms.float32, copy=False).contiguous()).astype(tensor.dtype, copy=False)
    return operator(tensor.contiguous())


def _same(tensor: Tensor) -> Tensor:
    return ops.logical_and(tensor, tensor) if tensor.dtype == ms.bool_ else tensor * 1  # a new tensor


def on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")
