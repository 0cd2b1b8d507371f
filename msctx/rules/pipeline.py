"""Pipeline stages, their layers and their schedule."""

from typing import Any

from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.layout.mesh import divisors
from msctx.layout.stages import balanced_chunks, offset_for
from msctx.rules.examples import (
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
from msctx.rules.rule import Finding, Findings, rule
from msctx.sections import Setting


@rule("error", bad={**TWO_STAGES, LAYERS: 3, OFFSET: 0}, good={OFFSET: [1, 0]}, dialects=GRAPH_TRAINER)
def layers_per_stage(job: Job) -> Findings:
    """Each stage holds `layers // stages` layers plus its `offset`, and the total must be the model's.

    An interleaved stage holds `pp_interleave_num` chunks (VPP), and `offset` has a row for each. Only the first
    and the last chunk may be empty. MindFormers adds up the offsets before it repeats a single number or
    row, so it accepts some that plan another number of layers.
    """
    if job.mesh.pp == 1:
        yield from _offsets_without_pipeline(job)
    if job.mesh.pp == 1 or job.pipeline.model_stages.value:
        return
    layers, stages, interleave, offset = job.layers, job.mesh.pp, job.interleave, job.pipeline.offset
    confirmed = not job.task.infers and (job.is_mcore or job.model.family.shares_layer_placement)
    chunks = f"{stages} pipeline stages" + (f" of {interleave} chunks" if interleave > 1 else "")
    if layers + 2 < stages * interleave:
        yield Finding(
            job.parallelism.pp, f"{layers} layers cannot fill {chunks}", fewer_stages(job), confirmed=confirmed
        )
        return
    try:
        job.chunks()
    except ValueError as reason:
        is_even = offset.value == 0
        if is_even and job.is_mcore and job.task.infers:
            return  # inference spreads spare layers by itself
        message = f"{layers} layers do not fill {chunks} " + ("evenly" if is_even else "with these offsets")
        fix = {offset: offset_for(balanced_chunks(layers, stages, interleave))}
        place = offset if offset.given else job.parallelism.pp
        yield Finding(place, message, fix, label=str(reason), confirmed=confirmed)


def _offsets_without_pipeline(job: Job) -> Findings:
    offset = job.pipeline.offset
    if job.is_mcore and job.task.trains and job.registry.release.name == "1.7" and offset.value not in (0, (0,)):
        yield Finding(
            offset, "MindFormers 1.7 checks `offset` against the stages, also if there is only one", {offset: 0}
        )


def fewer_stages(job: Job) -> dict[Setting[Any], int]:
    """A pipeline that the layers can fill, on as many ranks as before."""
    mesh, parallelism = job.mesh, job.parallelism
    stages = max(divisor for divisor in divisors(mesh.pp) if divisor <= job.layers)
    fix: dict[Setting[Any], int] = {}
    if stages != mesh.pp:
        fix[parallelism.pp] = stages
        if parallelism.mindspore_stages.given:
            fix[parallelism.mindspore_stages] = stages
        if job.parallelism.dp_is != "derived":
            fix[parallelism.dp] = mesh.dp * mesh.pp // stages
    if stages * job.pipeline.chunks.value > job.layers:
        fix[job.pipeline.chunks] = job.layers // stages
    return fix


@rule("error", bad={**TWO_STAGES, INTERLEAVE: True, SCHEDULER: "1f1b"}, good={CHUNKS: 1}, dialects=(Mcore,))
def interleave_chunks(job: Job) -> Findings:
    """With `pipeline_interleave` (VPP), an mcore model needs `pp_interleave_num`, the chunks of layers in a stage."""
    interleaved, chunks = job.pipeline.interleaved, job.pipeline.chunks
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
    scheduler, chunks, recompute = job.pipeline.scheduler, job.pipeline.chunks, job.recompute.layers
    if not job.compiler_shards or scheduler.value != "zero_bubble_v":
        return
    stages, rows = job.mesh.pp, recompute.value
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
    splits, scheduler = job.pipeline.sequence_splits, job.pipeline.scheduler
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
    recompute, stages = job.recompute, job.mesh.pp
    if not job.task.trains or recompute.swap.if_known():
        return
    for setting in (recompute.layers, recompute.select, recompute.communication):
        counts = setting.value
        if isinstance(counts, tuple) and all(isinstance(count, int) for count in counts) and len(counts) > stages:
            message = f"`{setting.name}` lists {len(counts)} stages, but the job has {stages}"
            yield Finding(setting, message, {setting: list(counts[:stages])})
