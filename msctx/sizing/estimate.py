"""Whether a job fits, and how long a step takes."""

from dataclasses import dataclass

from msctx.layout.job import Job
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib
from msctx.sizing.layout import Stage, layout_of, stages_of
from msctx.sizing.memory import MIB, Memory, MemoryModel
from msctx.sizing.shape import NotUnderstood, Shape, shape_of
from msctx.sizing.speed import StepTime, TimeModel


@dataclass(frozen=True)
class Estimate:
    shape: Shape
    cluster: Cluster
    cap_mib: float
    stages: list[Stage]
    memories: list[Memory]
    time: StepTime

    @property
    def needed_mib(self) -> float:
        return max(memory.needed for memory in self.memories) / MIB

    @property
    def fits(self) -> bool:
        return self.needed_mib <= self.cap_mib


def estimate(job: Job) -> Estimate:
    """Raises NotUnderstood, or UnknownValue for a figure that the config lacks."""
    shape, layout, config = shape_of(job), layout_of(job), job.config
    try:
        chunks = job.chunks()
    except ValueError as error:
        raise NotUnderstood(f"no estimate: the layers do not fill the stages: {error}") from error
    stages = stages_of(shape, chunks, config["recompute_config.recompute"], config["recompute_config.select_recompute"])
    model, cluster = MemoryModel(shape, layout), cluster_of(config)
    memories = [model.memory(stage) for stage in stages]
    return Estimate(shape, cluster, memory_cap_mib(config), stages, memories, TimeModel(model, cluster).step(stages))
