"""Predicts the layouts of a script's networks from a few rehearsals.

Each number of tensor-parallel ranks is rehearsed under `zero3`, with and without recomputation. One rehearsal without
ZeRO shows what the script does with its gradients. The other states, and mixes of all these, follow by arithmetic.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from msctx.sizing.cluster import Cluster
from msctx.sizing.links import Links
from msctx.sizing.memory import FRAGMENTATION
from msctx.sizing.script import OUTSIDE, NetworkUse, StepProfile

Probes = Mapping[tuple[int, bool], StepProfile]  # by the job's model_parallel, and whether the layers are recomputed

_STATES = ("no_shard", "zero2", "zero3")  # the simplest first
_SMALL = 0.01  # a network with less of the job's memory is left whole


@dataclass(frozen=True)
class Choice:
    model_parallel: int
    state: str
    recomputes: bool


@dataclass(frozen=True)
class ScriptLayout:
    model_parallel: int  # the job's
    choices: tuple[Choice, ...]  # one for each network, in the order of the profiles
    peak: float  # bytes, without fragmentation
    needed: float
    step_seconds: float
    global_batch: int

    @property
    def features(self) -> int:
        return sum((each.model_parallel > 1) + _STATES.index(each.state) + each.recomputes for each in self.choices)


@dataclass(frozen=True)
class _Share:
    """One network's part of a layout."""

    static: float
    gradients: float
    kept: float
    seconds: float


class LayoutModel:
    def __init__(self, plain: StepProfile, probes: Probes, world_size: int, cluster: Cluster) -> None:
        self._plain = plain
        self._probes = probes
        self._world_size = world_size
        self._cluster = cluster
        gradients = max(sum(each.gradients for each in plain.networks), 1)
        static = sum(each.weights + each.optimizer for each in plain.networks)
        # In sets of gradients: what the script still holds from the step before, and what its update takes.
        # Counting the first step leaves a set more alive, so there is a limit: the last gradients, and their sum.
        most_held = min(plain.backward_passes, 2)
        self._held = min(max((plain.memory.resident - static) / gradients, 0), most_held)
        self._update = max(plain.memory.update - plain.memory.resident, 0) / gradients

    def layouts(self) -> Iterator[ScriptLayout]:
        for degree in sorted({degree for degree, _ in self._probes}):
            options = [list(self._options(degree, place)) for place in range(len(self._plain.networks))]
            for choices in product(*options):
                is_used = degree == 1 or any(each.model_parallel == degree for each in choices)
                if is_used and self._can_be_written(choices):
                    yield self._layout(degree, choices)

    def _options(self, degree: int, place: int) -> Iterator[Choice]:
        """Only what a probe has shown to follow the config is chosen."""
        plain = self._plain.networks[place]
        seen = {again: each.networks[place] for (mp, again), each in self._probes.items() if mp == degree}
        use = next(iter(seen.values()))
        is_small = _size(plain) < _SMALL * sum(map(_size, self._plain.networks))
        states = _STATES if plain.state != use.state and self._world_size > use.model_parallel else (plain.state,)
        degrees = {use.model_parallel}
        if use.detail.entry:
            degrees |= {mp for mp, _ in self._probes if use.model_parallel % mp == 0}
        recomputes = [again for again in seen if not again or seen[True].recomputed_cells > use.recomputed_cells]
        for mp, state, again in product(degrees, states[:1] if is_small else states, recomputes):
            if (mp, again) in self._probes or mp == use.model_parallel:
                yield Choice(mp, state if state in _STATES else "zero3", again)

    def _can_be_written(self, choices: tuple[Choice, ...]) -> bool:
        """Networks without an entry of their own share the config's `state`."""
        pairs = zip(self._plain.networks, choices, strict=True)
        return len({choice.state for use, choice in pairs if not use.detail.entry and use.name != OUTSIDE}) <= 1

    def _layout(self, degree: int, choices: tuple[Choice, ...]) -> ScriptLayout:
        shares = [self._share(degree, place, choice) for place, choice in enumerate(choices)]
        largest = max(range(len(choices)), key=lambda place: self._plain.networks[place].activations)
        base = self._probes[degree, choices[largest].recomputes]
        gradients = sum(each.gradients for each in shares)
        in_base = sum(each.weights + each.optimizer + self._held * each.gradients for each in base.networks)
        resident = base.memory.resident - in_base + sum(each.static for each in shares) + self._held * gradients
        phases = (
            sum(each.kept for each in shares) + _working(base),  # as the backward pass begins
            gradients + _working(self._probes.get((degree, True), base)),  # as it ends
            self._update * gradients,
        )
        anew = max(phases) * self._cluster.memory_factor
        seconds = (
            sum(each.seconds for each in shares) + self._cluster.rates.step_seconds * self._cluster.overhead_factor
        )
        batch = base.networks[largest].detail.samples * self._world_size // degree
        return ScriptLayout(degree, choices, resident + anew, resident + anew * (1 + FRAGMENTATION), seconds, batch)

    def _share(self, degree: int, place: int, choice: Choice) -> _Share:
        profile = self._probes[degree, choice.recomputes]
        use = profile.networks[place]
        scale = 1.0
        if use.model_parallel != choice.model_parallel:  # it takes a part of the batch, on a layout of another probe
            repeats = degree // choice.model_parallel
            samples = use.detail.samples / (repeats if use.detail.samples % repeats == 0 else 1)
            profile = self._probes[choice.model_parallel, choice.recomputes]
            use = profile.networks[place]
            scale = samples / max(use.detail.samples, 1)
        detail = use.detail
        is_whole = choice.state == "no_shard"
        gradients = detail.gradients_without_zero if is_whole else use.gradients
        weights = detail.weights_without_zero if is_whole else use.weights
        optimizer = use.optimizer * gradients / max(use.gradients, 1)
        stays_gathered = choice.state == "zero2" and not choice.recomputes and use.activations > 0
        kept = scale * use.activations + (detail.gathered if stays_gathered else 0)
        seconds = scale * self._own_seconds(profile, use) + profile.backward_passes * self._state_seconds(use, choice)
        return _Share(weights + optimizer, gradients, kept, seconds)

    def _own_seconds(self, profile: StepProfile, use: NetworkUse) -> float:
        """The step's computing and tensor-parallel traffic are shared out as its forward operations are."""
        degree = max(each.model_parallel for each in profile.networks)
        exchanges = [each for each in profile.exchanges if each.span <= degree]
        time = replace(profile, exchanges=exchanges).time_on(replace(self._cluster, overhead_factor=0))
        operations = sum(each.detail.forward_operations for each in profile.networks)
        return time.total * use.detail.forward_operations / max(operations, 1)

    def _state_seconds(self, use: NetworkUse, choice: Choice) -> float:
        detail = use.detail
        size = 2 * detail.gradients_without_zero
        if choice.state != "no_shard":
            gathers = 2 if choice.state == "zero3" or choice.recomputes else 1
            size = gathers * detail.gathered + detail.gradients_without_zero
        return Links(self._cluster).seconds(size, self._world_size // choice.model_parallel, self._world_size)


def _size(use: NetworkUse) -> int:
    return use.weights + use.gradients + use.optimizer + use.activations


def _working(profile: StepProfile) -> float:
    """What the passes take beyond what the networks keep: the loss, and one layer's own work."""
    kept = sum(each.activations for each in profile.networks)
    return max(profile.memory.passes - profile.memory.resident - kept, 0)
