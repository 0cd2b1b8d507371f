"""Adds up gradients over the ranks, in buckets, during and after a backward pass."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import mindspore as ms
from mindspore import mint, ops
from mindspore.common.api import _pynative_executor
from mindspore.ops import constexpr

from msctx.sharding.axis import Axis, Tensor, has_collectives_in_backward, unpacked_means
from msctx.sharding.placement import Parameter, is_counted_here, placement_of
from msctx.sharding.roll_call import Collective, roll_call

BUCKET_ELEMENTS = 1 << 23  # 32 MiB of float32
_CAN_WAIT = hasattr(_pynative_executor, "queue_backward_final_callback")  # not in MindSpore 2.7.0


@dataclass
class _Slot:
    parameter: Callable[[], Parameter]  # a weak reference, since the garbage collector does not see what a hook holds
    arrived: Tensor = None  # what this backward pass will return; it gets its value when the pass ends
    deferred: Tensor = None  # the sum over the earlier micro batches of `accumulated`


class Reducer:
    """Reduces the gradients of parameters that are summed over the same axes, and divided by `replicas`.

    `sliced_over` are the axes along which ranks hold other parts of them.
    """

    defers = False
    holding: ClassVar[list[_Slot]] = []  # the slots that have a deferred gradient
    _made = 0

    def __init__(
        self, axes: Sequence[Axis], replicas: int, inspect: Callable[[], None], sliced_over: Sequence[Axis] = ()
    ) -> None:
        self._axes = axes
        self._replicas = replicas
        self._inspect = inspect
        self._sliced_over = sliced_over
        self._slots: list[_Slot] = []
        self._waiting: list[list[_Slot]] | None = None  # the buckets of the running pass that have not started
        self._started: list[tuple[list[Tensor], Tensor, Any]] = []
        Reducer._made += 1
        if not _CAN_WAIT and axes:
            logging.getLogger("msctx").warning(
                "on this MindSpore, gradients are wrong unless every rank uses the same weights; use 2.7.1 or later"
            )

    def add(self, parameter: Parameter) -> None:
        number = len(self._slots)
        replicas = self._replicas
        arrive = self._arrive
        reducers = tuple(ops.AllReduce(group=axis.group) for axis in self._axes)
        weak_parameter = weakref.ref(parameter)
        self._slots.append(_Slot(weak_parameter))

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

        add_hook(parameter, in_buckets if _CAN_WAIT else at_once)

    def _arrive(self, number: int, gradient: Tensor) -> Tensor:
        slot = self._slots[number]
        total = ms.Tensor(gradient if slot.deferred is None else gradient + slot.deferred)  # see `overwrite`
        if Reducer.defers and self._axes:
            slot.deferred = total
            Reducer.holding.append(slot)
            return ops.zeros_like(gradient)
        if self._waiting is None:
            if self._replicas > 1 and not self._sliced_over:
                roll_call(Collective.BACKWARD)
            self._waiting = list(_buckets(self._slots))
            _pynative_executor.queue_backward_final_callback(self._finish)
        slot.arrived = total
        slot.deferred = None
        while self._may_start_early() and all(each.arrived is not None for each in self._waiting[0]):
            self._start(self._waiting.pop(0))
        return total

    def _may_start_early(self) -> bool:
        """Ranks that take other branches fill a bucket at other moments, so no other collective may come between."""
        is_alone = Reducer._made == 1 and len(self._axes) == 1 and not has_collectives_in_backward()
        return is_alone and len(self._waiting or ()) > 1

    def _start(self, bucket: list[_Slot]) -> None:
        gradients = _arrived(bucket)
        flat = _flat(gradients)
        handle = mint.distributed.all_reduce(flat, group=self._axes[0].group, async_op=True)
        self._started.append((gradients, flat, handle))

    def _finish(self) -> None:
        """MindSpore calls the hook of each weight that was asked for, used or not, so all ranks have the same ones."""
        arrived = _arrived(self._slots)
        buckets = list(map(_arrived, self._waiting or ()))
        started = self._started
        self._started = []
        self._waiting = None
        for slot in self._slots:
            slot.arrived = None
        self._inspect()
        for gradients, flat, handle in started:
            handle.wait()
            self._assign_means(gradients, flat)
        for gradients in filter(None, buckets if self._axes else ()):
            flat = _flat(gradients)
            for axis in self._axes:
                flat = axis.sum(flat)
            self._assign_means(gradients, flat)
        if self._sliced_over:
            _spread_overflow(arrived, self._sliced_over)

    def _assign_means(self, gradients: list[Tensor], sums: Tensor) -> None:
        # An assignment waits for MindSpore's queue, so all means are made before the first.
        for gradient, mean in zip(gradients, unpacked_means(sums, gradients, self._replicas), strict=True):
            gradient.assign_value(mean)


def _arrived(slots: Sequence[_Slot]) -> list[Tensor]:
    return [slot.arrived for slot in slots if slot.arrived is not None]


def _flat(gradients: list[Tensor]) -> Tensor:
    return ops.cat([gradient.reshape(-1).astype(ms.float32, copy=False) for gradient in gradients])


def _spread_overflow(slices: list[Tensor], axes: Sequence[Axis]) -> None:
    """If any rank's slices are not finite, one on each rank becomes NaN. So any loss scaler decides alike on all."""
    mark = ops.stack([each.astype(ms.float32, copy=False).sum() for each in slices]).sum().reshape(1) * 0
    for axis in axes:
        mark = axis.sum(mark)
    smallest = min(slices, key=lambda each: each.size)
    smallest.assign_value(smallest + mark.reshape(()).astype(smallest.dtype))


