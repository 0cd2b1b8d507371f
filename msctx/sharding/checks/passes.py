"""Sees each backward pass of this process, and checks some of them.

In PyNative mode every way to differentiate ends in one method of MindSpore's executor. So this knows which weights
the script trains, inside a sharded network or not.
"""

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mindspore as ms
from mindspore.common.api import _pynative_executor

from msctx.diagnostics import SetupError
from msctx.sharding.axis import RankPosition, Tensor
from msctx.sharding.cells import Cell, is_float, tensors_in
from msctx.sharding.checks import slice_use
from msctx.sharding.checks.copies import Copies
from msctx.sharding.placement import Parameter, is_placed
from msctx.sharding.ranks import Ranks

_FIRST_STEPS = 3
_LONGEST_GAP = 1001  # odd, as every other cube is, so that two networks which take turns are both checked


def is_checked(step: int) -> bool:
    """The first steps are checked, then 8, 27, 64 and the other cubes, and never fewer than one in a thousand."""
    return step <= _FIRST_STEPS or round(step ** (1 / 3)) ** 3 == step or step % _LONGEST_GAP == 0


@dataclass
class _ShardedWeight:
    reference: Callable[[], Parameter | None]  # weak
    is_trainable: bool

    def has_changed(self) -> bool:
        weight = self.reference()
        return weight is not None and weight.requires_grad != self.is_trainable


class PassChecker:
    def __init__(self, place: RankPosition, ranks: Ranks) -> None:
        self.copies = Copies(place, ranks)
        self._sharded: list[_ShardedWeight] = []
        self._passes = 0  # those that all ranks have run since the last `shard`
        self._loss: Tensor = None
        self._is_in_backward = False
        self._is_listening = False

    def watch(self, net: Cell, place: RankPosition, made_by_styles: Iterable[Parameter]) -> None:
        """A style of the user's own may give each of its ranks other parameters."""
        own = {id(each): each for each in made_by_styles}
        known = {id(each.reference()) for each in self._sharded}
        new = [each for each in net.get_parameters() if id(each) not in known]
        self.copies.add_sharded([each for each in new if id(each) not in own], place)
        self.copies.add_sharded(own.values(), place, ["dp"])
        self._sharded += [_ShardedWeight(weakref.ref(each), each.requires_grad) for each in new]
        self._passes = 0
        if not self._is_listening:
            self._is_listening = True
            self._listen()

    def _listen(self) -> None:
        _pynative_executor.end_graph = partial(self._end_forward, _pynative_executor.end_graph)
        for name in ("grad", "grad_aux"):  # before 2.8, a function with further results has a method of its own
            if hasattr(_pynative_executor, name):
                setattr(_pynative_executor, name, partial(self._backward, getattr(_pynative_executor, name)))

    def _end_forward(self, end: Callable[..., Any], function: Any, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        first = next(iter(tensors_in(output)), None)
        self._loss = first if first is not None and is_float(first) and first.size == 1 else None
        return end(function, output, *args, **kwargs)

    def _backward(self, run: Callable[..., Any], function: Any, operation: Any, asked: Any, *args: Any) -> Any:
        backward = partial(run, function, operation, asked, *args)
        loss = self._loss
        self._loss = None
        weights = [each for each in tensors_in(asked) if isinstance(each, ms.Parameter)]
        if self._is_in_backward or not weights:  # recomputation runs a pass inside the pass
            return backward()
        if _is_inside_another_gradient():
            _refuse_second_order(weights)
            return backward()
        self._is_in_backward = True
        try:
            return self._checked(backward, loss, weights)
        finally:
            self._is_in_backward = False

    def _checked(self, backward: Callable[[], Any], loss: Tensor, weights: list[Parameter]) -> Any:
        self.copies.note_trained(weights)
        if not self._is_run_by_all(weights):
            return backward()
        if is_checked(self._passes + 1):
            with slice_use.tracing_gradients(weights):
                gradients = backward()
            self.copies.compare()
            self.copies.note_trained(weights)  # their step is still to come
            if loss is not None:
                slice_use.refuse_unequal_losses(loss, weights)
        else:
            gradients = backward()
        self._passes += 1
        return gradients

    def _is_run_by_all(self, weights: list[Parameter]) -> bool:
        """One rank may train something by itself beside the job, unless the job has nothing else to train."""
        return any(map(is_placed, weights)) or not self._has_trainable_weights()

    def _has_trainable_weights(self) -> bool:
        """All ranks must agree, but each frees a dropped network at its own time. So that counts as it was before."""
        if any(each.has_changed() for each in self._sharded):
            gc.collect()
            for each in filter(_ShardedWeight.has_changed, self._sharded):
                each.is_trainable = not each.is_trainable
        return any(each.is_trainable for each in self._sharded)


def _is_inside_another_gradient() -> bool:
    """The flag alone would not tell: it stays set after a loss function that has raised an error."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return bool(_pynative_executor.grad_flag()) and "_pynative_forward_run" in callers


def _refuse_second_order(weights: list[Parameter]) -> None:
    """The averaging of a weight's gradient is no step of the computation, so it has no derivative."""
    for weight in filter(is_placed, weights):
        raise SetupError(
            f"the gradient of {weight.name} is taken inside another gradient, which a sharded network cannot do. "
            "A gradient of the inputs may be differentiated; take those of the weights outside the loss function"
        )
