"""For one layout: the layers of each stage, and the least recomputation that makes it fit."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import heapify, heapreplace
from math import inf

from msctx.authoring.search.space import Space
from msctx.job.layout import Layout
from msctx.job.stages import Chunks, layers_per_chunk
from msctx.sizing.speed import TimeModel
from msctx.sizing.stages import Stage, stages_of


@dataclass(frozen=True)
class Tuned:
    layout: Layout
    chunks: Chunks
    stages: list[Stage]
    needed: float  # the most bytes on any stage; where it does not fit, with every layer recomputed that may be
    seconds: float | None  # None where it does not fit


def tune(space: Space, times: TimeModel, cap: float) -> Tuned | None:
    """The fastest of the splits that fit in `cap` bytes, or else the nearest miss."""
    tried: list[Tuned] = []
    for chunks, stages in _stages(space, times):
        if not tried or times.step(stages).total < (tried[0].seconds or inf):
            tried.append(_fitted(space, times, chunks, stages, cap))
    return min(tried, key=lambda each: (each.seconds is None, each.seconds or each.needed), default=None)


def fastest_split(space: Space, times: TimeModel) -> float:
    """Seconds, before any recomputation that fitting may add."""
    return min((times.step(stages).total for _, stages in _stages(space, times)), default=inf)


def _stages(space: Space, times: TimeModel) -> Iterator[tuple[Chunks, list[Stage]]]:
    recompute = space.fixed.get(space.job.recompute.layers, False)
    return ((chunks, stages_of(space.shape, chunks, recompute)) for chunks in _splits(space, times))


def _splits(space: Space, times: TimeModel) -> Iterator[Chunks]:
    """One split evens out the stages' time, and one their weights."""
    layers = space.shape.layers
    layout = times.layout
    memory = times.memory
    if (offset := space.job.pipeline.offset) in space.fixed:
        with suppress(ValueError):
            yield layers_per_chunk(layers, layout.mesh.pp, layout.interleave, offset.value)
        return
    extra = space.shape.mtp_layers
    layer_seconds = 3 * times.forward[1][0] + 2 * times.forward[1][1]
    layer_bytes = memory.layer_weights[1].bytes
    by_time = _dealt(layers, layout, 0, (1 + extra) * times.head / layer_seconds + extra)
    by_size = _dealt(layers, layout, memory.embedding.bytes / layer_bytes, memory.head.bytes / layer_bytes + extra)
    yield by_time
    if by_size != by_time:
        yield by_size


def _dealt(layers: int, layout: Layout, first_load: float, last_load: float) -> Chunks:
    """Give each layer to the lightest stage, the middle ones first. The loads are in layers."""
    stages = layout.mesh.pp
    chunks = layout.interleave
    counts = [chunks] * stages
    ends = [0.0] * stages
    ends[0] += first_load
    ends[-1] += last_load
    loads = [(load + chunks, stage in (0, stages - 1), stage) for stage, load in enumerate(ends)]
    heapify(loads)
    for _ in range(layers - chunks * stages):
        load, is_end, stage = loads[0]
        heapreplace(loads, (load + 1, is_end, stage))
        counts[stage] += 1
    return [[len(range(chunk, count, chunks)) for count in counts] for chunk in range(chunks)]  # dealt out in turn


def _fitted(space: Space, times: TimeModel, chunks: Chunks, stages: list[Stage], cap: float) -> Tuned:
    def needed(stage: Stage) -> float:
        return times.memory.memory(stage).most

    def with_enough_recomputed(stage: Stage) -> Stage:
        if space.job.recompute.layers in space.fixed or needed(stage) <= cap:
            return stage
        everything = replace(stage, recomputed=stage.layers)
        if needed(everything) > cap:
            return everything
        count = bisect_left(range(stage.layers), True, key=lambda n: needed(replace(stage, recomputed=n)) <= cap)
        return replace(stage, recomputed=count)

    stages = [with_enough_recomputed(stage) for stage in stages]
    fullest = max(map(needed, stages))
    return Tuned(times.layout, chunks, stages, fullest, times.step(stages).total if fullest <= cap else None)
