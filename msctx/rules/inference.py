"""Prediction and evaluation through MindFormers."""

from msctx.layout.job import Job
from msctx.layout.settings import full_batch
from msctx.rules.keys import CP, DP, FULL_BATCH, MODEL, MP, PP
from msctx.rules.rule import Finding, Findings, round_up, rule

_PAST = f"{MODEL}.use_past"
_FLASH = f"{MODEL}.use_flash_attention"
_BATCH = f"{MODEL}.batch_size"


@rule("error", bad={"run_mode": "predict", _PAST: False, _FLASH: True}, good={_PAST: True}, example="legacy")
def flash_without_cache(job: Job) -> Findings:
    """In prediction, flash attention needs the key-value cache."""
    if job.config["run_mode"] == "predict" and job.config[_PAST] is False and job.config[_FLASH] is True:
        yield Finding(_PAST, "flash attention in prediction needs `use_past`", {_PAST: True})


@rule("error", bad={"run_mode": "eval", DP: 4, PP: 2}, good={DP: 8, PP: 1}, example="legacy")
def training_only_degree(job: Job) -> Findings:
    """MindFormers cannot evaluate with a pipeline or with context parallelism.

    Nor can it predict with a pipeline that the compiler builds, except as `predict_with_train_model`.
    """
    if not job.is_mindformers or not job.infers or not job.compiler_shards:
        return
    mesh, evaluates = job.mesh, job.config["run_mode"] == "eval"
    for key, degree in {PP: mesh.pp, CP: mesh.cp if evaluates else 1}.items():
        if degree > 1:
            message = f"run_mode {job.config['run_mode']} cannot use `{key.rpartition('.')[2]}`"
            yield Finding(key, message, {key: 1, DP: mesh.dp * degree})


@rule("error", bad={"run_mode": "predict_with_train_model", DP: 2, MP: 2}, good={DP: 1, MP: 4})
def predict_with_train_model(job: Job) -> Findings:
    """The training model predicts one whole batch, so it takes no data parallelism."""
    if not job.is_mindformers or job.config["run_mode"] != "predict_with_train_model":
        return
    if job.compiler_shards and job.degrees.dp > 1:
        fix = {DP: 1, MP: job.degrees.mp * job.degrees.dp}
        yield Finding(DP, "predict_with_train_model needs `data_parallel: 1`", fix)
    if job.compiler_shards and not full_batch(job):
        yield Finding(FULL_BATCH, "predict_with_train_model needs the full batch", {FULL_BATCH: True})


@rule("warning", bad={"run_mode": "predict", DP: 8, _BATCH: 4}, good={_BATCH: 8}, example="legacy")
def generation_batch(job: Job) -> Findings:
    """Text generation splits the model's batch over the data-parallel ranks."""
    if job.is_mindformers and job.infers and job.compiler_shards and _BATCH in job.config:
        batch, dp = job.model.count("batch_size"), job.mesh.dp
        if batch % dp:
            message = f"a batch of {batch} does not split over {dp} data-parallel ranks"
            yield Finding(_BATCH, message, {_BATCH: round_up(batch, dp)})
