"""Features that work alone, but that MindSpore cannot compile together. The differential benchmark found these."""

from fnmatch import fnmatchcase

from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import (
    ACCUMULATION,
    CORPUS,
    CP,
    CP_ALGORITHM,
    DP,
    MP,
    SHARD_LEVEL,
    SHARD_OPTIMIZER,
    SINK_MODE,
    TIED,
    TWO_STAGES,
    ULYSSES,
)


def _compiles(job: Job) -> bool:
    return job.task.trains and job.compiler_shards and job.model.code.is_tested


def _sharding_level(job: Job) -> str | None:
    # The tensor-parallel ranks hold copies only of the norms, which any threshold spares.
    shards_norms = job.mesh.mp > 1 and job.optimizer.shard_threshold_kb.value == 0
    has_copies = job.mesh.dp * job.mesh.cp > 1 or (shards_norms and job.optimizer.level.value == "level3")
    is_sharded = job.optimizer.sharded.value and has_copies and job.optimizer.shard_size.value != 1
    return (job.optimizer.level.value or "level1") if is_sharded else None


def _shards_frozen_embedding(job: Job) -> bool:
    model = job.model
    name = "embedding.word_embeddings.weight"
    if not model.tuning.is_lora or not _sharding_level(job):
        return False
    is_frozen = any(fnmatchcase(name, pattern) for pattern in model.tuning.frozen.otherwise(()))
    is_spared = any("embed" in pattern for pattern in model.tuning.unfrozen.otherwise(()))
    kilobytes = 4 * model.vocab.value * model.hidden.value / 1024
    return is_frozen and not is_spared and kilobytes >= (job.optimizer.shard_threshold_kb.value or 0)


def _is_confirmed(job: Job) -> bool:
    return job.registry.release.name == "1.9"


@rule(
    "error",
    bad={**CORPUS, **TWO_STAGES, SHARD_OPTIMIZER: True, SHARD_LEVEL: "level3", SINK_MODE: True},
    good={SHARD_LEVEL: "level2"},
    dialects=GRAPH_TRAINER,
)
def sharded_weights_in_pipeline(job: Job) -> Findings:
    """In sink mode, the first stage of a pipeline does not compile with `optimizer_level: level3`.

    That was seen with the Megatron loader. With any other it is a warning.
    """
    if _compiles(job) and job.mesh.pp > 1 and _sharding_level(job) == "level3" and job.batch.sink_mode.value:
        message = "level3 does not compile with a pipeline in sink mode"
        was_seen = job.data.loader.is_megatron and (job.optimizer.shard_threshold_kb.value or 0) <= 1024
        yield Finding(
            job.optimizer.level,
            message,
            {job.optimizer.level: "level2"},
            confirmed=_is_confirmed(job) and was_seen,
        )


@rule(
    "error",
    bad={**TWO_STAGES, TIED: True, SHARD_OPTIMIZER: True, SHARD_LEVEL: "level2"},
    good={SHARD_LEVEL: "level1"},
    dialects=GRAPH_TRAINER,
)
def tied_embeddings_in_pipeline(job: Job) -> Findings:
    """With `tie_word_embeddings`, two pipeline stages hold the embedding.

    mcore cannot shard its gradient, nor shard it at all if LoRA freezes it. Legacy Llama cannot share it.
    """
    if not _compiles(job) or job.mesh.pp == 1 or not job.model.tied_embeddings.value:
        return
    if not job.model.code.conversion and job.mesh.dp > 1:
        message = "legacy Llama cannot tie embeddings across stages"
        advice = "use one pipeline stage"
        yield Finding(job.parallelism.pp, message, advice=advice, confirmed=_is_confirmed(job))
    elif _shards_frozen_embedding(job):
        message = "the optimizer cannot shard a frozen embedding that two stages share"
        yield Finding(job.optimizer.sharded, message, {job.optimizer.sharded: False}, confirmed=_is_confirmed(job))
    elif (level := _sharding_level(job)) in ("level2", "level3"):
        message = f"{level} cannot shard an embedding that two stages share"
        yield Finding(job.optimizer.level, message, {job.optimizer.level: "level1"}, confirmed=_is_confirmed(job))


@rule(
    "error",
    bad={"calculate_per_token_loss": True, ACCUMULATION: 2},
    good={"calculate_per_token_loss": False},
    dialects=(Mcore,),
)
def per_token_loss(job: Job) -> Findings:
    """mcore's `calculate_per_token_loss` does not compile where a step has several micro batches."""
    setting = job.batch.per_token_loss
    if _compiles(job) and setting.if_known() and job.micro_batches > 1:
        message = f"`{setting.name}` does not compile with {job.micro_batches} micro batches"
        yield Finding(setting, message, {setting: False}, confirmed=_is_confirmed(job))


@rule(
    "error",
    bad={DP: 2, MP: 2, CP: 2, CP_ALGORITHM: "ulysses_cp", ULYSSES: 2},
    good={ULYSSES: 1},
    dialects=(Mcore,),
)
def ulysses_batch(job: Job) -> Findings:
    """Ulysses in MindFormers 1.9's mcore splits the batch where it means the heads, so the batch must divide too.

    mcore takes the Ulysses degree from `ulysses_degree_in_cp` alone, whatever `context_parallel_algo` says.
    """
    if not _compiles(job) or job.mesh.cp == 1 or not _is_confirmed(job) or job.model.latent.enabled.value:
        return
    setting = job.parallelism.ulysses_degree
    degree = setting.value
    batch = job.mesh.dp * job.batch.size.value
    parts = job.mesh.mp * degree
    if degree > 1 and batch % parts:
        message = f"a batch of {batch} over all data-parallel ranks does not divide by mp x Ulysses degree, {parts}"
        yield Finding(setting, message, {setting: 1})
