"""The choices that decide a job's memory and speed, apart from the model: read from a job, and written back."""

from dataclasses import dataclass
from typing import Any

from msctx.config import ParallelMode
from msctx.layout.job import Job
from msctx.layout.mesh import Mesh, resplit
from msctx.sections import Setting

Changes = dict[Setting[Any], Any]


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    micro_batch_size: int = 1
    micro_batches: int = 1
    interleave: int = 1
    sequence_parallel: bool = False
    optimizer_level: int = 0  # 0: no sharding; otherwise MindSpore's level
    shard_size: int = -1
    shard_threshold_kb: int = 64
    whole_vocabulary: bool = False
    scheduler: str = "1f1b"
    regathers: bool = False  # whether recomputation gathers sharded weights again
    sequence_splits: int = 1

    @property
    def accumulates(self) -> bool:
        return self.mesh.pp > 1 or self.micro_batches > 1

    def in_flight(self, stage: int) -> float:
        """The most forward passes over all of a stage's layers that await their backward pass."""
        stages, chunks = self.mesh.pp, self.interleave
        if stages > 1 and self.scheduler == "gpipe":
            return self.micro_batches
        ahead = (stages - stage - 1) * (2 if chunks > 1 and self.scheduler == "1f1b" else 1)
        pieces = (ahead + (chunks - 1) * stages) / chunks / self.sequence_splits  # a sequence goes through in pieces
        return min(self.micro_batches, pieces + 1 / chunks)


def layout_of(job: Job) -> Layout:
    if job.dialect.derives_dp:
        return _fully_sharded(job)
    optimizer, has_pipeline = job.optimizer, job.mesh.pp > 1
    level = int((optimizer.level.value or "level1")[-1])
    level = max(level, 2 if optimizer.shard_accumulator.value else 1)
    threshold = optimizer.shard_threshold_kb.value
    return Layout(
        job.mesh,
        job.micro_batch_size,
        job.micro_batches,
        job.interleave if has_pipeline else 1,
        sequence_parallel=bool(job.parallelism.sequence_parallel.value),
        optimizer_level=level if job.compiler_shards and optimizer.sharded.value else 0,
        shard_size=optimizer.shard_size.value or -1,
        shard_threshold_kb=64 if threshold is None else threshold,
        whole_vocabulary=not job.is_mcore and not has_pipeline and job.parallelism.whole_embedding.value,
        scheduler=job.pipeline.scheduler.value or "1f1b",
        regathers=job.recompute.regather_weights.value is True,
        sequence_splits=job.pipeline.sequence_splits.value if has_pipeline else 1,
    )


def _fully_sharded(job: Job) -> Layout:
    """MindFormers 2's PyNative trainer shards weights, gradients and optimizer state, and derives the micro batches."""
    size, mesh = job.batch.size.value, job.mesh
    return Layout(
        mesh,
        size,
        max((job.batch.global_size.value or 1) // (size * mesh.dp), 1),
        job.pipeline.chunks.value if mesh.pp > 1 else 1,
        sequence_parallel=bool(job.parallelism.sequence_parallel.value),
        optimizer_level=3,
        shard_size=job.parallelism.weight_shards.value,
        shard_threshold_kb=0,
    )


def changes_for(job: Job, layout: Layout) -> Changes:
    """What turns the job into this layout, with the settings that depend on it."""
    mesh, batch, pipeline, optimizer = layout.mesh, job.batch, job.pipeline, job.optimizer
    changes: Changes = {setting: mesh.degree(axis) for axis, setting in job.parallelism.degrees.items()}
    changes[batch.size] = layout.micro_batch_size
    changes[batch.micro_batches] = layout.micro_batches if mesh.pp > 1 else 1
    changes[batch.accumulation] = 1 if mesh.pp > 1 else layout.micro_batches
    changes[job.parallelism.sequence_parallel] = layout.sequence_parallel
    changes[optimizer.sharded] = layout.optimizer_level > 0
    if layout.interleave > 1 or pipeline.section.given:
        changes[pipeline.chunks] = layout.interleave
        changes |= {pipeline.interleaved: layout.interleave > 1, pipeline.scheduler: "1f1b"}
    if layout.optimizer_level > 1 or optimizer.level.given:
        changes[optimizer.level] = f"level{max(layout.optimizer_level, 1)}"
    if isinstance(batch.strategy.value, tuple):
        changes[batch.strategy] = resplit(batch.strategy.value, mesh.dp)
    return changes | _neutral_values(job) | _stale_values(job, layout, has_level=optimizer.level in changes)


def _neutral_values(job: Job) -> Changes:
    """Settings that would otherwise make the job differ from the layout."""
    parallelism = job.parallelism
    neutral: Changes = {
        parallelism.enabled: True,
        parallelism.mode: ParallelMode.SEMI_AUTO_PARALLEL,
        job.batch.interleaved_copies: 1,
        job.recompute.select: False,
        job.recompute.communication: False,
        parallelism.cp_algorithm: "colossalai_cp",
    }
    if not job.is_mcore:
        neutral[parallelism.whole_embedding] = False
    return {setting: value for setting, value in neutral.items() if setting.value != value}


def _stale_values(job: Job, layout: Layout, *, has_level: bool) -> Changes:
    """Settings that need no value, but must not keep an old one."""
    stale: Changes = {
        job.parallelism.mindspore_stages: layout.mesh.pp,
        job.parallelism.device_num: layout.mesh.size,
        job.pipeline.chunks: layout.interleave,
        job.optimizer.shard_size: layout.shard_size,
        job.optimizer.shard_accumulator: None if has_level else False,
    }
    if not layout.sequence_parallel:
        stale[job.model.fine_grain_interleave] = 1
    return {setting: value for setting, value in stale.items() if setting.given}
