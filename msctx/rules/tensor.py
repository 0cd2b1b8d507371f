"""Tensor, sequence and context parallelism in MindFormers' models."""

from contextlib import suppress
from math import gcd

from msctx.config import UnknownValue
from msctx.layout.job import Job
from msctx.rules.keys import CP, DP, MODEL, MP, SEQUENCE_PARALLEL
from msctx.rules.rule import Finding, Findings, nearest_divisors, round_up, rule

_HEADS = f"{MODEL}.num_attention_heads"
_KV_HEADS = f"{MODEL}.num_key_value_heads"
_FLASH = f"{MODEL}.use_flash_attention"
_ALGORITHM = "parallel_config.context_parallel_algo"
_ULYSSES = "parallel_config.ulysses_degree_in_cp"
_SLICE_ACTIVATION = "recompute_config.recompute_slice_activation"


def _splits_tensors(job: Job) -> bool:
    return job.is_mindformers and job.mesh.mp > 1


def _is_confirmed(job: Job) -> bool:
    """Of the legacy models, only Llama has been put to the test."""
    return job.is_mcore or job.model.family in ("llama", "")


def _is_mcore_inference(job: Job) -> bool:
    return job.is_mcore and job.config["run_mode"] == "predict"


def _ulysses_degree(job: Job) -> int:
    algorithm = job.config[_ALGORITHM]
    if job.mesh.cp == 1 or algorithm == "colossalai_cp":
        return 1
    return job.mesh.cp if algorithm == "ulysses_cp" else int(job.config[_ULYSSES])


