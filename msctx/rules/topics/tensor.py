"""Tensor, sequence and context parallelism in MindFormers' models."""

from dataclasses import replace
from math import gcd
from typing import Any

from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.rules.rule import Finding, Findings, nearest_divisors, round_up, rule
from msctx.rules.topics.examples import (
    CP,
    CP_ALGORITHM,
    DP,
    FLASH,
    HEADS,
    KV_HEADS,
    MODEL,
    MP,
    SEQUENCE_PARALLEL,
    ULYSSES,
)
from msctx.rules.topics.splitting import uneven_sequence, uneven_split

# Each algorithm that splits the heads, and the one that gathers keys instead, as each dialect spells them.
_WITHOUT_ULYSSES = {
    "ulysses_cp": "colossalai_cp",
    "hybrid_cp": "colossalai_cp",
    "ulysses": "colossal",
    "hybrid": "colossal",
}


def _splits_tensors(job: Job) -> bool:
    return job.mesh.mp > 1 and not job.model.tensor_parallel_3d.value


def _is_mcore_inference(job: Job) -> bool:
    return job.is_mcore and job.task.predicts


def _uneven(job: Job, size: int, what: str) -> Findings:
    """Points at the tensor degree, and offers the nearest ones that suit the whole model."""
    message = uneven_split(size, what, job.mesh.mp)
    if message is None:
        return
    model = job.model
    mp = job.parallelism.mp
    dp = job.parallelism.dp
    sizes = (each.value for each in (model.heads, model.ffn, model.kv_heads) if each.is_known)
    devices = job.mesh.dp * job.mesh.mp
    degrees = nearest_divisors(gcd(size, devices, *sizes), job.mesh.mp)
    if job.parallelism.dp_is == "derived":
        yield Finding(mp, message, {mp: min(degrees)}, confirmed=job.model.code.is_tested)
        return
    advice = ", or ".join(f"{mp.name}: {degree} with {dp.name}: {devices // degree}" for degree in degrees)
    fix: dict[Any, int] = {mp: degrees[0], dp: devices // degrees[0]}
    yield Finding(mp, message, fix, advice, confirmed=job.model.code.is_tested)


@rule(
    "error",
    bad={DP: 2, MP: 4, HEADS: 6, KV_HEADS: 6, f"{MODEL}.hidden_size": 384},
    good={DP: 4, MP: 2},
    dialects=ANY_TRAINER,
)
def heads_per_rank(job: Job) -> Findings:
    """Each tensor-parallel rank takes whole attention heads."""
    if _splits_tensors(job):
        yield from _uneven(job, job.model.heads.value, "attention heads")


@rule(
    "error",
    bad={DP: 2, MP: 4, KV_HEADS: 2},
    good={DP: 4, MP: 2},
    dialects=ANY_TRAINER,
)
def kv_heads_per_rank(job: Job) -> Findings:
    """Each tensor-parallel rank takes whole key-value heads.

    mcore's inference copies them instead where the degree is a multiple of their number, and so does GLM.
    Latent attention (MLA) has none to split.
    """
    model = job.model
    mp = job.mesh.mp
    if not _splits_tensors(job) or model.latent.enabled.value or not model.family.has_kv_heads:
        return
    kv_heads = model.kv_heads.value
    copied = (_is_mcore_inference(job) or model.family.copies_kv_heads) and mp % kv_heads == 0
    if not copied and (model.kv_heads is not model.heads or job.is_mindformers):
        yield from _uneven(job, kv_heads, "key-value heads")


@rule("error", bad={f"{MODEL}.hidden_size": 520, HEADS: 16}, good={f"{MODEL}.hidden_size": 528}, dialects=ANY_TRAINER)
def hidden_per_head(job: Job) -> Findings:
    """The hidden size must be a multiple of the heads, even where `head_dim` is given."""
    if not job.model.code.is_tested or _is_mcore_inference(job):
        return
    hidden = job.model.hidden
    heads = job.model.heads
    if hidden.value % heads.value and not job.model.latent.enabled.value:
        message = f"a hidden size of {hidden.value} does not split into {heads.value} heads"
        yield Finding(hidden, message, {hidden: round_up(hidden.value, heads.value)})


@rule("error", bad={DP: 2, MP: 4, f"{MODEL}.intermediate_size": 1022}, good={DP: 4, MP: 2}, dialects=GRAPH_TRAINER)
def ffn_per_rank(job: Job) -> Findings:
    """The feed-forward layer's width is split over the tensor-parallel ranks."""
    model = job.model
    has_dense_layers = model.family.has_dense_layers or model.experts.dense_layers.value
    if _splits_tensors(job) and has_dense_layers:
        yield from _uneven(job, model.ffn.value, "feed-forward channels")


@rule(
    "error",
    bad={DP: 4, MP: 2, f"{MODEL}.vocab_size": 1001},
    good={f"{MODEL}.vocab_size": 1002},
    dialects=GRAPH_TRAINER,
)
def vocab_per_rank(job: Job) -> Findings:
    """mcore splits the vocabulary over the tensor-parallel ranks.

    Legacy models keep it whole on each rank instead, which costs memory: that is a warning.
    """
    vocab = job.model.vocab
    mp = job.mesh.mp
    is_split = job.is_mcore or not job.parallelism.whole_embedding.value
    if mp == 1 or not is_split:
        return
    for finding in _uneven(job, vocab.value, "tokens of the vocabulary"):
        if not job.is_pretrained:
            finding = Finding(vocab, finding.message, {vocab: round_up(vocab.value, mp)})
        yield replace(finding, confirmed=job.is_mcore)


@rule("error", bad={SEQUENCE_PARALLEL: True, MP: 1}, good={SEQUENCE_PARALLEL: False}, dialects=(Mcore,))
def sequence_parallel_alone(job: Job) -> Findings:
    """Sequence parallelism splits over the tensor-parallel ranks, so mcore refuses it if `model_parallel` is 1."""
    setting = job.parallelism.sequence_parallel
    if job.degrees_apply and setting.value and job.mesh.mp == 1:
        yield Finding(setting, "sequence parallelism needs `model_parallel` above 1", {setting: False})


@rule(
    "error",
    bad={DP: 4, MP: 2, SEQUENCE_PARALLEL: True, f"{MODEL}.seq_length": 251},
    good={f"{MODEL}.seq_length": 252},
    dialects=GRAPH_TRAINER,
)
def sequence_per_rank(job: Job) -> Findings:
    """The sequence is split over the context-parallel ranks, and with sequence parallelism over mp too."""
    if not job.task.trains:
        return
    is_split_by_mp = job.parallelism.sequence_parallel.value
    if message := uneven_sequence(job, is_split_by_mp=is_split_by_mp):
        sequence = job.model.sequence
        parts = job.mesh.cp * job.mesh.mp if is_split_by_mp else job.mesh.cp
        fix = {sequence: round_up(sequence.value, parts)}
        yield Finding(sequence, message, fix, confirmed=job.model.code.is_tested)


@rule("error", bad={DP: 4, CP: 2, FLASH: False}, good={FLASH: True}, dialects=GRAPH_TRAINER)
def needs_flash_attention(job: Job) -> Findings:
    """Context parallelism needs flash attention. In mcore, so do ring attention and compressed masks."""
    flash = job.model.flash_attention
    if flash.value:
        return
    if job.mesh.cp > 1:
        yield Finding(flash, "context parallelism needs flash attention", {flash: True}, safe=not flash.given)
    elif job.is_mcore and flash.given and (users := [each for each in job.model.compressed_masks if each.value]):
        yield Finding(flash, f"`{users[0].name}` needs flash attention", {flash: True})


@rule(
    "error",
    bad={DP: 1, MP: 2, CP: 4, CP_ALGORITHM: "ulysses_cp", f"{MODEL}.n_kv_heads": 4},
    good={CP_ALGORITHM: "colossalai_cp"},
    example="legacy",
    dialects=ANY_TRAINER,
)
def ulysses_heads(job: Job) -> Findings:
    """Ulysses splits the heads again after tensor parallelism has: the key-value heads too, in legacy models."""
    algorithm = job.parallelism.cp_algorithm
    mesh = job.mesh
    name = str(algorithm.value).lower()
    if mesh.cp == 1 or name not in _WITHOUT_ULYSSES or job.model.sparse_attention.if_known():
        return
    degree = job.parallelism.ulysses_degree.value if name.startswith("hybrid") else mesh.cp
    if not degree or degree == 1 or mesh.cp % degree:
        return
    splits_kv_heads = job.is_mindformers and not job.is_mcore
    heads = job.model.kv_heads.value if splits_kv_heads else job.model.heads.value
    if heads % (mesh.mp * degree):
        message = f"{heads} heads do not split over mp {mesh.mp} x Ulysses degree {degree}"
        fix = {algorithm: _WITHOUT_ULYSSES[name]}
        yield Finding(algorithm, message, fix, confirmed=job.model.code.is_tested)


@rule(
    "error",
    bad={DP: 2, CP: 4, CP_ALGORITHM: "hybrid_cp", ULYSSES: 3},
    good={ULYSSES: 2},
    example="legacy",
    dialects=GRAPH_TRAINER,
)
def hybrid_context(job: Job) -> Findings:
    """With `hybrid_cp`, `ulysses_degree_in_cp` must divide `context_parallel`. MindFormers 1.9's mcore lacks it."""
    algorithm = job.parallelism.cp_algorithm
    degree = job.parallelism.ulysses_degree
    cp = job.mesh.cp
    if job.is_mcore and job.task.trains and cp > 1 and algorithm.value != "hybrid_cp" and degree.value > 1:
        message = f"mcore splits the heads by `ulysses_degree_in_cp` even under `{algorithm.value}`, which can fail"
        yield Finding(degree, message, {degree: 1}, confirmed=False)
    if algorithm.value != "hybrid_cp" or cp == 1:
        return
    if cp % degree.value:
        message = f"a Ulysses degree of {degree.value} does not divide context_parallel {cp}"
        yield Finding(degree, message, {degree: nearest_divisors(cp, degree.value)[0]})
    if job.is_mcore and job.registry.release.name != "2.1":
        message = "mcore takes `hybrid_cp` only from MindFormers 2.1 on"
        yield Finding(algorithm, message, {algorithm: "colossalai_cp"}, confirmed=job.registry.release.name == "1.9")


@rule(
    "error",
    bad={DP: 4, MP: 2, f"{MODEL}.fine_grain_interleave": 2},
    good={SEQUENCE_PARALLEL: True},
    example="legacy",
    dialects=GRAPH_TRAINER,
)
def fine_grain_interleave(job: Job) -> Findings:
    """`fine_grain_interleave` overlaps the communication of sequence or context parallelism, so it needs one."""
    setting = job.model.fine_grain_interleave
    if setting.value > 1 and job.mesh.cp == 1 and not (job.degrees_apply and job.parallelism.sequence_parallel.value):
        message = "`fine_grain_interleave` needs sequence or context parallelism"
        yield Finding(setting, message, {setting: 1}, confirmed=job.task.trains)


@rule(
    "error",
    bad={"recompute_config.recompute_slice_activation": True},
    good={"recompute_config.recompute_slice_activation": False},
    dialects=(Mcore,),
)
def slice_activation(job: Job) -> Findings:
    """mcore cannot split the activations that a recomputed layer saves."""
    setting = job.recompute.slice_activation
    if setting.value:
        message = "mcore does not support `recompute_slice_activation`"
        yield Finding(setting, message, {setting: False}, confirmed=job.task.trains, safe=True)
