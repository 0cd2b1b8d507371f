"""Values that are changed instead of refused."""

from collections.abc import Iterator
from typing import Any

from msctx.dialects import GRAPH_TRAINER, Custom
from msctx.job import Job
from msctx.job.sections import Changes, Setting
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import CHUNKS, DATASET_STRATEGY, DP, FULL_BATCH, MP, PARALLEL_MODE

Override = tuple[Setting[Any], object, str]  # a setting, the value that is used, and why

_NOT_COMPILED = "the mode is neither semi-auto nor auto"


@rule(
    "note",
    bad={PARALLEL_MODE: "DATA_PARALLEL", DP: 4, MP: 2},
    good={PARALLEL_MODE: "SEMI_AUTO_PARALLEL"},
    example="legacy",
    dialects=(*GRAPH_TRAINER, Custom),
)
def degrees_ignored(job: Job) -> Findings:
    """Without `use_parallel` no degree applies. Outside semi-auto and auto mode, MindFormers' trainer
    resets them all and trains whole copies of the model.
    """
    parallelism = job.parallelism
    ignored = [each for axis, each in parallelism.degrees.items() if axis != "dp" and job.degrees.degree(axis) > 1]
    if ignored and not job.degrees_apply:
        names = ", ".join(f"`{setting.name}`" for setting in ignored)
        fix: Changes = {} if parallelism.enabled.value else {parallelism.enabled: True}
        if job.is_mindformers and not job.changed(fix).degrees_apply:
            fix[parallelism.mode] = "SEMI_AUTO_PARALLEL"
        yield Finding(ignored[0], f"{names} will be 1: every rank holds the whole model", fix)


@rule("note", bad={CHUNKS: 2}, good={CHUNKS: 1})
def value_overridden(job: Job) -> Findings:
    """Another setting overrides this one. The note gives the value that is used, and why."""
    by_trainer = _trainers_overrides(job) if _is_trained_by_mindformers(job) else ()
    for setting, value, reason in (*_setups_overrides(job), *by_trainer):
        if setting.given and setting.value != value:
            yield Finding(setting, f"`{setting.key}` becomes {str(value).lower()}: {reason}", {setting: value})


def _is_trained_by_mindformers(job: Job) -> bool:
    return job.task.trains and job.parallelism.dp_is == "fixed"


def _setups_overrides(job: Job) -> Iterator[Override]:
    parallelism = job.parallelism
    if parallelism.enabled.value:
        if not job.compiler_shards:
            yield job.batch.full_batch, False, _NOT_COMPILED
        yield parallelism.device_num, job.world_size, "that is the size of the cluster"
    if job.mesh.pp > 1:
        yield parallelism.mindspore_stages, job.mesh.pp, "`pipeline_stage` decides"
    if job.own.reduce_degrees.value and parallelism.mp.value != "auto":
        yield parallelism.mp, job.degrees.mp, "there are no more devices"


def _trainers_overrides(job: Job) -> Iterator[Override]:
    mesh = job.mesh
    if not job.parallelism.enabled.value:  # otherwise the global batch is not the one meant: see `lost-value`
        yield job.batch.micro_batches, 1, "there is no pipeline"
        yield job.batch.accumulation, 1, _NOT_COMPILED
    if mesh.mp > 1 and (mesh.pp > 1 or job.model.code.splits_vocabulary):
        yield job.parallelism.whole_embedding, False, "mcore and pipelines always split the embedding"
    if not job.pipeline.interleaved.value:
        yield job.pipeline.chunks, 1, "`pipeline_interleave` is off"
    if job.task.trains_explicitly:
        yield job.model.kv_cache, False, "training keeps no cache"


@rule("note", bad={FULL_BATCH: True, DATASET_STRATEGY: [[8, 1]] * 4}, good={FULL_BATCH: False})
def strategy_beside_full_batch(job: Job) -> Findings:
    """`full_batch` and `dataset_strategy` disagree, and `full_batch` is applied.

    MindFormers' trainer later switches to a listed strategy, and then `full_batch` is the one without effect.
    """
    strategy = job.batch.strategy
    whole = bool(job.full_batch)
    if job.compiler_shards and strategy.value and whole != (strategy.value == "full_batch"):
        message = f"`dataset_strategy` is left out, because `full_batch` is {str(whole).lower()}"
        if whole and _is_trained_by_mindformers(job):
            message = "`full_batch` becomes false when the trainer starts, because there is a `dataset_strategy`"
        yield Finding(strategy, message, {job.batch.full_batch: not whole})