def accumulated(
    loss_of: Callable[..., Tensor], weights: Sequence[Parameter], batches: Sequence[Sequence[Any]]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the mean loss and gradients of the micro batches, with one exchange of whole weights' gradients.

    Until the last micro batch those gradients come back as zeros. That is right only because they are added here.
    """
    step = ms.value_and_grad(loss_of, None, list(weights))
    losses = []
    sums = [0] * len(weights)
    try:
        for number, batch in enumerate(batches, 1):
            Reducer.defers = number < len(batches)
            loss, gradients = step(*batch)
            losses.append(ops.stop_gradient(loss))
            sums = [gradient + earlier for gradient, earlier in zip(gradients, sums, strict=True)]
    finally:
        Reducer.defers = False
        while Reducer.holding:
            Reducer.holding.pop().deferred = None
    return ops.stack(losses).mean(0), tuple(total / len(batches) for total in sums)


def sum_over_copies(parameter: Parameter, axis: Axis, copies: int) -> None:
    """Neighbours that hold the same key-value head each see the gradient from their own queries."""
    first = axis.index // copies * copies
    add_hook(parameter, lambda gradient: axis.join(gradient.expand_dims(0), 0).narrow(0, first, copies).sum(0))


def global_norm(parameters: Sequence[Parameter], gradients: Sequence[Tensor], world: Axis) -> Tensor:
    """Each element of the whole network's gradients counts once, however it is split or copied."""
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


def add_hook(parameter: Parameter, hook: Callable[[Tensor], Tensor]) -> None:
    """A frozen parameter gets it too, since it may be unfrozen later."""
    is_trained = parameter.requires_grad
    parameter.requires_grad = True
    parameter.register_hook(hook)
    parameter.requires_grad = is_trained


def _buckets(slots: list[_Slot]) -> Iterator[list[_Slot]]:
    """The last trained weights come first, which is how a backward pass usually reaches them."""
    bucket: list[_Slot] = []
    elements = 0
    for slot in reversed(slots):
        parameter = slot.parameter()
        if parameter is None or not parameter.requires_grad:
            continue
        if bucket and elements + parameter.size > BUCKET_ELEMENTS:
            yield bucket
            bucket = []
            elements = 0
        bucket.append(slot)
        elements += parameter.size
    yield bucket


@constexpr(check=False)  # type: ignore[untyped-decorator]
def _is_unknown(value: Any) -> bool:
    return value is None


def _is_compiled() -> bool:
    """The compiler gives a constexpr None in place of a function."""
    return bool(_is_unknown(_any_function))


def _any_function() -> int:
    return 0
