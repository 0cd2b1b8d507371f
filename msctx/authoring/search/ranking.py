"""Ranks the layouts that fit, looking closely at as few as it can."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import islice
from math import inf
from operator import itemgetter
from typing import Any

from msctx.authoring.search.space import Space, cap_mib
from msctx.authoring.search.tuning import Tuned, fastest_split, tune
from msctx.job import Job
from msctx.job.layout import Layout
from msctx.job.mesh import Mesh
from msctx.rules import BESIDE_THE_LAYOUT
from msctx.rules.engine import first_error
from msctx.sizing.estimate import Estimate, estimate, lowest_mib
from msctx.sizing.memory import MIB, MemoryModel
from msctx.sizing.speed import TimeModel
from msctx.sizing.stages import Stage

TIME_ERROR = 0.05  # layouts that differ by less are equally fast, for all that the model knows
_NOT_FOR_LAYOUTS = ("will-not-fit", *BESIDE_THE_LAYOUT)


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    settings: dict[str, Any]
    job: Job
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    considered: int
    candidates: list[Candidate]  # the simplest of those that are as fast as any; then fastest first
    nearest_miss: Candidate | None = None
    refusal: str | None = None  # an error of the rules, where they refused a layout
    tight: tuple[Candidate, ...] = ()  # may fit; faster than every candidate, and fastest first


def rank(space: Space, world_size: int, top: int, *, prune: bool = True) -> Ranking:
    """The queue holds each layout under a lower bound on its time, until it is tuned; then under its time.

    So a tuned layout at its head is the fastest that is left, and only those are checked.
    """
    models = list(_models(space, space.meshes(world_size)))
    queue: list[tuple[float, int, TimeModel | Tuned]] = [
        (times.at_least() if prune else 0, number, times) for number, times in enumerate(models)
    ]
    bounds = [entry[0] for entry in queue]
    best = list[Candidate]()
    misses = []
    refusal = None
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
    tight = tuple(islice(_tight(space, misses, faster_than=best[0].estimate.time.total if best else inf), top))
    if not best:
        nearest = _first_accepted(space, sorted(misses, key=lambda miss: miss.needed))
        return Ranking(len(models), [], nearest, refusal, tight)
    limit = best[0].estimate.time.total * (1 + TIME_ERROR)
    near = [times for times, bound in zip(models, bounds, strict=True) if bound <= limit]
    first = _simplest(space, near, limit, than=best[0].layout) or best[0]
    others = [each for each in best if each.layout != first.layout]
    return Ranking(len(models), [first, *others][:top], tight=tight)


def _tight(space: Space, misses: Iterable[Tuned], faster_than: float) -> Iterator[Candidate]:
    """Yields the layouts whose cap lies between their lowest and their highest estimate, fastest first."""
    timed = [(_model(space, miss.layout).step(miss.stages).total, miss) for miss in misses]
    for seconds, miss in sorted(timed, key=itemgetter(0)):
        if seconds >= faster_than:
            return
        lowest = lowest_mib(space.job, MemoryModel(space.shape, miss.layout), miss.stages)
        if lowest <= cap_mib(space.job, miss.layout.mesh) and (candidate := _first_accepted(space, [miss])):
            yield candidate


def smallest_cluster(space: Space, more_than: int, progress: Callable[[str], object] = str) -> Candidate | None:
    """The best layout on the fewest devices above `more_than` on which any fits."""
    by_size = defaultdict(list)
    for mesh in space.meshes(None):
        by_size[mesh.size].append(mesh)
    for size in sorted(size for size in by_size if size > more_than):
        progress(f"trying {size:,} devices")
        # Larger micro batches and interleaving only ever cost memory, so one of each is enough.
        meshes = (mesh for mesh in by_size[size] if _holds_the_weights(space, mesh))
        tried = (_tuned(space, _model(space, layout)) for mesh in meshes for layout in _leanest(space, mesh))
        if _first_accepted(space, (tuned for tuned in tried if tuned and tuned.seconds)):
            return rank(space, size, 1).candidates[0]
    return None


def _holds_the_weights(space: Space, mesh: Mesh) -> bool:
    """Whether an average stage has room for its weights and their update, with all sharded that can be."""
    shape = space.shape
    with_experts = sum(shape.experts.in_layer) if shape.experts else 0
    stage = Stage(-1, (shape.layers - with_experts) // mesh.pp, with_experts // mesh.pp)
    memory = MemoryModel(shape, Layout(mesh, optimizer_level=3, shard_threshold_kb=0)).memory(stage)
    update = memory.phases["update"] if mesh.pp > 1 else 0
    return memory.static + update <= cap_mib(space.job, mesh) * MIB


def _simplest(space: Space, near: list[TimeModel], seconds: float, than: Layout) -> Candidate | None:
    """Finds the simplest layout that takes at most `seconds`, and is simpler than `than`."""
    for features in range(_features(space, than)):
        alike = [each for each in near if _features(space, each.layout) == features]
        tried = (_tuned(space, each) for each in alike if fastest_split(space, each) <= seconds)
        fast = [each for each in tried if each and each.seconds and each.seconds <= seconds]
        if found := _first_accepted(space, sorted(fast, key=lambda each: each.seconds or 0)):
            return found
    return None


def _features(space: Space, layout: Layout) -> int:
    """Each feature is one more thing that can fail to compile, or be slower than the model says."""
    mesh = layout.mesh
    degrees = (mesh.mp, mesh.cp, mesh.pp, mesh.ep, layout.interleave, layout.optimizer_level)
    leaves_the_host = max(mesh.mp, mesh.ep) > space.cluster.devices_per_node
    return sum(degree > 1 for degree in degrees) + leaves_the_host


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
