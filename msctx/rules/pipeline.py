"""Pipeline stages, their layers and their schedule."""

from collections.abc import Mapping

from msctx.layout.job import Job
from msctx.layout.stages import balanced_chunks, offset_for
from msctx.rules.keys import DP, INTERLEAVE, MICRO_BATCHES, MODEL, PP, RECOMPUTE, SCHEDULER
from msctx.rules.rule import Finding, Findings, rule

_LAYERS = f"{MODEL}.num_hidden_layers"
_OFFSET = f"{MODEL}.offset"
_CHUNKS = f"{MODEL}.pp_interleave_num"
_SPLITS = "parallel_config.seq_split_num"
_TWO_STAGES = {DP: 4, PP: 2, MICRO_BATCHES: 2}

# Other legacy models place their layers by code of their own.
_SHARED_PLACEMENT = ("llama", "chatglm2", "")


@rule("error", bad={**_TWO_STAGES, _LAYERS: 3, _OFFSET: 0}, good={_OFFSET: [1, 0]})
def layers_per_stage(job: Job) -> Findings:
    """Each stage holds `layers // stages` layers plus its `offset`, and the total must be the model's.

    An interleaved stage holds `pp_interleave_num` chunks, and `offset` has a row for each. Only the first
    and the last chunk may be empty. MindFormers adds up the offsets before it repeats a single number or
    row, so it accepts some that plan another number of layers.
    """
    if not job.is_mindformers or job.mesh.pp == 1 or job.model.count("stage_num", 0):
        return
    layers, stages, interleave = job.layers, job.mesh.pp, job.interleave
    confirmed = not job.infers and (job.is_mcore or job.model.family in _SHARED_PLACEMENT)
    chunks = f"{stages} pipeline stages" + (f" of {interleave} chunks" if interleave > 1 else "")
    if layers + 2 < stages * interleave:
        advice = f"use {layers + 2} stages or chunks at most"
        yield Finding(PP, f"{layers} layers cannot fill {chunks}", advice=advice, confirmed=confirmed)
        return
    try:
        job.chunks()
    except ValueError as reason:
        even = job.model.value("offset", 0) == 0
        if even and job.is_mcore and job.infers:
            return  # inference spreads spare layers by itself
        message = f"{layers} layers do not fill {chunks} " + ("evenly" if even else "with these offsets")
        offset = offset_for(balanced_chunks(layers, stages, interleave))
        key = _OFFSET if _OFFSET in job.config else PP
        yield Finding(key, message, {_OFFSET: offset}, label=str(reason), confirmed=confirmed)


@rule("error", bad={**_TWO_STAGES, INTERLEAVE: True, SCHEDULER: "1f1b"}, good={_CHUNKS: 1})
def interleave_chunks(job: Job) -> Findings:
    """With `pipeline_interleave`, an mcore model must say how many chunks a stage holds."""
    interleaves = job.is_mcore and job.trains and job.compiler_shards and job.config[INTERLEAVE]
    if interleaves and job.model.value("pp_interleave_num") is None:
        yield Finding(INTERLEAVE, "interleaving needs `pp_interleave_num`", {_CHUNKS: 1})


@rule("warning", bad={DP: 2, PP: 4, MICRO_BATCHES: 2, _LAYERS: 4}, good={MICRO_BATCHES: 4})
def few_micro_batches(job: Job) -> Findings:
    """With fewer micro batches than stages, most stages are idle most of the time. It does compile."""
    if job.is_mindformers and job.trains and job.micro_batches < job.mesh.pp:
        message = f"{job.micro_batches} micro batches cannot keep {job.mesh.pp} stages busy"
        yield Finding(MICRO_BATCHES, message, {MICRO_BATCHES: job.mesh.pp})


@rule(
    "error",
    bad={**_TWO_STAGES, INTERLEAVE: True, SCHEDULER: "zero_bubble_v", _CHUNKS: 2, _LAYERS: 4},
    good={MICRO_BATCHES: 4},
)
def zero_bubble(job: Job) -> Findings:
    """`zero_bubble_v` needs two chunks on each of two or more stages, and two micro batches a stage.

    A list under `recompute` needs a row for each chunk.
    """
    if not job.is_mcore or not job.compiler_shards or job.config[SCHEDULER] != "zero_bubble_v":
        return
    stages, recompute = job.mesh.pp, job.config[RECOMPUTE]
    if stages < 2:
        yield Finding(SCHEDULER, "zero_bubble_v needs a pipeline", {SCHEDULER: "1f1b"})
        return
    if job.model.count("pp_interleave_num", 1) != 2:
        yield Finding(_CHUNKS, "zero_bubble_v needs two chunks a stage", {_CHUNKS: 2})
    if job.micro_batches < 2 * stages:
        message = f"zero_bubble_v needs {2 * stages} micro batches for {stages} stages"
        yield Finding(MICRO_BATCHES, message, {MICRO_BATCHES: 2 * stages})
    if isinstance(recompute, tuple) and not (len(recompute) > 1 and isinstance(recompute[0], tuple)):
        yield Finding(RECOMPUTE, "zero_bubble_v needs a row of `recompute` for each chunk", {RECOMPUTE: True})


@rule("error", bad={**_TWO_STAGES, INTERLEAVE: True, SCHEDULER: "seqvpp", _CHUNKS: 1}, good={SCHEDULER: "seqpipe"})
def sequence_pipeline(job: Job) -> Findings:
    """`seqvpp` needs the sequence in pieces. Only legacy models can cut it, and only without recomputation."""
    if not job.is_mindformers:
        return
    if job.config[_SPLITS] == 1:
        if job.config[SCHEDULER] == "seqvpp":
            yield Finding(SCHEDULER, "seqvpp needs `seq_split_num` above 1", {SCHEDULER: "seqpipe"})
    elif job.mesh.pp > 1 and job.trains:
        obstacles = {
            "an mcore model": job.is_mcore,
            "recomputation": job.config[RECOMPUTE],
            "`calculate_per_token_loss`": job.config["calculate_per_token_loss"],
            "`dynamic_batch`": job.config["train_dataset.dynamic_batch"],
        }
        if obstacle := next((name for name, present in obstacles.items() if present), None):
            fix = {_SPLITS: 1} | ({SCHEDULER: "seqpipe"} if job.config[SCHEDULER] == "seqvpp" else {})
            yield Finding(_SPLITS, f"`seq_split_num` cannot be used with {obstacle}", fix)


@rule("error", bad={**_TWO_STAGES, RECOMPUTE: [1, 0, 1]}, good={RECOMPUTE: [1, 0]})
def recompute_list(job: Job) -> Findings:
    """A flat list of recomputed layers has one count for each stage at most.

    With `swap_config.swap` the entries are layer numbers instead, and the rule does not apply.
    """
    if not job.is_mindformers or not job.trains or job.config["swap_config.swap"]:
        return
    for name in ("recompute", "select_recompute", "select_comm_recompute"):
        counts = job.config[key := f"recompute_config.{name}"]
        if isinstance(counts, bool | Mapping) or not all(isinstance(count, int) for count in counts):
            continue
        if len(counts) > job.mesh.pp:
            message = f"`{name}` lists {len(counts)} stages, but the job has {job.mesh.pp}"
            yield Finding(key, message, {key: list(counts[: job.mesh.pp])})
