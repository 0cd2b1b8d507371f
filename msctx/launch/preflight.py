"""What is wrong with this host, found before a job starts on it. `doctor` and `launch` ask the same questions."""

import os
import re
from collections.abc import Iterator, Mapping
from ctypes.util import find_library
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from msctx.host.hccl import variable_problems
from msctx.host.npu_smi import Device
from msctx.host.process import LAUNCHER_VARIABLES, whole_variable
from msctx.host.rank_table import RankTable
from msctx.host.topology import Host, visible_devices
from msctx.layout.job import Job
from msctx.sizing.cluster import memory_limit_mib

Environ = Mapping[str, str]

LARGE_JOB_RANKS, LARGE_JOB_SECONDS = 128, 900  # MindSpore's advice for MS_NODE_TIMEOUT without a rank table

_IDLE_SHARE = 0.25  # an idle card shows a tenth of its memory in use at most
_FIRST_GENERATION = re.compile(r"910(Pro|Premium)?[AB]")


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
    """`environ` is without the scheduler's inputs. A dry run may be made on a laptop, for another host."""
    if present := [name for name in LAUNCHER_VARIABLES if name in environ]:
        yield f"another launcher has set {', '.join(present)}; start the script under it directly, or unset them"
    yield from _of_cluster(needs, environ)
    if needs.job and (is_its_host or host.devices):
        yield from _of_loaders(needs.job)
    wants_devices = needs.job.device.target.value == "Ascend" if needs.job else bool(host.devices or host.notes)
    if wants_devices and (is_its_host or host.devices):
        yield from _of_devices(needs, host, environ)
        yield from variable_problems(environ)
        if not _has_cann(environ):
            yield "CANN's libraries are not on LD_LIBRARY_PATH; source its set_env.sh"


def warnings(needs: Needs, host: Host, environ: Environ) -> Iterator[str]:
    yield from host.notes if host.devices else ()
    if host.devices and _FIRST_GENERATION.fullmatch(host.devices[0].name) and needs.local_workers not in (1, 2, 4, 8):
        yield f"a first-generation 910 host communicates among 1, 2, 4 or 8 devices, not {needs.local_workers}"
    if needs.local_workers > 1 and environ.get("DEVICE_ID"):
        yield "DEVICE_ID is not used, since each worker gets its own; ASCEND_RT_VISIBLE_DEVICES chooses the devices"
    if is_large(needs.workers, has_table=needs.table is not None) and "MS_NODE_TIMEOUT" not in environ:
        yield f"{needs.workers} ranks without a rank table need MS_NODE_TIMEOUT={LARGE_JOB_SECONDS}; launch sets it"


def is_large(workers: int, *, has_table: bool) -> bool:
    return workers > LARGE_JOB_RANKS and not has_table


def _of_cluster(needs: Needs, environ: Environ) -> Iterator[str]:
    seconds, size = whole_variable(environ, "MS_NODE_TIMEOUT"), whole_variable(environ, "RANK_SIZE")
    if (
        is_large(needs.workers, has_table=needs.table is not None)
        and seconds is not None
        and seconds < LARGE_JOB_SECONDS
    ):
        yield f"MS_NODE_TIMEOUT is {seconds}, too short for {needs.workers} ranks; set {LARGE_JOB_SECONDS} or more"
    if needs.table and size not in (None, needs.table.size):
        yield f"RANK_SIZE is {size}, but the rank table has {needs.table.size} ranks; unset it"
    if needs.table and needs.job and needs.table.size != needs.workers:
        yield f"the rank table has {needs.table.size} ranks, but the job has {needs.workers}"


def _of_loaders(job: Job) -> Iterator[str]:
    cpus = os.cpu_count() or 1
    for dataset in (part for part in job.parts.used if part.role == "dataset_config"):
        workers = dataset["num_parallel_workers"]
        if type(workers.otherwise(None)) is int and workers.value > cpus:
            yield f"`{workers.key}` is {workers.value}, but this host has {cpus} CPUs; lower it"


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
    visible = visible_devices(host.devices, environ)
    listed, right = environ.get("ASCEND_RT_VISIBLE_DEVICES"), ",".join(str(device.id) for device in visible)
    if listed and listed.rstrip(", ") != right:
        yield f"ASCEND_RT_VISIBLE_DEVICES is {listed!r}, but CANN takes only ascending ids with no spaces: {right}"
    first = (lone_device(needs.job, environ) or 0) if workers == 1 else 0
    if first >= len(visible):
        yield f"there is no device {first}: this host shows 0 to {len(visible) - 1}"
    elif len(visible) < workers:
        hidden = "; widen ASCEND_RT_VISIBLE_DEVICES" if len(visible) < len(host.devices) else "; use more --nodes"
        yield f"{workers} workers need a device each, but {len(visible)} are visible{hidden}"
    used = visible[first : first + workers]
    if needs.job and needs.job.task.trains_explicitly and used and used[0].name.startswith("310"):
        yield f"a {used[0].name} is an inference card, and cannot train; use a 910"
    limit_mib = memory_limit_mib(needs.job) if needs.job else None
    yield from filter(None, (_of_device(device, limit_mib) for device in used))


def _of_device(device: Device, limit_mib: float | None) -> str | None:
    name = f"device {device.id} ({device.name})"
    if device.processes or device.used_mib > _IDLE_SHARE * device.memory_mib:
        users = f" by process {', '.join(map(str, device.processes))}" if device.processes else ""
        return f"{name} is busy: {device.used_mib} MiB in use{users}; wait, or set ASCEND_RT_VISIBLE_DEVICES"
    if limit_mib and 0 < device.memory_mib < limit_mib + device.used_mib:
        free = device.memory_mib - device.used_mib
        return f"{name} has {free} MiB free, less than `max_device_memory`; lower that to {free // 1024}GB"
    if device.health == "Critical":
        return f"{name} reports its health as Critical; leave it out of ASCEND_RT_VISIBLE_DEVICES"
    return None
