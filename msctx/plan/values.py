"""The final value of each MindSpore option for one rank."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from msctx.config.options import OPTIONS, needs_ascend
from msctx.config.tree import thaw
from msctx.diagnostics import Diagnostic
from msctx.host.process import Launcher, Process
from msctx.layout import settings
from msctx.layout.job import Job

Values = dict[str, Any]  # by dotted key


def context_values(job: Job, process: Process, output_dir: str) -> Values:
    config = job.config
    values = _section(job, "context")
    if config["context.device_target"] != "Ascend":
        values = {key: value for key, value in values.items() if not (key in OPTIONS and needs_ascend(OPTIONS[key]))}
    values["context.device_id"] = _device_id(job, process)
    for name in ("jit_level", "infer_boost"):
        values[f"context.jit_config.{name}"] = settings.jit_setting(job, name)[1]
    if (deterministic := precision_sync(job)) is not None:
        values["context.deterministic"] = deterministic
    for switch, path, folder in (
        ("context.save_graphs", "context.save_graphs_path", "graphs_info"),
        ("context.enable_dump", "context.save_dump_path", "dump_info"),
    ):
        if process.is_scheduler:
            values[switch] = None
        elif config[switch]:
            # ModelArts keeps only what is under the output folder.
            own_path = None if process.on_modelarts else config[path]
            values[switch], values[path] = (
                config[switch],
                own_path or os.path.join(output_dir, "debug", folder),
            )
    return _without_none(values)


def parallel_values(job: Job, process: Process, output_dir: str) -> Values:
    config = job.config
    values = _section(job, "parallel")
    strategy = settings.dataset_strategy(job)
    (nested_save, flat_save), (nested_load, flat_load) = settings.STRATEGY_SPELLINGS.values()
    values |= {
        "parallel.device_num": job.world_size,
        "parallel.pipeline_stages": job.degrees.pp if job.degrees.pp > 1 else config["parallel.pipeline_stages"],
        "parallel.full_batch": settings.full_batch(job),
        "parallel.dataset_strategy": strategy,
        flat_save: strategy_path(job, process.rank, output_dir),
        flat_load: settings.strategy_file(config, "load") or None,
        nested_save: None,
        nested_load: None,
    }
    return _without_none(values)


def strategy_path(job: Job, rank: int, output_dir: str) -> str:
    """`ckpt_strategy.ckpt` becomes `<output_dir>/strategy/ckpt_strategy_rank_3.ckpt`, as in MindFormers."""
    name = os.path.basename(settings.strategy_file(job.config, "save")) or "ckpt_strategy"
    stem = name.removesuffix(".ckpt").removesuffix(f"_rank_{rank}")
    return os.path.join(output_dir, "strategy", f"{stem}_rank_{rank}.ckpt")


def precision_sync(job: Job) -> bool | None:
    """MindFormers' two switches for determinism, of which the run mode picks one."""
    if job.config["run_mode"] == "eval":
        return None
    name = "infer_precision_sync" if job.config["run_mode"] == "predict" else "train_precision_sync"
    value: bool | None = job.config[f"context.{name}"] if f"context.{name}" in job.config else job.config[name]
    return None if value is None else bool(value)


def output_folder(job: Job, environ: Mapping[str, str]) -> str:
    """MindFormers' scripts pass the folder in a variable, which counts where the config names none."""
    inherited = None if "output_dir" in job.config else environ.get("LOCAL_DEFAULT_PATH")
    return os.path.abspath(os.path.expanduser(inherited or job.config["output_dir"] or "./output"))


def device_notes(job: Job, process: Process) -> list[Diagnostic]:
    key, used = "context.device_id", _device_id(job, process)
    wanted = job.config[key]
    if key not in job.config or wanted == used or (used is None and not wanted):
        return []
    cause = f"{process.launcher.value} assigns the devices" if used is None else f"the launcher's is {used}"
    message = f"`device_id: {wanted}` is not used: {cause}"
    help = "remove it; DEVICE_ID and ASCEND_RT_VISIBLE_DEVICES choose the device"
    return [Diagnostic("device-id", "warning", key, message, help, job.config.origin(key))]


def _device_id(job: Job, process: Process) -> int | None:
    if process.launcher is Launcher.DYNAMIC and job.config["use_parallel"]:
        return None
    if process.device_id is not None:
        return process.device_id
    return process.local_rank if process.launcher is Launcher.MPIRUN else int(job.config["context.device_id"])


def _section(job: Job, section: str) -> Values:
    rows = (key for key, option in OPTIONS.items() if option.via and key.startswith(f"{section}."))
    values = {key: job.config[key] for key in rows}
    # A user who ignores `unknown-key` knows of an option that msctx does not: MindSpore has the last word.
    unknown = (problem.key for problem in job.config.problems if problem.code == "unknown-key")
    values |= {key: job.config[key] for key in unknown if key.startswith(f"{section}.")}
    return {key: value.value if isinstance(value, Enum) else thaw(value) for key, value in values.items()}


def _without_none(values: Values) -> Values:
    return {key: value for key, value in values.items() if value is not None}
