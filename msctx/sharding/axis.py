"""One axis of the mesh in PyNative mode: collectives that know their own gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import nn, ops

Tensor = Any

SPLIT_DIM = "msctx_split_dim"  # set on a parameter that holds only this rank's slice


class _WithGradient(nn.Cell):  # type: ignore[misc]
    def __init__(self, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward, self.backward = forward, backward

    def construct(self, tensor: Tensor) -> Tensor:
        return self.forward(tensor)

    def bprop(self, tensor: Tensor, output: Tensor, gradient: Tensor) -> tuple[Tensor]:
        return (self.backward(gradient),)


@dataclass(frozen=True)
class Axis:
    """Outside a split region every rank holds the same tensors, and the same gradients."""

    size: int
    index: int
    group: str

    def enter(self, tensor: Tensor) -> Tensor:
        """A whole tensor that each rank uses in its own way: the gradients add up."""
        return _WithGradient(_same, self.sum)(tensor)

    def leave(self, tensor: Tensor) -> Tensor:
        """Partial results become their sum."""
        return _WithGradient(self.sum, _same)(tensor)

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        return _WithGradient(lambda whole: self.slice(whole, dim), lambda part: self.join(part, dim))(tensor)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        return _WithGradient(lambda part: self.join(part, dim), lambda whole: self.slice(whole, dim))(tensor)

    def sliced(self, parameter: Any, dim: int) -> Any:
        """This rank's part, as a new parameter: MindSpore remembers the shape of one that it has used."""
        part = ms.Parameter(self.slice(parameter, dim), parameter.name, parameter.requires_grad)
        setattr(part, SPLIT_DIM, dim)
        return part

    # The three below carry no gradient of their own.

    def sum(self, tensor: Tensor) -> Tensor:
        reduce = ops.AllReduce(group=self.group)
        if _on_cpu():  # whose collectives take only float32
            return reduce(tensor.astype(ms.float32).contiguous()).astype(tensor.dtype)
        return reduce(tensor.contiguous())

    def slice(self, tensor: Tensor, dim: int) -> Tensor:
        length = tensor.shape[dim] // self.size
        return ops.gather(tensor, ms.Tensor([*range(self.index * length, (self.index + 1) * length)], ms.int32), dim)

    def join(self, tensor: Tensor, dim: int) -> Tensor:
        if _on_cpu():  # which cannot gather within a group
            parts = [tensor if index == self.index else ops.zeros_like(tensor) for index in range(self.size)]
            return self.sum(ops.cat(parts, dim))
        return ops.cat(ops.chunk(ops.AllGather(group=self.group)(tensor.contiguous()), self.size), dim)


def _same(tensor: Tensor) -> Tensor:
    return tensor * 1  # a new tensor, so that the gradient passes through the cell


def _on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")
