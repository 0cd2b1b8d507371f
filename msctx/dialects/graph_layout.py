"""A Layout in the settings of graph mode: read from a job, and written back."""

from msctx.config import ParallelMode
from msctx.job import Job
from msctx.job.layout import Layout
from msctx.job.mesh import resplit
from msctx.job.sections import Changes


def layout_of(job: Job) -> Layout:
    optimizer = job.optimizer
    has_pipeline = job.mesh.pp > 1
    level = int((optimizer.level.value or "level1")[-1])
    level = max(level, 2 if optimizer.shard_accumulator.value else 1)
    threshold = optimizer.shard_threshold_kb.value
    return Layout(
        job.mesh,
        job.micro_batch_size,
        job.micro_batches,
        job.interleave if has_pipeline else 1,
        sequence_parallel=job.parallelism.sequence_parallel.value,
        optimizer_level=level if job.compiler_shards and optimizer.sharded.value else 0,
        shard_size=optimizer.shard_size.value or -1,
        shard_threshold_kb=64 if threshold is None else threshold,
        whole_vocabulary=not job.model.code.splits_vocabulary
        and not has_pipeline
        and job.parallelism.whole_embedding.value,
        scheduler=job.pipeline.scheduler.value or "1f1b",
        regathers=job.recompute.regather_weights.if_known() is True,
        sequence_splits=job.pipeline.sequence_splits.value if has_pipeline else 1,
    )


def changes_for(job: Job, layout: Layout) -> Changes:
    mesh = layout.mesh
    batch = job.batch
    pipeline = job.pipeline
    optimizer = job.optimizer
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
    if not job.model.code.splits_vocabulary:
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
