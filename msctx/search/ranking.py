"""Ranks the layouts that fit, looking closely at as few as it can."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any

from msctx.job import Job
from msctx.layout.layout import Layout
from msctx.layout.mesh import Mesh
from msctx.rules import BESIDE_THE_LAYOUT, RULES
from msctx.rules.engine import first_error
from msctx.search.space import Space, cap_mib
from msctx.search.tuning import Tuned, fastest_split, tune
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
    """The queue holds each layout under a lower bound on its time, until it is tuned; then under its time.

    So a tuned layout at its head is the fastest that is left, and only those are checked.
    """
    order = count()
    queue: list[tuple[float, int, TimeModel | Tuned]] = [
        (times.at_least() if prune else 0, next(order), times) for times in _models(space, space.meshes(world_size))
    ]
    considered, best, misses, refusal = len(queue), list[Candidate](), [], None
    heapify(queue)
    while queue and len(best) < top:
        bound, number, entry = heappop(queue)
        if isinstance(entry, Tuned):
            candidate = _checked(space, entry)
            if isinstance(candidate, str):
                refusal = refusal or candidate
            else:
                best.append(candidate)
        elif prune and (closer := fastest_split(space, entry)) > bound:
            heappush(queue, (closer, number, entry))
        elif (tuned := _tuned(space, entry)) and tuned.seconds:
            heappush(queue, (tuned.seconds, number, tuned))
        elif tuned:
            misses.append(tuned)
    if best:
        return Ranking(considered, best)
    return Ranking(considered, [], _first_accepted(space, sorted(misses, key=lambda miss: miss.needed)), refusal)


def smallest_cluster(space: Space, more_than: int) -> Candidate | None:
    """A layout that fits on the fewest devices above `more_than`."""
    meshes = sorted((mesh for mesh in space.meshes(None) if mesh.size > more_than), key=lambda mesh: mesh.size)
    # Larger micro batches and interleaving only ever cost memory, so one of each is enough.
    tried = (_tuned(space, _model(space, layout)) for mesh in meshes for layout in _leanest(space, mesh))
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
    error = first_error(job, ignore=_NOT_FOR_LAYOUTS)
    return str(error) if error else None


def _tuned(space: Space, times: TimeModel) -> Tuned | None:
    return tune(space, times, cap_mib(space.job, times.mesh) * MIB)


def _models(space: Space, meshes: Iterable[Mesh]) -> Iterator[TimeModel]:
    return (_model(space, layout) for mesh in meshes for layout in space.layouts(mesh))


def _model(space: Space, layout: Layout) -> TimeModel:
    return TimeModel(MemoryModel(space.shape, layout), space.cluster)
