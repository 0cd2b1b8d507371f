"""The final value of each MindSpore option for one rank."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from msctx.config.schema.options import OPTIONS, needs_ascend
from msctx.config.tree import thaw
from msctx.diagnostics import Diagnostic
from msctx.host.process import Launcher, Process
from msctx.job import Job

Values = dict[str, Any]  # by MindSpore's name, with dots within a nested option


def context_values(job: Job, process: Process, output_dir: str) -> Values:
    device = job.device
    values = _section(job, "context")
    values["device_id"] = _device_id(job, process)
    for setting in (device.jit_level, device.infer_boost):
        values[f"jit_config.{setting.name}"] = job.jit_value(setting)
    if (deterministic := precision_sync(job)) is not None:
        values["deterministic"] = deterministic
    debugging = ((device.save_graphs, device.graphs_path, "graphs_info"), (device.dump, device.dump_path, "dump_info"))
    for switch, path, folder in debugging:
        if process.is_scheduler:
            values[switch.name] = None
        elif switch.value:
            own_path = None if process.on_modelarts else path.value  # ModelArts keeps only the output folder
            values[switch.name] = switch.value
            values[path.name] = own_path or os.path.join(output_dir, "debug", folder)
    return _without_none(values)


def parallel_values(job: Job, process: Process, output_dir: str) -> Values:
    stages = job.degrees.pp
    values = _section(job, "parallel") | {
        "device_num": job.world_size,
        "pipeline_stages": stages if stages > 1 else job.parallelism.mindspore_stages.value,
        "gradients_mean": job.parallelism.averages_gradients.value,
        "full_batch": job.full_batch,
        "dataset_strategy": job.dataset_strategy,
        "strategy_ckpt_save_file": strategy_path(job, process.rank, output_dir),
        "strategy_ckpt_load_file": job.checkpoints.loaded_strategy.path or None,
        "strategy_ckpt_config.save_file": None,
        "strategy_ckpt_config.load_file": None,
    }
    return _without_none(values)


def strategy_path(job: Job, rank: int, output_dir: str) -> str:
    """`ckpt_strategy.ckpt` becomes `<output_dir>/strategy/ckpt_strategy_rank_3.ckpt`, as in MindFormers."""
    name = os.path.basename(job.checkpoints.saved_strategy.path) or "ckpt_strategy"
    stem = name.removesuffix(".ckpt").removesuffix(f"_rank_{rank}")
    return os.path.join(output_dir, "strategy", f"{stem}_rank_{rank}.ckpt")


def precision_sync(job: Job) -> bool | None:
    """MindFormers' two switches for determinism, of which the run mode picks one."""
    task = job.task
    value = task.infer_deterministic.value if task.predicts else task.train_deterministic.value
    return None if value is None or task.run_mode.value == "eval" else bool(value)


def output_folder(job: Job, environ: Mapping[str, str]) -> str:
    return os.path.abspath(os.path.expanduser(job.output_dir(environ)))


def device_notes(job: Job, process: Process) -> list[Diagnostic]:
    wanted = job.device.id
    used = _device_id(job, process)
    agrees = wanted.value == used or (used is None and not wanted.value)
    if not wanted.given or agrees or "device-id" in job.config.ignored:
        return []
    cause = f"{process.launcher.value} assigns the devices" if used is None else f"the launcher's is {used}"
    message = f"`device_id: {wanted.value}` is not used: {cause}"
    help = "remove it; DEVICE_ID and ASCEND_RT_VISIBLE_DEVICES choose the device"
    return [Diagnostic("device-id", "warning", wanted.key, message, help, wanted.origin)]


def _device_id(job: Job, process: Process) -> int | None:
    if process.launcher is Launcher.DYNAMIC and job.parallelism.enabled.value:
        return None
    if process.device_id is not None:
        return process.device_id
    return process.local_rank if process.launcher is Launcher.MPIRUN else job.device.id.value


def _section(job: Job, section: str) -> Values:
    on_ascend = job.device.target.value == "Ascend"
    keys = [key for key, option in OPTIONS.items() if option.via and (on_ascend or not needs_ascend(option))]
    # A user who ignores `unknown-key` knows of an option that msctx does not: MindSpore has the last word.
    keys += [problem.key for problem in job.config.problems if problem.code == "unknown-key"]
    values = {key.partition(".")[2]: job.config[key] for key in keys if key.partition(".")[0] == section}
    return {name: value.value if isinstance(value, Enum) else thaw(value) for name, value in values.items()}


def _without_none(values: Values) -> Values:
    return {key: value for key, value in values.items() if value is not None}
