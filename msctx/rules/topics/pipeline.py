"""Pipeline stages, their layers and their schedule."""

from dataclasses import replace
from typing import Any

from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.job.stages import offset_for
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import (
    CHUNKS,
    DP,
    INTERLEAVE,
    LAYERS,
    MICRO_BATCHES,
    OFFSET,
    PP,
    RECOMPUTE,
    SCHEDULER,
    TWO_STAGES,
)
from msctx.rules.topics.splitting import misplaced_layers, too_few_layers


@rule("error", bad={**TWO_STAGES, LAYERS: 3, OFFSET: 0}, good={OFFSET: [1, 0]}, dialects=GRAPH_TRAINER)
def layers_per_stage(job: Job) -> Findings:
    """Each stage holds `layers // stages` layers plus its `offset`, and the total must be the model's.

    An interleaved stage holds `pp_interleave_num` chunks (VPP), and `offset` has a row for each. Only the first
    and the last chunk may be empty. MindFormers adds up the offsets before it repeats a single number or
    row, so it accepts some that plan another number of layers.
    """
    if job.mesh.pp == 1:
        yield from _offsets_without_pipeline(job)
        return
    if job.pipeline.model_stages.value:
        return
    finding = too_few_layers(job, empty_chunks=2)
    spreads_spare_layers = job.is_mcore and job.task.infers and job.pipeline.offset.value == 0
    if finding is None and not spreads_spare_layers:
        finding = misplaced_layers(job, job.pipeline.offset, offset_for)
    if finding:
        confirmed = not job.task.infers and (job.is_mcore or job.model.family.shares_layer_placement)
        yield replace(finding, confirmed=confirmed)


def _offsets_without_pipeline(job: Job) -> Findings:
    offset = job.pipeline.offset
    if job.is_mcore and job.task.trains and job.registry.release.name == "1.7" and offset.value not in (0, (0,)):
        yield Finding(
            offset, "MindFormers 1.7 checks `offset` against the stages, also if there is only one", {offset: 0}
        )


@rule("error", bad={**TWO_STAGES, INTERLEAVE: True, SCHEDULER: "1f1b"}, good={CHUNKS: 1}, dialects=(Mcore,))
def interleave_chunks(job: Job) -> Findings:
    """With `pipeline_interleave` (VPP), an mcore model needs `pp_interleave_num`, the chunks of layers in a stage."""
    interleaved = job.pipeline.interleaved
    chunks = job.pipeline.chunks
    if job.task.trains and job.compiler_shards and interleaved.value and chunks.state == "default":
        yield Finding(interleaved, "`pipeline_interleave` needs `pp_interleave_num`", {chunks: 1})


@rule("warning", bad={DP: 2, PP: 4, MICRO_BATCHES: 2, LAYERS: 4}, good={MICRO_BATCHES: 4}, dialects=GRAPH_TRAINER)
def few_micro_batches(job: Job) -> Findings:
    """With fewer micro batches than stages, most stages are idle most of the time. It does compile."""
    if job.task.trains and job.micro_batches < job.mesh.pp:
        message = f"{job.micro_batches} micro batches cannot keep {job.mesh.pp} stages busy"
        yield Finding(job.batch.micro_batches, message, {job.batch.micro_batches: job.mesh.pp})


@rule(
    "error",
    bad={**TWO_STAGES, INTERLEAVE: True, SCHEDULER: "zero_bubble_v", CHUNKS: 2, LAYERS: 4},
    good={MICRO_BATCHES: 4},
    dialects=GRAPH_TRAINER,
)
def zero_bubble(job: Job) -> Findings:
    """`zero_bubble_v` needs two chunks on each of two or more stages, and two micro batches for each stage.

    A list under `recompute` needs a row for each chunk. Legacy Llama does not place its layers for this schedule.
    """
    scheduler = job.pipeline.scheduler
    chunks = job.pipeline.chunks
    recompute = job.recompute.layers
    if not job.compiler_shards or scheduler.value != "zero_bubble_v":
        return
    stages = job.mesh.pp
    rows = recompute.value
    if not job.is_mcore:
        if stages > 1 and job.model.code.is_built_in and job.model.family.shares_layer_placement:
            was_seen = job.model.code.is_tested and job.registry.release.name == "1.9"
            yield Finding(scheduler, "zero_bubble_v needs an mcore model", {scheduler: "1f1b"}, confirmed=was_seen)
        return
    if stages < 2:
        yield Finding(scheduler, "zero_bubble_v needs a pipeline", {scheduler: "1f1b"})
        return
    if chunks.value != 2:
        yield Finding(chunks, "zero_bubble_v needs `pp_interleave_num: 2`", {chunks: 2}, safe=not chunks.given)
    if job.micro_batches < 2 * stages:
        message = f"zero_bubble_v needs {2 * stages} micro batches for {stages} stages"
        yield Finding(job.batch.micro_batches, message, {job.batch.micro_batches: 2 * stages})
    if isinstance(rows, tuple) and not (len(rows) > 1 and isinstance(rows[0], tuple)):
        yield Finding(recompute, "zero_bubble_v needs a row of `recompute` for each chunk", {recompute: True})


@rule(
    "error",
    bad={**TWO_STAGES, INTERLEAVE: True, SCHEDULER: "seqvpp", CHUNKS: 1},
    good={SCHEDULER: "seqpipe"},
    dialects=GRAPH_TRAINER,
)
def sequence_pipeline(job: Job) -> Findings:
    """`seqvpp` needs `seq_split_num` above 1. Only legacy models support that, and only without recomputation."""
    splits = job.pipeline.sequence_splits
    scheduler = job.pipeline.scheduler
    without_seqvpp: dict[Any, Any] = {scheduler: "seqpipe"} if scheduler.value == "seqvpp" else {}
    if splits.value == 1:
        if without_seqvpp:
            yield Finding(scheduler, "seqvpp needs `seq_split_num` above 1", without_seqvpp)
    elif job.mesh.pp > 1 and job.task.trains:
        obstacles = {
            "an mcore model": job.is_mcore,
            "recomputation": job.recompute.layers.value,
            "`calculate_per_token_loss`": job.batch.per_token_loss.if_known(),
            "`dynamic_batch`": job.data.dynamic_batch.if_known(),
        }
        if obstacle := next((name for name, present in obstacles.items() if present), None):
            message = f"`seq_split_num` cannot be used with {obstacle}"
            yield Finding(splits, message, {splits: 1, **without_seqvpp})


@rule("error", bad={**TWO_STAGES, RECOMPUTE: [1, 0, 1]}, good={RECOMPUTE: [1, 0]}, dialects=GRAPH_TRAINER)
def recompute_list(job: Job) -> Findings:
    """A flat list of recomputed layers has one count for each stage at most.

    With `swap_config.swap` the entries are layer numbers instead, and the rule does not apply.
    """
    recompute = job.recompute
    stages = job.mesh.pp
    if not job.task.trains or recompute.swap.if_known():
        return
    for setting in (recompute.layers, recompute.select, recompute.communication):
        counts = setting.value
        if isinstance(counts, tuple) and all(isinstance(count, int) for count in counts) and len(counts) > stages:
            message = f"`{setting.name}` lists {len(counts)} stages, but the job has {stages}"
            yield Finding(setting, message, {setting: list(counts[:stages])})
