"""The work of `msctx doctor`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from msctx.diagnostics import SetupError
from msctx.host.npu_smi import Npu
from msctx.host.process import DEVICES_PER_HOST
from msctx.host.rank_table import inherited_table
from msctx.host.topology import Host, discover, visible_devices
from msctx.host.versions import installed_versions, version_problems
from msctx.job import Job
from msctx.run.launch import preflight
from msctx.run.launch.prepare import environment_for_ranks, table_for, usable_inherited_table
from msctx.run.launch.schedulers import detect_allocation
from msctx.system.files import as_json


@dataclass(frozen=True)
class DoctorResult:
    """What this host has, and what would stop or harm a job on it."""

    versions: Mapping[str, str | None]
    devices: tuple[Npu, ...]
    problems: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))


def examine_host(job: Job | None, nodes: int | None) -> DoctorResult:
    table = None
    warnings: list[str] = []
    versions = installed_versions(os.environ)
    host = discover()
    allocation = detect_allocation(os.environ)
    if job is None or job.parallelism.enabled.value:
        table = usable_inherited_table(partial(inherited_table, os.environ), warnings.append)
    table = table_for(job.world_size, table, warnings.append) if job else table
    local_workers = _local_workers(job, nodes or allocation.nodes or (len(table.servers) if table else None), host)
    needs = preflight.Needs(job, job.world_size if job else local_workers, local_workers, table)
    environ = environment_for_ranks(allocation)
    problems = (*version_problems(versions), *preflight.problems(needs, host, environ), allocation.refusal)
    warnings += preflight.warnings(needs, host, environ)
    return DoctorResult(versions, host.devices, tuple(filter(None, problems)), tuple(warnings))


def _local_workers(job: Job | None, nodes: int | None, host: Host) -> int:
    """Unless the hosts are counted, the job is taken to fill hosts of the usual size, or of this one if larger."""
    if job is None:
        with suppress(SetupError):  # which is among the problems
            return len(visible_devices(host.devices, os.environ))
        return 0
    if nodes := nodes or job.hardware.nodes.value:
        return -(-job.world_size // nodes)
    return min(job.world_size, max(len(host.devices), DEVICES_PER_HOST))
