"""The order of the steps."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msctx.config import ParallelMode
from msctx.config.tree import freeze, nested
from msctx.diagnostics import Diagnostic, SetupError
from msctx.host.process import Launcher, Process
from msctx.job import Job
from msctx.runtime.plan import values
from msctx.runtime.plan.binding import binding_steps
from msctx.runtime.plan.step import Step, step, steps_for

INIT = "mindspore.communication.init"
FORM_CLUSTER = "msctx.runtime.mpi.form_dynamic_cluster"
SET_SEED = "msctx.sharding.randomness.set_seed"
COMPARE = "msctx.runtime.agreement.compare_ranks"


@dataclass(frozen=True)
class Plan:
    """What one rank does. `setup` ends with `init()`; only `joined` depends on the rank that it hands out."""

    job: Job
    process: Process
    output_dir: str
    context: Mapping[str, Any]  # final values, under MindSpore's names
    auto_parallel: Mapping[str, Any]
    setup: tuple[Step, ...]
    joined: tuple[Step, ...]
    notes: tuple[Diagnostic, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.setup + self.joined

    @property
    def rank(self) -> int:
        """In a job without `use_parallel`, every process is rank 0 of its own world."""
        return self.process.rank if self.job.parallelism.enabled.value else 0


def make_plan(job: Job, process: Process, environ: Mapping[str, str]) -> Plan:
    """Decide everything, and touch nothing. The job must have passed the rules."""
    output_dir = values.output_folder(job, environ)
    context = values.context_values(job, process, output_dir)
    binding = binding_steps(job, process, environ)
    device = [*_dump_steps(context, process, environ), *steps_for("context", context)]
    reads_bind_file = isinstance(job.device.affinity.value, str)  # MindSpore looks its device up in that file
    setup = [*(device + binding if reads_bind_file else binding + device), *_inference_steps(job, environ)]
    if job.task.has_usable_seed and not job.task.trainer_seeds:
        setup.append(step(SET_SEED, job.task.seed.value))
    parallel: dict[str, Any] = {"parallel_mode": "stand_alone", "device_num": 1}
    joined: list[Step] = []
    if job.parallelism.enabled.value:
        parallel = values.parallel_values(job, process, output_dir)
        if job.device.target.value == "CPU" and not process.is_scheduler and "MS_NODE_TIMEOUT" not in environ:
            # A CPU collective would give up on a rank that is 30 s late. On Ascend it waits half an hour.
            setup.append(step("os.environ.update", MS_NODE_TIMEOUT="1800"))
        if job.device.target.value == "CPU" and process.launcher is Launcher.MPIRUN:
            setup.append(step(FORM_CLUSTER, process.rank, process.world_size, process.local_size))
        setup.append(step(INIT))
        joined = [] if process.is_scheduler else _parallel_steps(job, process, parallel)
    return Plan(
        job,
        process,
        output_dir,
        context=freeze(nested(context)),
        auto_parallel=freeze(nested(parallel)),
        setup=tuple(setup),
        joined=tuple(joined),
        notes=tuple(values.device_notes(job, process)),
    )


def _parallel_steps(job: Job, process: Process, parallel: values.Values) -> list[Step]:
    has_peers = job.world_size > 1 and process.launcher is not Launcher.DRY_RUN
    searches = job.parallel_mode is ParallelMode.AUTO_PARALLEL
    return [
        *([step(COMPARE)] if has_peers and job.own.compare_ranks.value else []),
        step("os.makedirs", os.path.dirname(parallel["strategy_ckpt_save_file"]), exist_ok=True),
        step("mindspore.reset_auto_parallel_context"),
        *steps_for("parallel", parallel),
        step(
            "mindspore.parallel.set_algo_parameters",
            elementwise_op_strategy_follow=not searches,
            fully_use_devices=not searches,
        ),
        step("mindspore.parallel._cost_model_context._set_multi_subgraphs"),
    ]


def _dump_steps(context: values.Values, process: Process, environ: Mapping[str, str]) -> list[Step]:
    """MindSpore takes a dump's settings only from a file. One that the user has named already is kept."""
    if not context.get("enable_dump") or "MINDSPORE_DUMP_CONFIG" in environ:
        return []
    folder = os.path.abspath(context["save_dump_path"])
    path = os.path.join(folder, f"settings_{process.rank}_{process.local_rank}.json")
    common = {
        "path": folder,
        "net_name": "net",
        "iteration": "0",
        "dump_mode": 0,
        "op_debug_mode": 0,
        "kernels": [],
        "saved_data": "tensor" if context["device_target"] == "CPU" else "statistic",
        "input_output": 0,
        "support_device": list(range(16)),
    }
    settings = {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
    return [
        step("msctx.system.files.write_json", path, settings),
        step("os.environ.update", MINDSPORE_DUMP_CONFIG=path),
    ]


def _inference_steps(job: Job, environ: Mapping[str, str]) -> list[Step]:
    steps = []
    if job.task.predicts and (exact := values.precision_sync(job)) is not None:
        variables = {"CUSTOM_MATMUL_SHUFFLE": "off" if exact else "on", "LCCL_DETERMINISTIC": str(int(exact))}
        steps.append(step("os.environ.update", **variables))
    if (text := environ.get("EXPERIMENTAL_KERNEL_LAUNCH_GROUP")) is not None:
        sizes = {"thread_num": "2", "kernel_group_num": "8"}
        sizes |= {name.strip(): size for name, _, size in (pair.partition(":") for pair in text.split(",") if pair)}
        if len(sizes) > 2 or not all(size.strip().isdecimal() for size in sizes.values()):
            raise SetupError(f"EXPERIMENTAL_KERNEL_LAUNCH_GROUP is {text!r}; write thread_num:2,kernel_group_num:8")
        steps.append(step("mindspore.runtime.set_kernel_launch_group", **{k: int(v) for k, v in sizes.items()}))
    return steps
