"""Where MindFormers 2's PyNative trainer has rules of its own. It derives the data-parallel degree itself."""

import re
from dataclasses import replace

from msctx.config.schema.pynative import CP_METHODS, DISPATCHERS
from msctx.diagnostics import plural, to_yaml
from msctx.dialects import PyNative
from msctx.job import Job
from msctx.job.families import PYNATIVE_QKV
from msctx.job.stages import balanced_chunks, ranges_for
from msctx.rules.rule import Finding, Findings, nearest_divisors, round_up, rule
from msctx.rules.topics.examples import PYNATIVE_EXPERTS
from msctx.rules.topics.patterns import why_no_expression
from msctx.rules.topics.pynative_fields import IN_A_PYNATIVE_FILE, typed
from msctx.rules.topics.splitting import misplaced_layers, too_few_layers, uneven_sequence, uneven_split
from msctx.rules.topics.world import fitted_degrees


@rule(
    "error",
    bad={"parallelism.context_parallel": 3},
    good={"parallelism.context_parallel": 1},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_world_size(job: Job) -> Findings:
    """The tensor, context and pipeline degrees must divide the ranks, and `data_parallel_shard` the rest."""
    degrees = job.degrees
    shards = job.parallelism.weight_shards
    if job.world_size % degrees.size:
        fix = fitted_degrees(job)
        message = f"tp {degrees.mp} x cp {degrees.cp} x pp {degrees.pp} does not divide {job.world_size} ranks"
        yield Finding(next(iter(fix)), message, fix)
    elif job.mesh.dp % job.weight_copies:
        message = f"{job.mesh.dp} data-parallel ranks do not form groups of {shards.value}"
        yield Finding(shards, message, {shards: nearest_divisors(job.mesh.dp, shards.value)[0]})
    elif (sharing := job.mesh.dp // job.weight_copies) != shards.value and 0 < shards.value < job.mesh.dp:
        message = f"the trainer would shard over {sharing} ranks, not {shards.value}"
        yield Finding(shards, message, {shards: sharing}, confirmed=False)
    dense = typed(job, "parallelism", "dense_fsdp_shard_size")
    sharing = job.mesh.dp // job.weight_copies * job.mesh.cp
    if dense.given and job.world_size > 1 and (dense.value < 1 or sharing % dense.value):
        message = f"{dense.value} does not divide the {sharing} ranks that share a weight"
        yield Finding(dense, message, {dense: nearest_divisors(sharing, dense.value)[0]})


@rule(
    "error",
    bad={"parallelism.tensor_parallel": 2, "parallelism.sequence_parallel": False},
    good={"parallelism.sequence_parallel": True},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_sequence_parallel(job: Job) -> Findings:
    """Since MindFormers 2.1, tensor parallelism needs sequence parallelism. That is no key of the model."""
    setting = job.parallelism.sequence_parallel
    misplaced = job.field("model", setting.name)
    if misplaced.given:
        yield Finding(
            misplaced, f"`{setting.name}` does not belong to the model", {misplaced: None, setting: misplaced.value}
        )
    if job.degrees.mp > 1 and not setting.value and job.registry.release.since("2.1"):
        yield Finding(setting, "tensor parallelism needs `sequence_parallel`", {setting: True}, safe=not setting.given)


@rule(
    "error",
    bad={"training.global_batch_size": 12},
    good={"training.global_batch_size": 16},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_batch(job: Job) -> Findings:
    """The global batch is a whole number of micro batches on every data-parallel rank, also during a ramp-up.

    It is 1 unless it is given.
    """
    setting = job.batch.global_size
    step = job.mesh.dp * job.batch.size.value
    if setting.value and setting.value % step:
        message = f"a global batch of {setting.value} is no multiple of {step}: dp {job.mesh.dp} x the local batch"
        yield Finding(setting, message, {setting: round_up(setting.value, step)})
    else:
        yield from _ramp_up(job, step)
    count = typed(job, "parallelism", "pipeline_parallel_microbatch_size")
    if count.value not in (1, job.micro_batches):
        message = f"the trainer replaces it with {job.micro_batches}, which follows from the global batch"
        yield Finding(count, message, {count: None}, "remove it", confirmed=False)


def _ramp_up(job: Job, step: int) -> Findings:
    ramp = typed(job, "training", "rampup_batch_size")
    if len(ramp.value or ()) != 3 or min(ramp.value[:2]) <= 0:
        return
    first, increment, samples = ramp.value
    sizes = range(first, job.global_batch + 1, increment)
    if job.global_batch not in sizes or any(size % step for size in sizes[:2]):
        message = f"a ramp-up must go in multiples of {step}, and end on the global batch of {job.global_batch}"
        yield Finding(ramp, message, {ramp: [step, step, samples]})


@rule(
    "error",
    bad={**PYNATIVE_EXPERTS, "parallelism.pipeline_parallel": 2, "model.num_hidden_layers": 3},
    good={"parallelism.pipeline_parallel_layers_per_stage": ["0-1", "2-2"]},
    example="pynative",
    dialects=(PyNative,),
    ranks=8,
)
def pynative_layers(job: Job) -> Findings:
    """Layers must divide among the chunks, or each stage must list one range of layers for each chunk.

    The trainer does not compare the ranges with the model: with a gap or an overlap, layers vanish or run twice.
    """
    if job.mesh.pp == 1 or not job.model.code.has_stages:
        return
    ranges = job.pipeline.layer_ranges
    is_null = not ranges.given and ranges.name in job.field("parallelism").value and job.is_written_as_null(ranges.key)
    if finding := too_few_layers(job, empty_chunks=0):
        yield replace(finding, confirmed=not ranges.given)
    elif is_null:
        fix = {ranges: ranges_for(balanced_chunks(job.layers, job.mesh.pp, job.interleave))}
        yield Finding(ranges, f"with a pipeline, `{ranges.name}` cannot be null", fix)
    elif finding := misplaced_layers(job, ranges, ranges_for):
        yield finding


@rule(
    "error", bad={"parallelism.pipeline_parallel": 2}, good={"parallelism.pipeline_parallel": 1}, **IN_A_PYNATIVE_FILE
)
def pynative_pipeline(job: Job) -> Findings:
    """Not every model takes a pipeline, and none does with swap. The schedule `interleaved_1f1b` needs VPP."""
    if job.mesh.pp == 1:
        return
    schedule = typed(job, "parallelism", "pipeline_parallel_schedule")
    chunks = job.pipeline.chunks.value
    if not job.model.code.has_stages:
        message = f"the PyNative class of {job.model.family.name} cannot be split into stages"
        yield Finding(job.parallelism.pp, message, {job.parallelism.pp: 1})
    elif job.recompute.swap.value:
        yield Finding(job.recompute.swap, "swap does not go with a pipeline", {job.recompute.swap: False})
    schedules = ["", "gpipe", "1f1b"]
    if chunks > 1:
        schedules.append("interleaved_1f1b")
    if schedule.value.lower() not in schedules:
        message = f"the schedule cannot be {to_yaml(schedule.value)} with {plural(chunks, 'chunk')} on each stage"
        yield Finding(schedule, message, {schedule: "1f1b"})


@rule(
    "error",
    bad={
        "parallelism.context_parallel": 2,
        "model.seq_length": 2048,
        "train_dataset.dataloader.config.seq_length": 2048,
    },
    good={"model.use_attn_mask_compression": True},
    **IN_A_PYNATIVE_FILE,
)
def pynative_context(job: Job) -> Findings:
    """Context parallelism needs a compressed causal mask, `position_ids`, and a method that suits it."""
    if job.mesh.cp == 1:
        return
    model = job.model
    loader = job.data.loader
    method = job.parallelism.cp_algorithm
    _, plain_mask, eod_mask = model.compressed_masks
    has_eod_mask = eod_mask.value or loader.compressed_mask.value
    is_sparse = model.sparse_attention.if_known()
    if method.value.lower() not in CP_METHODS.values():
        fix = {method: CP_METHODS.get(method.value, "colossal")}
        yield Finding(
            method, f"there is no method called {to_yaml(method.value)}", fix, safe=method.value in CP_METHODS
        )
    else:
        yield from _ulysses(job, method.value.lower())
    if not (plain_mask.value or has_eod_mask or is_sparse):
        yield Finding(job.parallelism.cp, "context parallelism needs a compressed mask", {plain_mask: True})
    if model.rope.fused.value and not has_eod_mask:
        yield Finding(model.rope.fused, "with context parallelism it needs the EOD mask", {model.rope.fused: False})
    mask = typed(job, "parallelism", "context_parallel_mask_type")
    if mask.value.lower() != "causal":
        yield Finding(mask, "context parallelism has only the causal mask", {mask: "causal"})
    if message := uneven_sequence(job, is_split_by_mp=True):
        yield Finding(model.sequence, message, advice="change `seq_length`, or the degrees")
    if loader.is_megatron and (
        "position_ids" not in job.data.columns.value or "attention_mask" in job.data.columns.value
    ):
        message = "context parallelism needs the column `position_ids`, and takes no `attention_mask`"
        yield Finding(job.data.columns, message, advice="change the columns, and turn `create_attention_mask` off")


def _ulysses(job: Job, method: str) -> Findings:
    degree = typed(job, "parallelism", "ulysses_degree_in_cp")
    overlaps = typed(job, "parallelism", "context_parallel_async")
    mesh = job.mesh
    is_sparse = job.model.sparse_attention.if_known()
    possible = {"ulysses": [mesh.cp], "hybrid": [each for each in range(2, mesh.cp) if mesh.cp % each == 0]}.get(method)
    if possible is None:
        if overlaps.value and not is_sparse:
            yield Finding(overlaps, "the method `colossal` cannot be asynchronous", {overlaps: False})
    elif (ranks := degree.value or (mesh.cp if method == "ulysses" else None)) not in possible:
        place = degree if degree.given else job.parallelism.cp_algorithm
        message = f"`{degree.name}` cannot be {to_yaml(ranks)}"
        fix = {degree: possible[0]} if possible else {job.parallelism.cp_algorithm: "colossal"}
        yield Finding(place, f"with the method `{method}` and cp {mesh.cp}, {message}", fix)


@rule(
    "error",
    bad={"parallelism": {"tensor_parallel": 2, "sequence_parallel": True}, "model.vocab_size": 1025},
    good={"model.vocab_size": 1026},
    **IN_A_PYNATIVE_FILE,
)
def pynative_tensor(job: Job) -> Findings:
    """Tensor parallelism splits the sequence, the vocabulary and the FFN. MLA then needs `q_lora_rank`.

    Without MLA, an adapter on `linear_qkv` is not split as its layer is, and the first step fails.
    """
    if (mp := job.mesh.mp) == 1:
        return
    model = job.model
    if message := uneven_split(model.sequence.otherwise(0), "tokens of a sequence", mp):
        yield Finding(model.sequence, message, advice="change `seq_length`, or the degree")
    if message := uneven_split(model.vocab.otherwise(0), "tokens of the vocabulary", mp):
        yield Finding(model.vocab, message, {model.vocab: round_up(model.vocab.value, mp)})
    if message := uneven_split(model.ffn.otherwise(0), "feed-forward channels", mp):
        yield Finding(model.ffn, message, {model.ffn: round_up(model.ffn.value, mp)}, confirmed=False)
    if model.latent.enabled.value and not model.latent.query_rank.value:
        yield Finding(job.parallelism.mp, "with tensor parallelism, MLA needs `q_lora_rank`", {job.parallelism.mp: 1})
    targets = model.tuning.targets
    adapts_qkv = (
        (pattern := targets.otherwise("")) and not why_no_expression(pattern) and re.search(pattern, PYNATIVE_QKV)
    )
    if adapts_qkv and not model.latent.enabled.value:
        message = "LoRA on `linear_qkv` does not go with tensor parallelism"
        yield Finding(targets, message, {job.parallelism.mp: 1}, confirmed=job.registry.release.since("2.1"))
    balancing = model.field("moe_router_load_balancing_type")
    if model.expert_count and balancing.if_known() == "global_aux_loss":
        yield Finding(balancing, "`global_aux_loss` does not go with tensor parallelism", {balancing: "seq_aux_loss"})


@rule(
    "error",
    bad={
        **PYNATIVE_EXPERTS,
        "parallelism": {"expert_parallel": 8, "moe_token_dispatcher_type": "alltoall_deredundency"},
    },
    good={"parallelism.moe_token_dispatcher_type": "alltoall_deredundancy"},
    **IN_A_PYNATIVE_FILE,
)
def pynative_dispatcher(job: Job) -> Findings:
    """The dispatcher is `alltoall` or `alltoall_deredundancy`, which needs at least a whole host of expert ranks."""
    name = typed(job, "parallelism", "moe_token_dispatcher_type")
    per_host = typed(job, "parallelism", "npu_nums_per_device")
    if name.value not in DISPATCHERS.values() and job.mesh.ep > 1:
        fix = {name: DISPATCHERS.get(name.value, "alltoall")}
        yield Finding(name, f"there is no dispatcher called {to_yaml(name.value)}", fix)
    elif name.value == "alltoall_deredundancy" and job.degrees.ep < per_host.value:
        yield Finding(name, f"it needs an `expert_parallel` of {per_host.value} or more", {name: "alltoall"})
