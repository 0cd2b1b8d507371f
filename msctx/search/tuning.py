"""For one layout: the layers of each stage, and the least recomputation that makes it fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heapify, heapreplace

from msctx.layout.stages import Chunks, layers_per_chunk
from msctx.rules.keys import RECOMPUTE
from msctx.search.space import OFFSET, Space
from msctx.sizing.layout import Layout, Stage, stages_of
from msctx.sizing.speed import TimeModel


@dataclass(frozen=True)
class Tuned:
    layout: Layout
    chunks: Chunks
    stages: list[Stage]
    needed: float  # bytes on the fullest stage; for a layout that does not fit, with all the recomputation allowed
    seconds: float | None  # None where it does not fit


def tune(space: Space, times: TimeModel, cap: float) -> Tuned | None:
    """The fastest of the splits that fit in `cap` bytes, or else the nearest miss."""
    tried = [_with_recomputation(space, times, chunks, cap) for chunks in _splits(space, times)]
    return min(tried, key=lambda each: (each.seconds is None, each.seconds or each.needed), default=None)


def _splits(space: Space, times: TimeModel) -> Iterator[Chunks]:
    """One split evens out the stages' time, and one their weights."""
    layers, layout, memory = space.shape.layers, times.layout, times.memory
    if OFFSET in space.fixed:
        try:
            yield layers_per_chunk(layers, layout.mesh.pp, layout.interleave, space.fixed[OFFSET])
        except ValueError:
            return
        return
    extra = space.shape.extra_predictions
    layer_seconds, layer_bytes = 3 * times.forward[1][0] + 2 * times.forward[1][1], memory.layer_weights[1].bytes
    by_time = _dealt(layers, layout, 0, (1 + extra) * times.head / layer_seconds + extra)
    by_size = _dealt(layers, layout, memory.embedding.bytes / layer_bytes, memory.head.bytes / layer_bytes + extra)
    yield by_time
    if by_size != by_time:
        yield by_size


def _dealt(layers: int, layout: Layout, first_load: float, last_load: float) -> Chunks:
    """Give each layer to the lightest stage, the middle ones first. The loads are in layers."""
    stages, chunks = layout.mesh.pp, layout.interleave
    counts = [chunks] * stages
    ends = [first_load * (stage == 0) + last_load * (stage == stages - 1) for stage in range(stages)]
    loads = [(load + chunks, stage in (0, stages - 1), stage) for stage, load in enumerate(ends)]
    heapify(loads)
    for _ in range(layers - chunks * stages):
        load, is_end, stage = loads[0]
        heapreplace(loads, (load + 1, is_end, stage))
        counts[stage] += 1
    return [[count // chunks + (chunk < count % chunks) for count in counts] for chunk in range(chunks)]


def _with_recomputation(space: Space, times: TimeModel, chunks: Chunks, cap: float) -> Tuned:
    def needed(stage: Stage, recomputed: int) -> float:
        return times.memory.memory(replace(stage, recomputed=recomputed)).needed

    stages = stages_of(space.shape, chunks, space.fixed.get(RECOMPUTE, True))
    least = max(needed(stage, stage.recomputed) for stage in stages)
    if least > cap:
        return Tuned(times.layout, chunks, stages, least, None)
    if RECOMPUTE not in space.fixed:
        enough = [bisect_left(range(stage.layers), True, key=lambda n: needed(stage, n) <= cap) for stage in stages]
        stages = [replace(stage, recomputed=count) for stage, count in zip(stages, enough, strict=True)]
    fullest = max(needed(stage, stage.recomputed) for stage in stages)
    return Tuned(times.layout, chunks, stages, fullest, times.step(stages).total)
