"""Whether a job fits, and how long a step takes."""

from dataclasses import dataclass, replace
from typing import Literal

from msctx.config import ParallelMode
from msctx.layout.job import Job
from msctx.layout.layout import layout_of
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib
from msctx.sizing.memory import MIB, Memory, MemoryModel
from msctx.sizing.shape import NotUnderstood, Shape, shape_of
from msctx.sizing.speed import StepTime, TimeModel
from msctx.sizing.stages import Stage, stages_of

_WORST_ERROR = 0.09  # of the estimate against the dry run, rounded up


@dataclass(frozen=True)
class Estimate:
    shape: Shape
    cluster: Cluster
    cap_mib: float
    stages: list[Stage]
    memories: list[Memory]
    time: StepTime
    least_mib: float  # the lowest estimate

    @property
    def needed_mib(self) -> float:
        return max(memory.needed for memory in self.memories) / MIB

    @property
    def verdict(self) -> Literal["fits", "tight", "too large"]:
        """Tight: it fits only if nothing is lost to fragments, or the estimate is too high."""
        if self.needed_mib <= self.cap_mib:
            return "fits"
        return "tight" if self.least_mib <= self.cap_mib else "too large"


def estimate(job: Job) -> Estimate:
    """Raises NotUnderstood, or UnknownValue for a hyperparameter that the config lacks."""
    shape, layout, recompute = shape_of(job), layout_of(job), job.recompute
    if job.parallel_mode is ParallelMode.AUTO_PARALLEL:
        raise NotUnderstood(
            "no estimate: in auto mode MindSpore chooses the splits; `msctx rehearse --memory` measures it"
        )
    try:
        chunks = job.chunks()
    except ValueError as error:
        raise NotUnderstood(f"no estimate: the layers do not fill the stages: {error}") from error
    stages = stages_of(shape, chunks, recompute.layers.value, recompute.select.value, recompute.communication.value)
    model, cluster = MemoryModel(shape, layout), cluster_of(job)
    memories = [model.memory(stage) for stage in stages]
    if shape.mcore:
        least = max(max(each.static + each.passes, each.peak) for each in memories) / (1 + _WORST_ERROR)
    else:
        lower_bound = MemoryModel(replace(shape, lower_bound=True, compressed_mask=True), layout)
        least = max(each.static + each.passes for each in map(lower_bound.memory, stages))
    time = TimeModel(model, cluster).step(stages)
    return Estimate(shape, cluster, memory_cap_mib(job), stages, memories, time, least / MIB)
