"""Whether a job fits, and how long a step takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from msctx.config import ParallelMode
from msctx.job import Job
from msctx.layout.layout import Layout
from msctx.layout.stages import Chunks, balanced_chunks
from msctx.models import COMPARED
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib
from msctx.sizing.inference import InferenceModel, Serving
from msctx.sizing.memory import MIB, Memory, MemoryModel
from msctx.sizing.shape import NotUnderstood, Shape, shape_of
from msctx.sizing.speed import StepTime, TimeModel
from msctx.sizing.stages import Stage, stages_of

_WORST_EXCESS = 1.3  # of the estimate of what a step allocates anew over the dry run's, rounded up
_UNCOMPARED_EXCESS = 1.1


@dataclass(frozen=True)
class Estimate:
    shape: Shape
    cluster: Cluster
    cap_mib: float
    stages: list[Stage]
    memories: list[Memory]
    time: StepTime  # in a prediction, of one token
    least_mib: float  # the lowest estimate
    is_compared: bool = False  # whether estimates of this kind have been compared with the dry run
    assumptions: tuple[str, ...] = ()
    serving: Serving | None = None

    @property
    def needed_mib(self) -> float:
        return max(memory.needed for memory in self.memories) / MIB

    @property
    def most_mib(self) -> float:
        return max(memory.most for memory in self.memories) / MIB

    @property
    def verdict(self) -> Literal["fits", "tight", "too large"]:
        """Tight: the cap lies between the lowest and the highest estimate."""
        if self.most_mib <= self.cap_mib:
            return "fits"
        return "tight" if self.least_mib <= self.cap_mib else "too large"


def estimate(job: Job) -> Estimate:
    """Raises NotUnderstood, or UnknownValue for a hyperparameter that the config lacks."""
    shape = shape_of(job)
    result = _of_training(job, shape) if job.task.trains else _of_prediction(job, shape)
    assumptions = tuple(_assumptions(job, shape))
    return replace(result, assumptions=assumptions, is_compared=not assumptions and _is_compared(job, shape))


def _of_training(job: Job, shape: Shape) -> Estimate:
    layout, recompute = job.layout, job.recompute
    if job.parallel_mode is ParallelMode.AUTO_PARALLEL:
        raise NotUnderstood.because("in auto mode MindSpore chooses the splits", job)
    stages = stages_of(
        shape, _chunks(job), recompute.layers.value, recompute.select.value, recompute.communication.value
    )
    model, cluster = MemoryModel(shape, layout), cluster_of(job)
    memories = [model.memory(stage) for stage in stages]
    least = _least(job, shape, layout, stages, memories)
    time = TimeModel(model, cluster).step(stages)
    return Estimate(shape, cluster, memory_cap_mib(job), stages, memories, time, least / MIB)


def _least(job: Job, shape: Shape, layout: Layout, stages: list[Stage], memories: list[Memory]) -> float:
    has_own_code = not shape.mcore and not job.model.family.is_tested
    if (
        job.parallelism.dp_is == "derived" or shape.training.swaps_activations or has_own_code
    ):  # its activations are not known
        return max(each.static for each in memories)
    if shape.mcore and shape.training.swaps_optimizer:  # a published run has no room for the dry run's update phase
        return max(each.static + each.passes / _WORST_EXCESS for each in memories)
    if shape.mcore:
        return max(max(each.static + each.passes / _WORST_EXCESS, each.peak / _WORST_EXCESS) for each in memories)
    lower_bound = MemoryModel(replace(shape, lower_bound=True, compressed_mask=True), layout)
    return max(each.static + each.passes for each in map(lower_bound.memory, stages))


def _of_prediction(job: Job, shape: Shape) -> Estimate:
    model, cluster, cap = InferenceModel(job, shape), cluster_of(job), memory_cap_mib(job)
    stages = stages_of(shape, balanced_chunks(shape.layers, job.mesh.pp))
    memories = [model.memory(stage) for stage in stages]
    least = max(each.static for each in memories) / _UNCOMPARED_EXCESS / MIB  # a short prompt needs little more
    serving = model.serving(stages, cap * MIB)
    return Estimate(shape, cluster, cap, stages, memories, model.token_time(stages, cluster), least, serving=serving)


def _chunks(job: Job) -> Chunks:
    if job.parallelism.dp_is == "derived":
        return balanced_chunks(job.layers, job.mesh.pp)
    try:
        return job.chunks()
    except ValueError as error:
        raise NotUnderstood(f"no estimate: the layers do not fill the stages: {error}") from error


def _is_compared(job: Job, shape: Shape) -> bool:
    compared = COMPARED.get((job.dialect.name, job.model.family.name), set())
    return job.task.trains and shape.training.kinds <= compared and job.pipeline.sequence_splits.value == 1


def _assumptions(job: Job, shape: Shape) -> Iterator[str]:
    family, name = job.model.family, job.model.code.architecture.class_name
    if name and not name.lower().endswith(family.architecture.lower()):
        yield f"{name} is sized as a plain {family.architecture}; whatever else it holds is not counted"
    if job.parallelism.dp_is == "derived":
        yield "activations are counted as in graph mode, with nothing recomputed and the layers divided evenly"
    if shape.training.swaps_activations:
        yield "swapped activations are counted as device memory, as in the dry run, except in the lowest estimate"
