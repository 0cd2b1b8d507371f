"""Whether a job fits, and how long a step takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msctx.config import ParallelMode
from msctx.job import Job
from msctx.job.families import COMPARED
from msctx.job.stages import Chunks, balanced_chunks
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.inference import InferenceModel, Serving
from msctx.sizing.memory import MIB, Memory, MemoryModel
from msctx.sizing.shape import Shape, shape_of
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
    unmodelled: tuple[str, ...] = ()  # the keys that may change the memory, and are not counted

    @property
    def needed_mib(self) -> float:
        return max(memory.needed for memory in self.memories) / MIB

    @property
    def most_mib(self) -> float:
        return max(memory.most for memory in self.memories) / MIB

    @property
    def verdict(self) -> Literal["fits", "tight", "too large"]:
        """Tight: the cap lies between the lowest and the highest estimate, or a setting is not counted."""
        if self.most_mib <= self.cap_mib and not self.unmodelled:
            return "fits"
        return "tight" if self.least_mib <= self.cap_mib else "too large"


def estimate(job: Job) -> Estimate:
    """Raises NotUnderstood, or UnknownValue for a hyperparameter that the config lacks."""
    shape = shape_of(job)
    result = _of_training(job, shape) if job.task.trains else _of_prediction(job, shape)
    unmodelled = tuple(each.key for each in job.dialect.unmodelled())
    uncounted = (f"`{key}` is not counted, so only a rehearsal with --memory can tell" for key in unmodelled)
    assumptions = (*_assumptions(job, shape), *uncounted)
    return replace(
        result, unmodelled=unmodelled, assumptions=assumptions, is_compared=not assumptions and _is_compared(job, shape)
    )


def _of_training(job: Job, shape: Shape) -> Estimate:
    layout = job.layout
    recompute = job.recompute
    if job.parallel_mode is ParallelMode.AUTO_PARALLEL:
        raise NotUnderstood.because("in auto mode MindSpore chooses the splits", job)
    whole = False if shape.pynative and job.ranks == 1 else recompute.layers.value  # which that trainer then ignores
    stages = stages_of(shape, _chunks(job), whole, recompute.select.value, recompute.communication.value)
    model = MemoryModel(shape, layout)
    cluster = cluster_of(job)
    memories = [_with_published(model, stage) for stage in stages]
    time = TimeModel(model, cluster).step(stages)
    return Estimate(shape, cluster, memory_cap_mib(job), stages, memories, time, lowest_mib(job, model, stages))


def lowest_mib(job: Job, model: MemoryModel, stages: Sequence[Stage]) -> float:
    """The lowest estimate for the fullest stage of a training job."""
    return max(_least(job, model.shape, _with_published(model, stage)) for stage in stages) / MIB


def _with_published(model: MemoryModel, stage: Stage) -> Memory:
    shape = model.shape
    memory = model.memory(stage)
    if not shape.mcore:
        published = MemoryModel(replace(shape, as_published=True, compressed_mask=True), model.layout)
        return replace(memory, published=published.memory(stage).passes)
    # The published DeepSeek-V3 job has no room for all its swapped moments at once.
    return (
        replace(memory, published=memory.passes)
        if shape.training.swaps_optimizer and model.layout.mesh.pp > 1
        else memory
    )


def _least(job: Job, shape: Shape, memory: Memory) -> float:
    if shape.training.swaps_activations:
        return memory.static
    if shape.pynative:
        return memory.static + memory.passes / _WORST_EXCESS
    if memory.published is None:
        return max(memory.static + memory.passes / _WORST_EXCESS, memory.peak / _WORST_EXCESS)
    if shape.mcore:
        return memory.static + memory.published / _WORST_EXCESS
    if job.model.family.is_tested:
        return memory.static + memory.published
    return memory.static + memory.published / _UNCOMPARED_EXCESS


def _of_prediction(job: Job, shape: Shape) -> Estimate:
    model = InferenceModel(job, shape)
    cluster = cluster_of(job)
    cap = memory_cap_mib(job)
    stages = stages_of(shape, balanced_chunks(shape.layers, job.mesh.pp))
    memories = [model.memory(stage) for stage in stages]
    least = max(each.static for each in memories) / _UNCOMPARED_EXCESS / MIB  # a short prompt needs little more
    serving = model.serving(stages, cap * MIB)
    return Estimate(shape, cluster, cap, stages, memories, model.token_time(stages, cluster), least, serving=serving)


def _chunks(job: Job) -> Chunks:
    try:
        return job.chunks()
    except ValueError as error:
        raise NotUnderstood(f"no estimate: the layers do not fill the stages: {error}") from error


def _is_compared(job: Job, shape: Shape) -> bool:
    compared = COMPARED.get((job.dialect.name, job.model.family.name), set())
    return job.task.trains and shape.training.kinds <= compared and job.pipeline.sequence_splits.value == 1


def _assumptions(job: Job, shape: Shape) -> Iterator[str]:
    family = job.model.family
    name = job.model.code.architecture.class_name
    if name and not name.lower().endswith(family.architecture.lower()):
        yield f"{name} is sized as a plain {family.architecture}; whatever else it holds is not counted"
    if shape.pynative:
        yield "one rank was compared with the dry run; what FSDP and recomputation keep was read from their source"
    if shape.pynative and job.field("context", "max_device_memory").given:
        yield "this trainer never applies `max_device_memory`, so the cap is MindSpore's default"
    if shape.pynative and job.field("recompute", "select_module").given:
        yield "the modules in `select_module` are counted as if they were kept"
    if shape.training.swaps_activations:
        yield "swapped activations are counted as device memory, as in the dry run, except in the lowest estimate"
