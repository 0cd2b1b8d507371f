"""Prediction and evaluation through MindFormers."""

from msctx.dialects import GRAPH_TRAINER
from msctx.job import Job
from msctx.rules.rule import Finding, Findings, round_up, rule
from msctx.rules.topics.examples import DP, FLASH, MODEL, MP, PP


@rule(
    "error",
    bad={"run_mode": "predict", f"{MODEL}.use_past": False, FLASH: True},
    good={f"{MODEL}.use_past": True},
    example="legacy",
    dialects=GRAPH_TRAINER,
)
def flash_without_cache(job: Job) -> Findings:
    """In prediction, MindFormers' trainer allows flash attention only with the KV cache (`use_past`)."""
    cache = job.model.kv_cache
    if job.task.predicts and cache.given and not cache.value and job.model.flash_attention.value:
        advice = "use_past: true; or, if no Trainer builds the model, add this rule to `msctx.ignore`"
        yield Finding(cache, "flash attention in prediction needs `use_past`", {cache: True}, advice)


@rule("error", bad={"run_mode": "eval", DP: 4, PP: 2}, good={DP: 8, PP: 1}, example="legacy", dialects=GRAPH_TRAINER)
def training_only_degree(job: Job) -> Findings:
    """MindFormers cannot evaluate with a pipeline or with context parallelism.

    It also cannot predict with a pipeline in semi-auto or auto mode, except as `predict_with_train_model`.
    """
    if not job.task.infers or not job.compiler_shards:
        return
    axes = ("pp",) if job.task.predicts else ("pp", "cp")
    for axis in axes:
        setting = job.parallelism.degrees[axis]
        degree = job.mesh.degree(axis)
        if degree > 1:
            message = f"run_mode {job.task.run_mode.value} cannot use `{setting.name}`"
            yield Finding(setting, message, {setting: 1, job.parallelism.dp: job.mesh.dp * degree})


@rule("error", bad={"run_mode": "predict_with_train_model", DP: 2, MP: 2}, good={DP: 1, MP: 4}, dialects=GRAPH_TRAINER)
def predict_with_train_model(job: Job) -> Findings:
    """`predict_with_train_model` runs one whole batch, so it cannot use data parallelism."""
    if job.task.run_mode.value != "predict_with_train_model" or not job.compiler_shards:
        return
    dp = job.parallelism.dp
    mp = job.parallelism.mp
    full_batch = job.batch.full_batch
    if job.degrees.dp > 1:
        fix = {dp: 1, mp: job.degrees.mp * job.degrees.dp}
        yield Finding(dp, "predict_with_train_model needs `data_parallel: 1`", fix)
    if not job.full_batch:
        yield Finding(
            full_batch, "predict_with_train_model needs the full batch", {full_batch: True}, safe=not full_batch.given
        )


@rule(
    "warning",
    bad={"run_mode": "predict", DP: 8, f"{MODEL}.batch_size": 4},
    good={f"{MODEL}.batch_size": 8},
    example="legacy",
    dialects=GRAPH_TRAINER,
)
def generation_batch(job: Job) -> Findings:
    """Text generation splits the model's batch over the data-parallel ranks."""
    batch = job.model.generation_batch
    if job.task.infers and job.compiler_shards and batch.given and batch.value % job.mesh.dp:
        message = f"a batch of {batch.value} does not split over {job.mesh.dp} data-parallel ranks"
        yield Finding(batch, message, {batch: round_up(batch.value, job.mesh.dp)})
