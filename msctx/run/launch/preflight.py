"""What is wrong with this host, found before a job starts on it. `doctor` and `launch` ask the same questions."""

import os
from collections.abc import Iterator, Mapping
from ctypes.util import find_library
from dataclasses import dataclass
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.host.hccl import variable_problems
from msctx.host.npu_smi import Npu
from msctx.host.process import LAUNCHER_VARIABLES, whole_variable
from msctx.host.rank_table import RankTable
from msctx.host.topology import VISIBLE_VARIABLE, Host, visible_devices
from msctx.host.versions import installed_versions, version_problems
from msctx.job import Job
from msctx.sizing.cluster import memory_limit_mib

Environ = Mapping[str, str]

LARGE_JOB_RANKS = 128
LARGE_JOB_SECONDS = 900  # MindSpore's advice for MS_NODE_TIMEOUT without a rank table

# A scheduler may leave its address for TaskD, which msrun starts. By itself it starts no rank.
_OF_ANOTHER_LAUNCHER = tuple(name for name in LAUNCHER_VARIABLES if name != "MS_SCHED_HOST")
_IDLE_SHARE = 0.25  # an idle card shows a tenth of its memory in use at most


@dataclass(frozen=True)
class Needs:
    """What a job asks of this host."""

    job: Job | None
    workers: int
    local_workers: int
    table: RankTable | None = None


def lone_device(job: Job | None, environ: Environ) -> int | None:
    """The device of a job that does not communicate, where the user has chosen one."""
    if job and job.parallelism.enabled.value:
        return None
    chosen = whole_variable(environ, "DEVICE_ID")
    return job.device.id.value if job and chosen is None else chosen


def problems(needs: Needs, host: Host, environ: Environ, *, is_its_host: bool = True) -> Iterator[str]:
    """What is known to fail. `environ` is without the scheduler's inputs. A dry run may be made for another host."""
    if present := [name for name in _OF_ANOTHER_LAUNCHER if name in environ]:
        yield f"another launcher has set {', '.join(present)}; start the script under it directly, or unset them"
    yield from _of_cluster(needs, environ)
    if needs.job and (is_its_host or host.devices):
        yield from _of_loaders(needs.job)
    if _wants_devices(needs, host) and (is_its_host or host.devices):
        yield from _of_devices(needs, host, environ)
        yield from variable_problems(environ, is_a2_or_later=any(each.is_a2_or_later for each in host.devices))
        if not _has_cann(environ):
            yield "CANN's libraries are not on LD_LIBRARY_PATH; source its set_env.sh"


def warnings(needs: Needs, host: Host, environ: Environ) -> Iterator[str]:
    if host.devices and _wants_devices(needs, host):
        yield from host.notes
        yield from _device_warnings(needs, host, environ)
    if needs.local_workers > 1 and environ.get("DEVICE_ID"):
        yield f"DEVICE_ID is not used, since each worker gets its own; {VISIBLE_VARIABLE} chooses the devices"
    if is_large(needs.workers, has_table=needs.table is not None) and "MS_NODE_TIMEOUT" not in environ:
        yield f"{needs.workers} ranks without a rank table need MS_NODE_TIMEOUT={LARGE_JOB_SECONDS}; launch sets it"


def version_warnings(environ: Environ) -> Iterator[str]:
    """MindSpore itself only warns of these, so they do not stop a launch."""
    return version_problems(installed_versions(environ))


def _wants_devices(needs: Needs, host: Host) -> bool:
    return needs.job.device.target.value == "Ascend" if needs.job else bool(host.devices or host.notes)


def _device_warnings(needs: Needs, host: Host, environ: Environ) -> Iterator[str]:
    device = host.devices[0]
    count = len(host.devices)
    if device.is_first_generation and needs.local_workers not in (1, 2, 4, 8):
        yield f"a first-generation 910 host communicates among 1, 2, 4 or 8 devices, not {needs.local_workers}"
    if any(not each.isdecimal() or int(each) >= count for each in _listed_ids(environ)):
        listed = environ[VISIBLE_VARIABLE]
        yield f"{VISIBLE_VARIABLE} is {listed!r}, and CANN stops at the first id that is not from 0 to {count - 1}"
    if needs.workers > 1 and not find_spec("hccl"):  # a script may still add it to its path
        yield "CANN's Python package `hccl` is not on PYTHONPATH, and MindSpore's init() needs it; source set_env.sh"


def _listed_ids(environ: Environ) -> list[str]:
    return [part.strip() for part in environ.get(VISIBLE_VARIABLE, "").split(",") if part.strip()]


