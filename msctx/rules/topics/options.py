"""Options that MindSpore refuses, alone or together."""

import os
import re
from typing import Any

from msctx.config.loadable import obstacles
from msctx.config.schema.options import OPTIONS, needs_ascend, release_name
from msctx.dialects import ANY_TRAINER
from msctx.job import Job
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import INTERLEAVE, SCHEDULER, SHARD_ACCUMULATOR, SHARD_LEVEL, SPEED_UP_FILE


@rule("error", bad={"context.memory_offload": "ON"}, good={"context.memory_offload": None}, mindspore=(2, 9))
def not_in_release(job: Job) -> Findings:
    """The target MindSpore release lacks this option.

    `build_context` goes by the installed release, and `check` by `--mindspore`, where 2.7 means 2.7.0.
    """
    if job.mindspore is None:
        return
    release = release_name(job.mindspore)
    affinity = job.device.affinity
    for option, setting in job.given_options:
        if option.removed_in and job.mindspore >= option.removed_in:
            advice = f"remove it, or use a release before {release_name(option.removed_in)}"
            yield Finding(setting, f"{release} has no `{setting.key}`", {setting: None}, advice)
    if job.mindspore < (2, 9) and isinstance(affinity.value, str):
        advice = "list the CPUs under `affinity_config`, or use MindSpore 2.9"
        yield Finding(affinity, f"{release} cannot read a bind file", {affinity: None}, advice)


@rule("error", bad={SPEED_UP_FILE: "absent.json"}, good={SPEED_UP_FILE: None}, on_its_host=True)
def missing_file(job: Job) -> Findings:
    """A file that MindSpore must read is not there. Paths are relative to the job's working folder.

    It stops `build_context` on every rank. `check` only warns, since it may run on another machine.
    """
    settings: list[Setting[Any]] = [job.device.affinity]
    if job.parallelism.enabled.value:
        settings += [job.checkpoints.loaded_strategy.nested, job.checkpoints.loaded_strategy.flat]
    if job.device.target.value == "Ascend":
        settings += [job.device.speed_up_file, job.device.precision_file]
    for setting in settings:
        path = setting.value
        if path and isinstance(path, str) and not os.path.isfile(path):
            advice = "correct the path, or remove the key"
            yield Finding(setting, f"there is no file {path}", {setting: None}, advice, confirmed=job.on_its_host)


@rule(
    "error",
    bad={"context.enable_dump": True, "context.save_dump_path": "/data/qwen2.5/dump"},
    good={"context.save_dump_path": "/data/qwen2_5/dump"},
)
def dump_path(job: Job) -> Findings:
    """With `enable_dump`, the dump's absolute path may hold only ASCII letters, digits, `-`, `_` and `/`.

    For a relative path, the working folder is checked only on the job's own host.
    """
    device = job.device
    if not device.dump.value or "MINDSPORE_DUMP_CONFIG" in job.environ:
        return
    path = device.dump_path.value or job.output_dir(job.environ)
    if job.on_its_host:
        path = os.path.abspath(os.path.expanduser(path))
    names = (name for name in path.split("/") if name not in (".", "..", "~"))
    if refused := re.search(r"[^\w-]", "".join(names), re.ASCII):
        message = f"MindSpore cannot dump to {path}, because of its `{refused[0]}`"
        advice = f"set `{device.dump_path.key}` to an absolute path with only letters, digits, `-` and `_`"
        yield Finding(device.dump_path if device.dump_path.given else device.dump, message, advice=advice)


@rule("error", bad={INTERLEAVE: False}, good={SCHEDULER: "1f1b"})
def pipeline_config(job: Job) -> Findings:
    """`pipeline_config` needs both of its keys, and every scheduler but `1f1b` needs `pipeline_interleave`."""
    section = job.pipeline.section
    interleaved = job.pipeline.interleaved
    scheduler = job.pipeline.scheduler
    if (interleaved.value is None and scheduler.value is None) or not job.parallelism.enabled.value:
        return
    if scheduler.value is None:
        yield Finding(section, "`pipeline_config` names no scheduler", {scheduler: "1f1b"})
    elif interleaved.value is None:
        message = "`pipeline_config` lacks `pipeline_interleave`"
        yield Finding(section, message, {interleaved: scheduler.value != "1f1b"}, safe=scheduler.value != "1f1b")
    elif scheduler.value != "1f1b" and not interleaved.value:
        message = f"the {scheduler.value} scheduler needs `pipeline_interleave`"
        yield Finding(interleaved, message, {interleaved: True})


