"""Values that are changed instead of refused."""

from msctx.layout import settings
from msctx.layout.job import Job
from msctx.layout.mesh import DEGREE_KEYS
from msctx.rules.keys import (
    ACCUMULATION,
    DATASET_STRATEGY,
    DP,
    FULL_BATCH,
    INTERLEAVE,
    MICRO_BATCHES,
    MODEL,
    MP,
    PARALLEL_MODE,
)
from msctx.rules.rule import Finding, Findings, rule


@rule("note", bad={PARALLEL_MODE: "DATA_PARALLEL", DP: 4, MP: 2}, good={PARALLEL_MODE: "SEMI_AUTO_PARALLEL"})
def degrees_ignored(job: Job) -> Findings:
    """Without `use_parallel` no degree applies. Outside semi-auto and auto mode, MindFormers' trainer
    resets them all and trains whole copies of the model.
    """
    ignored = [key for axis, key in DEGREE_KEYS.items() if axis != "dp" and job.degrees.degree(axis) > 1]
    if ignored and not job.degrees_apply and not job.config.is_pynative_file:
        names = ", ".join(f"`{key.rpartition('.')[2]}`" for key in ignored)
        fix = {PARALLEL_MODE: "SEMI_AUTO_PARALLEL"} if job.config["use_parallel"] else {"use_parallel": True}
        yield Finding(ignored[0], f"{names} will be 1: every rank holds the whole model", fix)


@rule("note", bad={MICRO_BATCHES: 4}, good={MICRO_BATCHES: 1})
def value_overridden(job: Job) -> Findings:
    """Another setting overrules this one. The note gives the value that is used, and why."""
    config, mesh, trainer = job.config, job.mesh, job.is_mindformers and job.trains
    parallel, not_compiled = config["use_parallel"], "the mode is neither semi-auto nor auto"
    overrides = {
        FULL_BATCH: (parallel and not job.compiler_shards, False, not_compiled),
        "parallel.device_num": (parallel, job.world_size, "that is the size of the cluster"),
        "parallel.pipeline_stages": (mesh.pp > 1, mesh.pp, "`pipeline_stage` decides"),
        MICRO_BATCHES: (trainer and job.degrees.pp == 1, 1, "there is no pipeline"),
        ACCUMULATION: (
            trainer and (mesh.pp > 1 or not job.compiler_shards),
            1,
            "a pipeline accumulates over `micro_batch_num`" if mesh.pp > 1 else not_compiled,
        ),
        "parallel_config.vocab_emb_dp": (
            trainer and mesh.mp > 1 and (mesh.pp > 1 or job.is_mcore),
            False,
            "mcore and pipelines always split the embedding",
        ),
        f"{MODEL}.pp_interleave_num": (trainer and not config[INTERLEAVE], 1, "`pipeline_interleave` is off"),
        f"{MODEL}.use_past": (trainer and job.trains_explicitly, False, "training keeps no cache"),
        MP: (
            config["msctx.reduce_degrees"] and config[MP] != "auto",
            job.degrees.mp,
            "there are no more devices",
        ),
    }
    for key, (applies, value, reason) in overrides.items():
        if applies and key in config and config[key] != value:
            yield Finding(key, f"`{key}` becomes {str(value).lower()}: {reason}", {key: value})


@rule("note", bad={FULL_BATCH: True, DATASET_STRATEGY: [[8, 1]] * 4}, good={FULL_BATCH: False})
def strategy_beside_full_batch(job: Job) -> Findings:
    """`full_batch` and `dataset_strategy` disagree, and `full_batch` is applied.

    MindFormers' trainer later switches to a listed strategy, and then `full_batch` is the one without effect.
    """
    strategy, whole = job.config[DATASET_STRATEGY], bool(settings.full_batch(job))
    if job.compiler_shards and strategy and whole != (strategy == "full_batch"):
        message = f"`dataset_strategy` is left out, because `full_batch` is {str(whole).lower()}"
        if whole and job.is_mindformers and job.trains:
            message = "`full_batch` becomes false when the trainer starts, because there is a `dataset_strategy`"
        yield Finding(DATASET_STRATEGY, message, {FULL_BATCH: not whole})