def is_large(workers: int, *, has_table: bool) -> bool:
    return workers > LARGE_JOB_RANKS and not has_table


def _of_cluster(needs: Needs, environ: Environ) -> Iterator[str]:
    seconds = whole_variable(environ, "MS_NODE_TIMEOUT")
    if (
        is_large(needs.workers, has_table=needs.table is not None)
        and seconds is not None
        and seconds < LARGE_JOB_SECONDS
    ):
        yield f"MS_NODE_TIMEOUT is {seconds}, too short for {needs.workers} ranks; set {LARGE_JOB_SECONDS} or more"
    if needs.table and (contradiction := needs.table.size_contradiction(environ)):
        yield contradiction
    if needs.table and needs.job and needs.table.size != needs.workers:
        yield f"the {needs.table} has {needs.table.size} ranks, but the job has {needs.workers}"


def _of_loaders(job: Job) -> Iterator[str]:
    cpus = os.cpu_count() or 1
    for workers in job.data.workers:
        if workers.given and workers.value > cpus:
            yield f"`{workers.key}` is {workers.value} ({workers.origin}), but this host has {cpus} CPUs; lower it"


def _has_cann(environ: Environ) -> bool:
    folders = [folder for folder in environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    home = environ.get("ASCEND_HOME_PATH")
    is_on_path = any(Path(each, "libascendcl.so").exists() or (home and each.startswith(home)) for each in folders)
    return is_on_path or find_library("ascendcl") is not None


def _of_devices(needs: Needs, host: Host, environ: Environ) -> Iterator[str]:
    workers = needs.local_workers
    if not host.devices:
        yield from host.notes
        # A container may hold the devices without the tool that lists them.
        if not host.notes and (found := len(glob("/dev/davinci[0-9]*"))) < workers:
            yield f"the job needs {workers} Ascend device(s) here, and {found} were found; is npu-smi on the PATH?"
        return
    try:
        visible = visible_devices(host.devices, environ)
    except SetupError as error:
        yield str(error)
        return
    listed = environ.get(VISIBLE_VARIABLE)
    right = ",".join(str(device.id) for device in visible)
    if listed and not f"{listed.rstrip()},".startswith(f"{right},"):
        yield f"{VISIBLE_VARIABLE} is {listed!r}, but CANN takes only ascending ids with no spaces: {right}"
    first = (lone_device(needs.job, environ) or 0) if workers == 1 else 0
    if first >= len(visible):
        source = "DEVICE_ID" if environ.get("DEVICE_ID") else "`device_id`"
        yield f"there is no device {first}, which {source} names: this host shows 0 to {len(visible) - 1}"
    elif len(visible) < workers:
        hidden = "; widen ASCEND_RT_VISIBLE_DEVICES" if len(visible) < len(host.devices) else "; use more --nodes"
        yield f"{workers} workers need a device each, but {len(visible)} are visible{hidden}"
    used = visible[first : first + workers]
    if needs.job and used:
        yield from _of_chip(needs.job, used[0])
    yield from filter(None, (_of_device(device, needs.job) for device in used))


def _of_chip(job: Job, device: Npu) -> Iterator[str]:
    flash = job.model.flash_attention
    if job.task.trains_explicitly and device.name.startswith("310"):
        yield f"a {device.name} is an inference card, and cannot train; use a 910"
    if job.task.trains and device.is_first_generation and flash.if_known():
        yield f"a {device.name} cannot train with flash attention; set `{flash.key}` ({flash.origin}) to false"


def _of_device(device: Npu, job: Job | None) -> str | None:
    limit_mib = job and memory_limit_mib(job, device.nominal_mib)
    name = f"device {device.id} ({device.name})"
    if device.processes or device.used_mib > _IDLE_SHARE * device.memory_mib:
        users = f" by process {', '.join(map(str, device.processes))}" if device.processes else ""
        return f"{name} is busy: {device.used_mib} MiB in use{users}; wait, or set ASCEND_RT_VISIBLE_DEVICES"
    if job and limit_mib and 0 < device.memory_mib < limit_mib + device.used_mib:
        free = device.memory_mib - device.used_mib
        limit = job.device.max_memory
        place = f" in {limit.origin}" if limit.origin.path else f", from its {limit.origin} of {limit.value}"
        return f"{name} has {free} MiB free, less than `max_device_memory`; lower that to {free // 1024}GB{place}"
    if device.health == "Critical":
        return f"{name} reports its health as Critical; leave it out of ASCEND_RT_VISIBLE_DEVICES"
    return None