@rule("error", bad={SHARD_LEVEL: "level3", SHARD_ACCUMULATOR: True}, good={SHARD_ACCUMULATOR: None})
def optimizer_level(job: Job) -> Findings:
    """`gradient_accumulation_shard` can be combined only with `optimizer_level: level2`."""
    level = job.optimizer.level.value
    flag = job.optimizer.shard_accumulator
    if job.parallelism.enabled.value and level not in (None, "level2") and flag.given:
        message = f"MindSpore refuses `gradient_accumulation_shard` beside {level}"
        yield Finding(flag, message, {flag: None}, "remove it")


@rule("error", bad={"parallel.auto_pipeline": True}, good={"parallel.auto_pipeline": False})
def withdrawn_option(job: Job) -> Findings:
    """MindFormers has no automatic pipeline, and MindSpore no longer accumulates gradients by itself."""
    automatic = job.pipeline.automatic
    accumulation = job.batch.mindspore_accumulation
    if job.is_mindformers and automatic.value:
        yield Finding(automatic, "MindFormers cannot choose the stages by itself", {automatic: False}, safe=True)
    if job.parallelism.enabled.value and (accumulation.value or 1) > 1:
        advice = "remove it, and set `runner_config.gradient_accumulation_steps`"
        yield Finding(accumulation, "MindSpore refuses `grad_accumulation_step` above 1", {accumulation: None}, advice)


@rule(
    "error",
    bad={"context.jit_config.jit_level": "O1", "context.jit_config.infer_boost": "on"},
    good={"context.jit_config.jit_level": "O0"},
)
def jit_level(job: Job) -> Findings:
    """`infer_boost` needs `jit_level: O0`. MindFormers turns it on for inference, where it also refuses O1."""
    setting = job.device.jit_level
    level = job.jit_value(setting)
    boost = job.jit_value(job.device.infer_boost)
    if level == "O1" and job.task.infers and job.is_mindformers:
        yield Finding(setting, "MindFormers refuses jit_level O1 in inference", {setting: "O0"})
    elif boost == "on" and level not in (None, "O0"):
        message = f"`infer_boost` is on, which needs jit_level O0, not {level}"
        yield Finding(setting, message, {setting: "O0"})


@rule(
    "warning",
    bad={"parallel.strategy_ckpt_save_file": "a.ckpt", "parallel.strategy_ckpt_config.save_file": "b.ckpt"},
    good={"parallel.strategy_ckpt_save_file": None},
)
def strategy_spellings(job: Job) -> Findings:
    """A strategy file is named twice, differently. The one under `strategy_ckpt_config` is used."""
    for file in (job.checkpoints.saved_strategy, job.checkpoints.loaded_strategy):
        if file.flat.value not in (file.path, "", OPTIONS[file.flat.key].default):
            yield Finding(file.flat, f"`strategy_ckpt_config` names {file.path} instead", {file.flat: None}, "keep one")


@rule("note", bad={"context.enable_graph_kernel": True}, good={"context.enable_graph_kernel": None})
def no_effect(job: Job) -> Findings:
    """The option is known, but does nothing in this job. The note gives the reason."""
    target = job.device.target.value
    for option, setting in job.given_options:
        reason = f"the device is a {target}" if needs_ascend(option) and target != "Ascend" else ""
        if reason := option.inert or reason:
            yield Finding(setting, f"`{setting.key}` has no effect: {reason}", {setting: None}, "remove it")


@rule(
    "error",
    bad={"model.a.b.c.d.e.f.g.h.i.j": 1},
    good={"model.a": None},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def mindformers_cannot_read(job: Job) -> Findings:
    """msctx can read this file, but MindFormers cannot.

    It takes only UTF-8, no tab outside quotes and comments, and mappings at most 10 deep. Its JSON takes no BOM.
    """
    limits_depth = job.registry.release.since("1.6") and job.is_mindformers
    for origin, cause, advice in obstacles(job.config, limits_depth=limits_depth):
        yield Finding(Setting("", "given", None, origin), f"MindFormers cannot load this file: {cause}", advice=advice)
