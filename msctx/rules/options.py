"""Options that MindSpore refuses, alone or together."""

import os

from msctx.config.options import OPTIONS, needs_ascend, release_name
from msctx.layout.job import Job
from msctx.layout.settings import STRATEGY_SPELLINGS, jit_setting, strategy_file
from msctx.rules.keys import INTERLEAVE, SCHEDULER
from msctx.rules.rule import Finding, Findings, rule

_SPEED_UP_FILE = "context.ascend_config.parallel_speed_up_json_path"
_LEVEL = "parallel.parallel_optimizer_config.optimizer_level"
_SHARD_ACCUMULATOR = "parallel.parallel_optimizer_config.gradient_accumulation_shard"
_AFFINITY = "context.affinity_config"


@rule("error", bad={"context.memory_offload": "ON"}, good={"context.memory_offload": None}, mindspore=(2, 9))
def not_in_release(job: Job) -> Findings:
    """The target MindSpore release lacks this option.

    `build_context` goes by the installed release, and `check` by `--mindspore`, where 2.7 means 2.7.0.
    """
    if job.mindspore is None:
        return
    release = release_name(job.mindspore)
    for key, option in OPTIONS.items():
        if option.removed_in and job.mindspore >= option.removed_in and key in job.config:
            advice = f"remove it, or use a release before {release_name(option.removed_in)}"
            yield Finding(key, f"{release} has no `{key}`", {key: None}, advice)
    if job.mindspore < (2, 9) and isinstance(job.config[_AFFINITY], str):
        advice = "list the CPUs under `affinity_config`, or use MindSpore 2.9"
        yield Finding(_AFFINITY, f"{release} cannot read a bind file", {_AFFINITY: None}, advice)


@rule("error", bad={_SPEED_UP_FILE: "absent.json"}, good={_SPEED_UP_FILE: None}, on_its_host=True)
def missing_file(job: Job) -> Findings:
    """A file that MindSpore must read is not there. Paths are relative to the job's working folder.

    It stops `build_context` on every rank. `check` only warns, since it may run on another machine.
    """
    keys = [_AFFINITY, *(STRATEGY_SPELLINGS["load"] if job.config["use_parallel"] else ())]
    if job.config["context.device_target"] == "Ascend":
        keys += [_SPEED_UP_FILE, "context.ascend_config.op_precision_mode"]
    for key in keys:
        path = job.config[key]
        if path and isinstance(path, str) and not os.path.isfile(path):
            advice = "correct the path, or remove the key"
            yield Finding(key, f"there is no file {path}", {key: None}, advice, confirmed=job.on_its_host)


@rule("error", bad={INTERLEAVE: False}, good={SCHEDULER: "1f1b"})
def pipeline_config(job: Job) -> Findings:
    """`pipeline_config` needs both of its keys, and every scheduler but `1f1b` needs interleaving."""
    interleave, scheduler = job.config[INTERLEAVE], job.config[SCHEDULER]
    if not job.config["use_parallel"] or (interleave is None and scheduler is None):
        return
    if scheduler is None:
        yield Finding("parallel.pipeline_config", "`pipeline_config` names no scheduler", {SCHEDULER: "1f1b"})
    elif interleave is None:
        message = "`pipeline_config` lacks `pipeline_interleave`"
        yield Finding("parallel.pipeline_config", message, {INTERLEAVE: scheduler != "1f1b"})
    elif scheduler != "1f1b" and not interleave:
        yield Finding(INTERLEAVE, f"the {scheduler} scheduler needs interleaving", {INTERLEAVE: True})


@rule("error", bad={_LEVEL: "level3", _SHARD_ACCUMULATOR: True}, good={_SHARD_ACCUMULATOR: None})
def optimizer_level(job: Job) -> Findings:
    """`optimizer_level` decides whether gradients are sharded, so only level2 may stand beside the flag."""
    level = job.config[_LEVEL]
    if job.config["use_parallel"] and level not in (None, "level2") and _SHARD_ACCUMULATOR in job.config:
        message = f"MindSpore refuses `gradient_accumulation_shard` beside {level}"
        yield Finding(_SHARD_ACCUMULATOR, message, {_SHARD_ACCUMULATOR: None}, "remove it")


@rule("error", bad={"parallel.auto_pipeline": True}, good={"parallel.auto_pipeline": False})
def withdrawn_option(job: Job) -> Findings:
    """MindFormers has no automatic pipeline, and MindSpore no longer accumulates gradients by itself."""
    if job.is_mindformers and job.config["parallel.auto_pipeline"]:
        key = "parallel.auto_pipeline"
        yield Finding(key, "MindFormers cannot choose the stages by itself", {key: False})
    if job.config["use_parallel"] and (job.config[key := "parallel.grad_accumulation_step"] or 1) > 1:
        advice = "remove it, and set `runner_config.gradient_accumulation_steps`"
        yield Finding(key, "MindSpore refuses `grad_accumulation_step` above 1", {key: None}, advice)


@rule(
    "error",
    bad={"context.jit_config.jit_level": "O1", "context.jit_config.infer_boost": "on"},
    good={"context.jit_config.jit_level": "O0"},
)
def jit_level(job: Job) -> Findings:
    """`infer_boost` needs `jit_level: O0`. MindFormers turns it on for inference, where it also refuses O1."""
    (key, level), (_, boost) = jit_setting(job, "jit_level"), jit_setting(job, "infer_boost")
    if level == "O1" and job.infers and job.is_mindformers:
        yield Finding(key, "MindFormers refuses jit_level O1 in inference", {key: "O0"})
    elif boost == "on" and level not in (None, "O0"):
        yield Finding(key, f"`infer_boost` is on, which needs jit_level O0, not {level}", {key: "O0"})


@rule(
    "warning",
    bad={"parallel.strategy_ckpt_save_file": "a.ckpt", "parallel.strategy_ckpt_config.save_file": "b.ckpt"},
    good={"parallel.strategy_ckpt_save_file": None},
)
def strategy_spellings(job: Job) -> Findings:
    """A strategy file is named twice, differently. The one under `strategy_ckpt_config` is used."""
    for purpose, (_, flat) in STRATEGY_SPELLINGS.items():
        used = strategy_file(job.config, purpose)
        if job.config[flat] not in (used, "", OPTIONS[flat].default):
            yield Finding(flat, f"`strategy_ckpt_config` names {used} instead", {flat: None}, "keep one")


@rule("note", bad={"context.enable_graph_kernel": True}, good={"context.enable_graph_kernel": None})
def no_effect(job: Job) -> Findings:
    """The option is known, but does nothing in this job. The note gives the reason."""
    target = job.config["context.device_target"]
    for key, option in OPTIONS.items():
        reason = option.inert or (f"the device is a {target}" if needs_ascend(option) and target != "Ascend" else "")
        if reason and key in job.config:
            yield Finding(key, f"`{key}` has no effect: {reason}", {key: None}, "remove it")