def _indivisible(job: Job, size: int, what: str) -> Finding:
    """Point at the tensor degree, and offer the nearest ones that suit the whole model."""
    mp, common = job.mesh.mp, size
    for figure in (job.model.heads, job.model.ffn, job.model.kv_heads):
        with suppress(UnknownValue):
            common = gcd(common, figure())
    devices = job.mesh.dp * mp
    options = nearest_divisors(gcd(common, devices), mp)
    advice = ", or ".join(f"model_parallel: {n} with data_parallel: {devices // n}" for n in options)
    fix = {MP: options[0], DP: devices // options[0]}
    message = f"{size} {what} do not split over {mp} tensor-parallel ranks"
    return Finding(MP, message, fix, advice, confirmed=_is_confirmed(job))


@rule("error", bad={DP: 2, MP: 4, _HEADS: 6, _KV_HEADS: 6, f"{MODEL}.hidden_size": 384}, good={DP: 4, MP: 2})
def heads_per_rank(job: Job) -> Findings:
    """Each tensor-parallel rank takes whole attention heads."""
    if _splits_tensors(job) and not job.model.flag("use_3d_tensor_parallel"):
        heads = job.model.heads()
        if heads % job.mesh.mp:
            yield _indivisible(job, heads, "attention heads")


@rule("error", bad={DP: 2, MP: 4, _KV_HEADS: 2}, good={DP: 4, MP: 2})
def kv_heads_per_rank(job: Job) -> Findings:
    """Each tensor-parallel rank takes whole key-value heads.

    mcore's inference copies them instead where the degree is a multiple of their number, and so does GLM.
    Latent attention has none to split.
    """
    if not _splits_tensors(job) or job.model.has_latent_attention or job.model.flag("use_3d_tensor_parallel"):
        return
    kv_heads, mp = job.model.kv_heads(), job.mesh.mp
    copied = (_is_mcore_inference(job) or job.model.family == "chatglm2") and mp % kv_heads == 0
    if kv_heads % mp and not copied:
        yield _indivisible(job, kv_heads, "key-value heads")


@rule("error", bad={f"{MODEL}.hidden_size": 520, _HEADS: 16}, good={f"{MODEL}.hidden_size": 528})
def hidden_per_head(job: Job) -> Findings:
    """The hidden size must be a multiple of the heads, even where `head_dim` is given."""
    if job.is_mindformers and _is_confirmed(job) and not _is_mcore_inference(job):
        hidden, heads, key = job.model.count("hidden"), job.model.heads(), job.model.key("hidden")
        if hidden % heads and not job.model.has_latent_attention:
            message = f"a hidden size of {hidden} does not split into {heads} heads"
            yield Finding(key, message, {key: round_up(hidden, heads)})


@rule("error", bad={DP: 2, MP: 4, f"{MODEL}.intermediate_size": 1022}, good={DP: 4, MP: 2})
def ffn_per_rank(job: Job) -> Findings:
    """The feed-forward layer's width is split over the tensor-parallel ranks."""
    if _splits_tensors(job) and not job.model.flag("use_3d_tensor_parallel"):
        all_experts = "moe" in job.model.family and not job.model.count("dense_layers", 0)
        if not all_experts and job.model.ffn() % job.mesh.mp:
            yield _indivisible(job, job.model.ffn(), "feed-forward channels")


@rule("error", bad={DP: 4, MP: 2, f"{MODEL}.vocab_size": 1001}, good={f"{MODEL}.vocab_size": 1002})
def vocab_per_rank(job: Job) -> Findings:
    """mcore splits the vocabulary over the tensor-parallel ranks.

    Legacy models keep it whole on each rank instead, which costs memory: that is a warning.
    """
    if _splits_tensors(job) and (job.is_mcore or not job.config["parallel_config.vocab_emb_dp"]):
        vocab, key, mp = job.model.count("vocab"), job.model.key("vocab"), job.mesh.mp
        if vocab % mp:
            message = f"a vocabulary of {vocab} does not split over {mp} tensor-parallel ranks"
            yield Finding(key, message, {key: round_up(vocab, mp)}, confirmed=job.is_mcore)


@rule("error", bad={SEQUENCE_PARALLEL: True, MP: 1}, good={SEQUENCE_PARALLEL: False})
def sequence_parallel_alone(job: Job) -> Findings:
    """Sequence parallelism splits over the tensor-parallel ranks, so mcore refuses it without any."""
    if job.is_mcore and job.degrees_apply and job.config[SEQUENCE_PARALLEL] and job.mesh.mp == 1:
        message = "sequence parallelism needs `model_parallel` above 1"
        yield Finding(SEQUENCE_PARALLEL, message, {SEQUENCE_PARALLEL: False})


@rule(
    "error",
    bad={DP: 4, MP: 2, SEQUENCE_PARALLEL: True, f"{MODEL}.seq_length": 251},
    good={f"{MODEL}.seq_length": 252},
)
def sequence_per_rank(job: Job) -> Findings:
    """The sequence is split over the context-parallel ranks, and with sequence parallelism over mp too."""
    if not job.is_mindformers or not job.trains:
        return
    parts = job.mesh.cp * (job.mesh.mp if job.config[SEQUENCE_PARALLEL] else 1)
    if parts > 1 and (length := job.model.sequence()) % parts:
        key = job.model.key("sequence")
        message = f"a sequence of {length} tokens does not split over {parts} ranks"
        yield Finding(key, message, {key: round_up(length, parts)}, confirmed=_is_confirmed(job))


@rule("error", bad={DP: 4, CP: 2, _FLASH: False}, good={_FLASH: True})
def needs_flash_attention(job: Job) -> Findings:
    """Context parallelism needs flash attention. In mcore, so do ring attention and compressed masks."""
    if not job.is_mindformers or job.model.flag("use_flash_attention", job.is_mcore and job.mesh.cp == 1):
        return
    features = ("use_ring_attention", "use_attn_mask_compression", "use_eod_attn_mask_compression")
    users = ["context parallelism"] if job.mesh.cp > 1 else []
    users += [f"`{name}`" for name in features if job.is_mcore and job.model.flag(name)]
    if users:
        yield Finding(_FLASH, f"{users[0]} needs flash attention", {_FLASH: True})


@rule(
    "error",
    bad={DP: 1, MP: 2, CP: 4, _ALGORITHM: "ulysses_cp", f"{MODEL}.n_kv_heads": 4},
    good={_ALGORITHM: "colossalai_cp"},
    example="legacy",
)
def ulysses_heads(job: Job) -> Findings:
    """Ulysses splits the heads again after tensor parallelism has: the key-value heads too, in legacy models."""
    if not job.is_mindformers or (degree := _ulysses_degree(job)) == 1 or job.mesh.cp % degree:
        return
    parts = job.mesh.mp * degree
    heads = job.model.heads() if job.is_mcore else job.model.kv_heads()
    if heads % parts:
        message = f"{heads} heads do not split over mp {job.mesh.mp} x Ulysses degree {degree}"
        yield Finding(_ALGORITHM, message, {_ALGORITHM: "colossalai_cp"}, confirmed=_is_confirmed(job))


@rule("error", bad={DP: 2, CP: 4, _ALGORITHM: "hybrid_cp", _ULYSSES: 3}, good={_ULYSSES: 2}, example="legacy")
def hybrid_context(job: Job) -> Findings:
    """`hybrid_cp` gives a factor of the context degree to Ulysses. MindFormers 1.9's mcore lacks it."""
    if not job.is_mindformers or job.config[_ALGORITHM] != "hybrid_cp" or (cp := job.mesh.cp) == 1:
        return
    if cp % (degree := job.config[_ULYSSES]):
        message = f"a Ulysses degree of {degree} does not divide context_parallel {cp}"
        yield Finding(_ULYSSES, message, {_ULYSSES: nearest_divisors(cp, degree)[0]})
    if job.is_mcore:
        message = "mcore takes `hybrid_cp` only from MindFormers 2.1 on"
        yield Finding(_ALGORITHM, message, {_ALGORITHM: "colossalai_cp"}, confirmed=False)


@rule(
    "error",
    bad={DP: 4, MP: 2, f"{MODEL}.fine_grain_interleave": 2},
    good={SEQUENCE_PARALLEL: True},
    example="legacy",
)
def fine_grain_interleave(job: Job) -> Findings:
    """`fine_grain_interleave` overlaps the communication of sequence or context parallelism, so it needs one."""
    if job.is_mindformers and job.model.count("fine_grain_interleave", 0) > 1 and job.mesh.cp == 1:
        key = job.model.key("fine_grain_interleave")
        if not (job.degrees_apply and job.config[SEQUENCE_PARALLEL]):
            message = "`fine_grain_interleave` needs sequence or context parallelism"
            yield Finding(key, message, {key: 1}, confirmed=job.trains)


@rule("error", bad={_SLICE_ACTIVATION: True}, good={_SLICE_ACTIVATION: False})
def slice_activation(job: Job) -> Findings:
    """mcore cannot split what a recomputed layer keeps."""
    if job.is_mcore and job.config[_SLICE_ACTIVATION]:
        message = "mcore refuses `recompute_slice_activation`"
        yield Finding(_SLICE_ACTIVATION, message, {_SLICE_ACTIVATION: False}, confirmed=job.trains)
