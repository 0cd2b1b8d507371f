"""Ranks the layouts that fit, looking closely at as few as it can."""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from msctx.layout.job import Job
from msctx.layout.layout import Layout
from msctx.layout.mesh import Mesh
from msctx.rules import BESIDE_THE_LAYOUT, RULES, check_job
from msctx.search.space import Space, cap_mib
from msctx.search.tuning import Tuned, tune
from msctx.sizing.cluster import cluster_of
from msctx.sizing.estimate import Estimate, estimate
from msctx.sizing.memory import MIB, MemoryModel
from msctx.sizing.speed import TimeModel

_NOT_FOR_LAYOUTS = ("will-not-fit", *(code for code, rule in RULES.items() if rule.family in BESIDE_THE_LAYOUT))


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    settings: dict[str, Any]
    job: Job
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    considered: int
    candidates: list[Candidate]  # best first
    nearest_miss: Candidate | None = None
    refusal: str | None = None  # an error of the rules, where they refused a layout


def rank(space: Space, world_size: int, top: int, *, prune: bool = True) -> Ranking:
    """Layouts are tuned in the order of a lower bound on their time, until none left can enter the top."""
    bounds = sorted(
        ((times.at_least(), times.layout) for times in _models(space, space.meshes(world_size))), key=_first
    )
    best: list[tuple[float, Candidate]] = []
    misses: list[Tuned] = []
    refusal = None
    for bound, layout in bounds:
        to_beat = best[top - 1][0] if prune and len(best) >= top else inf
        if bound > to_beat:
            break
        tuned = _tuned(space, layout, to_beat)
        if tuned and tuned.seconds is None:
            misses.append(tuned)
        elif tuned and tuned.seconds and tuned.seconds < to_beat:
            candidate = _checked(space, tuned)
            if isinstance(candidate, str):
                refusal = refusal or candidate
            else:
                insort(best, (tuned.seconds, candidate), key=_first)
    if best:
        return Ranking(len(bounds), [candidate for _, candidate in best[:top]])
    return Ranking(len(bounds), [], _first_accepted(space, sorted(misses, key=lambda miss: miss.needed)), refusal)


def smallest_cluster(space: Space, more_than: int) -> Candidate | None:
    """A layout that fits on the fewest devices above `more_than`."""
    meshes = sorted((mesh for mesh in space.meshes(None) if mesh.size > more_than), key=lambda mesh: mesh.size)
    # Larger micro batches and interleaving only ever cost memory, so one of each is enough.
    tried = (_tuned(space, layout) for mesh in meshes for layout in _leanest(space, mesh))
    return _first_accepted(space, (tuned for tuned in tried if tuned and tuned.seconds))


def _leanest(space: Space, mesh: Mesh) -> list[Layout]:
    layouts = list(space.layouts(mesh))
    least = min(((layout.micro_batch_size, layout.interleave) for layout in layouts), default=None)
    return [each for each in layouts if (each.micro_batch_size, each.interleave) == least or not each.accumulates]


def _first_accepted(space: Space, tuned: Iterable[Tuned]) -> Candidate | None:
    return next((each for each in (_checked(space, one) for one in tuned) if isinstance(each, Candidate)), None)


def _checked(space: Space, tuned: Tuned) -> Candidate | str:
    """The candidate, or the first error that `check` would give for it."""
    settings = space.settings(tuned.layout, tuned.chunks, tuned.stages)
    job = replace(space.job, ranks=tuned.layout.mesh.size).with_values(settings)
    return refusal_of(job) or Candidate(tuned.layout, settings, job, estimate(job))


def refusal_of(job: Job) -> str | None:
    errors = check_job(job, ignore=_NOT_FOR_LAYOUTS).errors
    return str(errors[0]) if errors else None


def _tuned(space: Space, layout: Layout, to_beat: float = inf) -> Tuned | None:
    return tune(space, _model(space, layout), cap_mib(space.job, layout.mesh) * MIB, to_beat)


def _models(space: Space, meshes: Iterable[Mesh]) -> Iterator[TimeModel]:
    return (_model(space, layout) for mesh in meshes for layout in space.layouts(mesh))


def _model(space: Space, layout: Layout) -> TimeModel:
    return TimeModel(MemoryModel(space.shape, layout), cluster_of(space.job))


def _first(pair: tuple[float, Any]) -> float:
    return pair[0]
