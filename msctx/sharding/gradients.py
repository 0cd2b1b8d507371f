"""Adds up gradients over the ranks, in buckets, when a backward pass ends."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore.common.api import _pynative_executor
from mindspore.ops import constexpr

from msctx.sharding.axis import Axis, Tensor, unpacked_means
from msctx.sharding.placement import Parameter, is_counted_here, placement_of

BUCKET_ELEMENTS = 1 << 23  # 32 MiB of float32
_CAN_WAIT = hasattr(_pynative_executor, "queue_backward_final_callback")  # not in MindSpore 2.7.0


@dataclass
class _Slot:
    arrived: Tensor = None  # what this backward pass will return; it gets its value when the pass ends
    deferred: Tensor = None  # the sum over the micro batches under `no_sync`


class Reducer:
    """For parameters whose gradients are summed over the same axes, and divided by `replicas`."""

    defers = False

    def __init__(self, axes: Sequence[Axis], replicas: int, inspect: Callable[[], None]) -> None:
        self._axes, self._replicas, self._inspect = axes, replicas, inspect
        self._slots: list[_Slot] = []
        if not _CAN_WAIT:
            logging.getLogger("msctx").warning(
                "on this MindSpore, gradients are wrong unless every rank uses the same weights; use 2.7.1 or later"
            )

    def add(self, parameter: Parameter) -> None:
        number, replicas, arrive = len(self._slots), self._replicas, self._arrive
        reducers = tuple(ops.AllReduce(group=axis.group) for axis in self._axes)
        self._slots.append(_Slot())
        weak_parameter = weakref.ref(parameter)  # the garbage collector does not see what a hook holds

        def at_once(gradient: Tensor) -> Tensor:
            total = ops.cast(gradient, ms.float32)
            for reduce in reducers:
                total = reduce(total.contiguous())
            return ops.cast(total / replicas, gradient.dtype)

        def in_buckets(gradient: Tensor) -> Tensor:
            # The mark keeps MindSpore's parser out of the other branch.
            if _is_compiled():  # @jit.cond: True
                return at_once(gradient)
            else:  # noqa: RET505
                return arrive(number, gradient) if has_last_hook() else at_once(gradient)

        def has_last_hook() -> bool:
            """A hook that the script adds later reads the gradient at once, so that one cannot wait for its bucket."""
            owner = weak_parameter()
            return owner is None or owner.hooks()[-1] is in_buckets

        _add_hook(parameter, in_buckets if _CAN_WAIT else at_once)

    def _arrive(self, number: int, gradient: Tensor) -> Tensor:
        slot = self._slots[number]
        total = ms.Tensor(gradient) if slot.deferred is None else gradient + slot.deferred
        if Reducer.defers:
            slot.deferred = total
            return ops.zeros_like(gradient)
        slot.arrived, slot.deferred = total, None
        _pynative_executor.queue_backward_final_callback(self._finish)
        return total

    def _finish(self) -> None:
        """MindSpore calls the hook of each weight that was asked for, used or not, so all ranks have the same ones."""
        arrived = [slot.arrived for slot in self._slots if slot.arrived is not None]
        for slot in self._slots:
            slot.arrived = None
        if arrived:
            self._inspect()
            for bucket in _buckets(arrived):
                self._reduce(bucket)

    def _reduce(self, bucket: list[Tensor]) -> None:
        flat = ops.cat([gradient.reshape(-1).astype(ms.float32, copy=False) for gradient in bucket])
        for axis in self._axes:
            flat = axis.sum(flat)
        # An assignment waits for MindSpore's queue, so all means are made before the first.
        for gradient, mean in zip(bucket, unpacked_means(flat, bucket, self._replicas), strict=True):
            gradient.assign_value(mean)


@contextmanager
def deferring(enabled: bool) -> Iterator[None]:
    before, Reducer.defers = Reducer.defers, enabled
    try:
        yield
    finally:
        Reducer.defers = before


def watch(parameter: Parameter, inspect: Callable[[], None]) -> None:
    """For a parameter that no Reducer has."""

    def hook(gradient: Tensor) -> Tensor:
        inspect()
        return gradient

    _add_hook(parameter, hook)


def sum_over_copies(parameter: Parameter, axis: Axis, copies: int) -> None:
    """Neighbours that hold the same key-value head each see the gradient from their own queries."""
    first = axis.index // copies * copies
    _add_hook(parameter, lambda gradient: axis.join(gradient.expand_dims(0), 0).narrow(0, first, copies).sum(0))


def global_norm(parameters: Sequence[Parameter], gradients: Sequence[Tensor], world: Axis) -> Tensor:
    """Of the gradients of the whole network: each element counts once, however it is split or copied."""
    whole = split = ms.Tensor([0.0], ms.float32)
    placements = [placement_of(parameter) for parameter in parameters]
    for placement, gradient in zip(placements, gradients, strict=True):
        if not placement.cuts:
            whole = whole + gradient.astype(ms.float32).square().sum()
        elif is_counted_here(placement, world.index):
            split = split + gradient.astype(ms.float32).square().sum()
    if any(placement.cuts for placement in placements):
        split = world.sum(split)
    return (whole + split).sqrt().reshape(())


def _add_hook(parameter: Parameter, hook: Callable[[Tensor], Tensor]) -> None:
    """A frozen parameter gets it too, since it may be unfrozen later."""
    is_trained, parameter.requires_grad = parameter.requires_grad, True
    parameter.register_hook(hook)
    parameter.requires_grad = is_trained


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for gradient in gradients:
        if bucket and elements + gradient.size > BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(gradient)
        elements += gradient.size
    yield bucket


@constexpr(check=False)  # type: ignore[untyped-decorator]
def _is_unknown(value: Any) -> bool:
    return value is None


def _is_compiled() -> bool:
    """The compiler gives a constexpr None in place of a function."""
    return bool(_is_unknown(_any_function))


def _any_function() -> int:
    return 0
