"""Runs a network before and after it is sharded, and names the first cell or gradient that differs."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np

from msctx.diagnostics import MsctxError
from msctx.sharding import comparison
from msctx.sharding.assignment import CellPlan
from msctx.sharding.axis import RankPosition, is_simulated
from msctx.sharding.cells import Cell, evaluating, in_evaluation_mode, is_float, overriding, tensors_in
from msctx.sharding.misuse import VERIFYING
from msctx.sharding.placement import placement_of
from msctx.sharding.policy import PolicyError
from msctx.sharding.randomness import RandomSnapshot
from msctx.sharding.state.pretrained import some
from msctx.sharding.styles.tensor_parallel import Column

Recorded = list[tuple[Any, float]]  # each tensor's values, and the gap that rounding explains


@dataclass(frozen=True)
class _Call:
    inputs: Recorded
    outputs: Recorded


class Reference:
    """What each cell of the whole network took and gave. `inputs` are its arguments: a tuple, or a dict by name."""

    def __init__(self, net: Cell, plans: Mapping[str, CellPlan], inputs: Any, place: RankPosition) -> None:
        self._net = net
        self._plans = plans
        self._place = place
        self._moment = RandomSnapshot()
        self._kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
        positional = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        self._args = () if self._kwargs else positional
        self._running: list[str] = []
        self._calls = self._record()
        if not self._calls["", 0].outputs:
            raise PolicyError("`verify` found no tensor in the network's output; make it return a tuple or a dict")
        self._gradients = self._whole_gradients()

    def compare(self) -> None:
        """Compares the recording with the network as it is now. Every rank raises, or none."""
        place = self._place
        try:
            self._record()  # some styles test themselves in their first call
            calls = self._record()
        except (MsctxError, RuntimeError, ValueError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise PolicyError(f"{self._described(self._running[-1])} fails when it is sharded: {cause}") from error
        is_wrong = not is_simulated() and not _agree(calls["", 0].outputs, self._calls["", 0].outputs, place)
        anywhere = place.world.sum(ms.Tensor([float(is_wrong)], ms.float32))
        if not is_simulated() and anywhere.asnumpy().item():
            at_fault = self._described(self._first_at_fault(calls, place)) if is_wrong else "on another rank, a cell"
            raise PolicyError(
                f"{at_fault} gives other results when it is sharded. A layer with several projections needs "
                "Column(fused=...), and a norm across split channels the style norm. Build the network again"
            )
        is_whole = [each.shape for each, _ in calls["", 0].outputs] == [
            each.shape for each, _ in self._calls["", 0].outputs
        ]
        if self._gradients and is_whole:
            self._compare_gradients(self._gradients, max(each for call in calls.values() for _, each in call.outputs))

    def _whole_gradients(self) -> dict[str, Any]:
        """Averaged over the data-parallel ranks, as they will be. A network that only predicts may have none."""
        replicas = self._place.axis("dp")
        try:
            gradients = {} if is_simulated() else self._gradients_now()
            for gradient in gradients.values():
                gradient.asnumpy()  # MindSpore raises only now
        except (RuntimeError, TypeError, ValueError, StopIteration) as error:
            cause = str(error).strip().partition("\n")[0]
            logging.getLogger("msctx").warning("`verify` compares no gradients, since there are none here: %s", cause)
            return {}
        return {
            path: comparison.values(replicas.sum(each.astype(ms.float32))) / replicas.size
            for path, each in gradients.items()
        }

    def _compare_gradients(self, wholes: Mapping[str, Any], rounding: float) -> None:
        parameters = dict(self._net.parameters_and_names())
        # A gradient that is zero by symmetry, as that of the keys' bias, is all rounding.
        floor = max(float(np.linalg.norm(each)) for each in wholes.values()) * 1e-2
        wrong = []
        for path, part in self._gradients_now().items():
            gradient = comparison.values(placement_of(parameters[path]).joined(part))
            if path in wholes and gradient.shape == wholes[path].shape:
                size = max(float(np.linalg.norm(wholes[path])), floor)
                if np.linalg.norm(gradient - wholes[path]) > 10 * rounding * size:
                    wrong.append(path)
        if self._place.world.sum(ms.Tensor([float(bool(wrong))], ms.float32)).asnumpy().item():
            raise PolicyError(
                f"the outputs agree, but {some(wrong) or 'on another rank, a weight'} got another gradient. "
                "A weight that meets split tensors needs a style, such as per_head. Build the network again"
            )

    def _gradients_now(self) -> dict[str, Any]:
        """Differentiates a fixed, random mix of the first output."""
        trained = {
            path: each for path, each in self._net.parameters_and_names() if each.requires_grad and is_float(each)
        }

        def loss() -> Any:
            output = next(filter(is_float, tensors_in(self._net(*self._args, **self._kwargs))))
            mix = ms.Tensor(np.random.default_rng(0).normal(size=output.shape), ms.float32)
            return (output.astype(ms.float32) * mix).sum()

        with overriding(self._net, {VERIFYING: True}), in_evaluation_mode(self._net), self._moment.replayed():
            gradients = ms.grad(loss, None, list(trained.values()))() if trained else ()
        return dict(zip(trained, gradients, strict=True))

    def _first_at_fault(self, calls: Mapping[tuple[str, int], _Call], place: RankPosition) -> str:
        """The first to get the same inputs and give other outputs. A fused column's outputs are in another order."""
        for key, call in calls.items():
            whole = self._calls.get(key)
            is_column = any(isinstance(style, Column) for style in self._plans[key[0]].styles)
            if not whole or is_column or not _agree(call.inputs, whole.inputs, place):
                continue
            if not _agree(call.outputs, whole.outputs, place):
                return key[0]
        return ""

    def _described(self, path: str) -> str:
        inside = [
            f"{other} ({plan.styles[0].name})"
            for other, plan in self._plans.items()
            if plan.styles and other != path and other.startswith(f"{path}.".lstrip("."))
        ]
        return (path or "the network") + (f", which holds {', '.join(inside[:6])}," if inside else "")

    def _record(self) -> dict[tuple[str, int], _Call]:
        """The key is a path and the number of the call. The calls are in the order in which they end."""
        calls: dict[tuple[str, int], _Call] = {}
        counts: Counter[str] = Counter()

        def recording(path: str, construct: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                inputs = _recorded((args, kwargs))
                self._running.append(path)
                output = construct(*args, **kwargs)
                self._running.pop()
                calls[path, counts[path]] = _Call(inputs, _recorded(output))
                counts[path] += 1
                return output

            return run

        with ExitStack() as stack, evaluating(self._net), self._moment.replayed():
            for path, plan in self._plans.items():
                stack.enter_context(overriding(plan.cell, {"construct": recording(path, plan.cell.construct)}))
            self._net(*self._args, **self._kwargs)
        return calls


def _recorded(value: Any) -> Recorded:
    return [(comparison.values(tensor), comparison.tolerance(tensor)) for tensor in tensors_in(value)]


def _agree(parts: Recorded, wholes: Recorded, place: RankPosition) -> bool:
    if len(parts) != len(wholes):
        return False
    return all(
        any(comparison.gap(part, share) <= tolerance for share in _shares(whole, part.shape, place))
        for (part, tolerance), (whole, _) in zip(parts, wholes, strict=True)
    )


def _shares(whole: Any, shape: tuple[int, ...], place: RankPosition) -> list[Any]:
    """The blocks of `whole` that have this shape and may be this rank's."""
    if len(shape) != whole.ndim or any(
        not length or full % length for full, length in zip(whole.shape, shape, strict=True)
    ):
        return [whole] if whole.shape == shape else []
    mp = place.axis("mp")
    cp = place.axis("cp")
    shares = [whole]
    for dim, length in enumerate(shape):
        count = whole.shape[dim] // length
        indexes = {mp.index * count // mp.size, cp.index * count // cp.size, (mp.index * cp.size + cp.index) % count}
        shares = [np.split(share, count, dim)[index] for share in shares for index in indexes]
    return shares
