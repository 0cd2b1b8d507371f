"""Weights that several ranks hold copies of must be equal."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

from msctx.diagnostics import SetupError, some_of
from msctx.sharding.axis import Axis, RankPosition, Tensor, on_cpu
from msctx.sharding.cells import is_float, tensors_in
from msctx.sharding.comparison import tolerance
from msctx.sharding.placement import Parameter, is_placed, placement_of
from msctx.sharding.ranks import Ranks
from msctx.sharding.slices import placements_of

_AXES = ("dp", "mp", "cp")
_FREQUENCIES = (1.0, 2.39996)  # of the two waves that a weight is projected on
# Tensor-parallel ranks each compute a whole weight's gradient, and a device's kernels need not round alike.
_UNREDUCED_TOLERANCE = 3e-2

_CAUSE_OUTSIDE = (
    "No call of `shard` covers it, so its gradient is not averaged. Give `shard` a cell that holds it, such as the "
    "parent of the cells that you have sharded. If each rank has its own on purpose, make it with "
    "`Parameter(..., layerwise_parallel=True)`"
)
_CAUSE_INSIDE = (
    "Some rank has changed it in its own way. Write to a weight alike on all ranks, and clip with "
    "`ctx.clip_grad_norm`, since a norm of this rank's gradients is not that of the network's"
)


@dataclass(frozen=True)
class _Copy:
    """A weight, and an axis along which the ranks hold the same values of it."""

    weight: Callable[[], Parameter | None]  # a weak reference; it gives None on a rank that has no such weight
    axis_name: str
    axis: Axis


class Copies:
    """Compares the weights that were trained since the last comparison, in a sharded network or outside."""

    def __init__(self, place: RankPosition, ranks: Ranks) -> None:
        self._place = place
        self._ranks = ranks
        self._sharded: list[_Copy] = []
        self._trained: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()

    def add_sharded(self, weights: Iterable[Parameter], place: RankPosition, axes: Sequence[str] = _AXES) -> None:
        """Every rank must call this with the same weights."""
        for weight in filter(is_float, weights):
            split_along = [axis for axis, _ in placement_of(weight).cuts]
            along = _copies_along(weakref.ref(weight), place, axes)
            self._sharded += [each for each in along if each.axis not in split_along]

    def note_trained(self, weights: Iterable[Parameter]) -> None:
        """A layer may write its own rank's statistics to a parameter that is not trained, so that is left out."""
        self._trained.update({id(each): each for each in weights if each.requires_grad})

    def compare(self) -> None:
        """Every rank must call this, and all raise the same error."""
        trained = {key: each for key, each in self._trained.items() if _has_copies(each)}
        self._trained.clear()
        by_axis = defaultdict(list)
        for copy in (*self._sharded, *self._outside(trained.values())):
            by_axis[copy.axis_name, copy.axis].append(copy)
        with ms._no_grad():
            apart = [weight for copies in by_axis.values() for weight in _apart(copies, trained)]
        found = self._ranks.share([[each.name, is_placed(each)] for each in apart[:8]])
        is_sharded = dict(pair for theirs in found for pair in theirs)
        outside = [name for name, sharded in is_sharded.items() if not sharded]
        if is_sharded:
            names = some_of(outside or list(is_sharded), 4)
            raise SetupError(f"the ranks' copies of {names} differ. {_CAUSE_OUTSIDE if outside else _CAUSE_INSIDE}")

    def _outside(self, trained: Iterable[Parameter]) -> list[_Copy]:
        """Some ranks may train weights that others lack, so all go through one list of names."""
        own = {}
        seen: Counter[str] = Counter()
        for weight in trained:
            if not is_placed(weight):
                label = f"{weight.name} {weight.shape}"
                seen[label] += 1
                own[f"{label} {seen[label]}"] = weight
        labels = sorted(set().union(*self._ranks.share(list(own))))
        getters = [weakref.ref(own[label]) if label in own else _absent for label in labels]
        return [copy for getter in getters for copy in _copies_along(getter, self._place, _AXES)]


def trained_weights(holder: object) -> list[Parameter]:
    """Lists the weights of an optimizer, a network or a list. An optimizer's own state follows from them."""
    if isinstance(holder, nn.Optimizer | optim.Optimizer):
        return list(holder.parameters)
    tensors = holder.get_parameters() if isinstance(holder, nn.Cell) else tensors_in(holder)
    weights = {str(id(each)): each for each in tensors if isinstance(each, ms.Parameter) and each.requires_grad}
    placements = placements_of(weights)
    # A training cell holds its optimizer, whose state is a slice wherever its weight is.
    return [each for key, each in weights.items() if is_placed(each) or not placements[key].cuts]


def _absent() -> None:
    return None


def _copies_along(weight: Callable[[], Parameter | None], place: RankPosition, axes: Sequence[str]) -> list[_Copy]:
    return [_Copy(weight, name, place.axis(name)) for name in axes if place.mesh.degree(name) > 1]


def _apart(copies: list[_Copy], trained: Container[int]) -> list[Parameter]:
    """Lists the weights whose digest on this rank is not the mean of the ranks'. It takes one collective."""
    weights = [each.weight() for each in copies]
    absent = ops.zeros(2 + len(_FREQUENCIES), ms.float32)
    own = ops.stack([_digest(each) if id(each) in trained else absent for each in weights])
    sums = copies[0].axis.sum(own).asnumpy()
    apart = []
    for weight, digest, total in zip(weights, own.asnumpy(), sums, strict=True):
        # A weight that has overflowed is the loss scaler's business, and not a matter of copies.
        if digest[0] and np.isfinite(total).all():
            mean = total / total[0]
            if np.abs(digest - mean).max() > _tolerance(weight, copies[0].axis_name) * mean[1]:
                apart.append(weight)
    return apart


def _has_copies(weight: Parameter) -> bool:
    return is_float(weight) and weight.size > 0 and not weight.layerwise_parallel


def _digest(weight: Parameter) -> Tensor:
    """Returns 1, which counts the ranks that have the weight; its norm; and its projections."""
    values = weight.astype(ms.float32).reshape(-1)
    places = ops.arange(weight.size).astype(ms.float32)
    projections = [(values * (places * frequency).cos()).sum() for frequency in _FREQUENCIES]
    return ops.stack([ms.Tensor(1.0, ms.float32), values.square().sum().sqrt(), *projections])


def _tolerance(weight: Parameter, axis_name: str) -> float:
    return tolerance(weight) / 10 if axis_name == "dp" or on_cpu() else _UNREDUCED_TOLERANCE
