"""Whether and how a rank is bound to CPUs. The host is looked at only when the step runs."""

from collections.abc import Mapping

from msctx.config.tree import thaw
from msctx.host.process import Launcher, Process
from msctx.job import Job
from msctx.runtime.plan.step import Step, step

BIND = "msctx.runtime.affinity.bind_rank"


def binding_steps(job: Job, process: Process, environ: Mapping[str, str]) -> list[Step]:
    own_choice = job.device.affinity.value or job.device.cpu_lists.value
    if process.is_scheduler or process.launcher is Launcher.DRY_RUN or not _is_wanted(job, own_choice, environ):
        return []
    local_rank = process.local_rank
    local_size = process.local_size
    if process.launcher is not Launcher.DYNAMIC:
        # Outside a dynamic cluster the device need not be the one with the local rank's number.
        device = job.device.id.value if process.device_id is None else process.device_id
        local_rank = local_rank if process.launcher is Launcher.MPIRUN else device
    options = {"required": True} if job.own.bind_cpus.value == "required" else {}
    if own_choice:
        options["choice"] = thaw(own_choice)
    return [step(BIND, local_rank, max(local_size, local_rank + 1), **options)]


def _is_wanted(job: Job, own_choice: object, environ: Mapping[str, str]) -> bool:
    if setting := job.own.bind_cpus.value:
        return setting != "off"
    if own_choice:
        return True
    if "CPU_AFFINITY" in environ:
        return environ["CPU_AFFINITY"].strip().lower() in ("1", "true")
    # MindFormers binds by default where it generates with a cache.
    return job.task.infers and job.model.kv_cache.value
