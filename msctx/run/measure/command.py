"""The work of `msctx measure`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msctx.config.paths import input_files
from msctx.diagnostics import SetupError
from msctx.host.topology import discover, visible_devices
from msctx.host.versions import installed_versions
from msctx.job import Job
from msctx.run.launch.launcher import launch
from msctx.run.launch.options import HostOptions, JobOptions, WatchOptions
from msctx.run.launch.schedulers import detect_allocation
from msctx.run.measure import health
from msctx.sizing.cluster import device_name
from msctx.sizing.measurements import VERSION
from msctx.system.files import Pathlike, as_json, json_text
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile

SCRIPT = Path(__file__).with_name("rank.py")
_CPU_RANKS = 2


@dataclass(frozen=True)
class MeasureResult:
    """The rates of the chips and the links, and the ranks that are slower than their peers."""

    device: str | None = None  # None: this pod ran only MindSpore's scheduler
    versions: Mapping[str, Any] = field(default_factory=dict)
    ranks: Sequence[Mapping[str, Any]] = ()
    collectives: Sequence[Mapping[str, Any]] = ()
    findings: Sequence[Mapping[str, Any]] = ()

    def to_dict(self) -> dict[str, Any]:
        return as_json({"version": VERSION, **vars(self)})


def measure_cluster(
    job: Job, world_size: int | None, hosts: HostOptions, output: Pathlike, messenger: Messenger, *, force: bool
) -> MeasureResult:
    if Path(output).is_dir() or not os.access(Path(output).absolute().parent, os.W_OK):
        raise SetupError(f"--output {output} cannot be written; name a file in a folder that exists")
    inputs = [*input_files(job.config), *filter(None, [hosts.rank_table])]
    output_file = OutputFile(output, "measure --output", force, inputs)
    target, size = _target_and_size(job, hosts)
    size = world_size or size
    with TemporaryDirectory(prefix="msctx-") as folder:
        found = Path(folder, "ranks.json")
        config = config_for(target, size, job.own.bind_cpus.value)
        options = JobOptions(config, [str(SCRIPT), str(found)], world_size=size, keeps_a_record=False)
        launched = launch(options, hosts, WatchOptions(), messenger)
        if (outcome := launched.outcome) and outcome.status:
            raise SetupError("\n  ".join([outcome.headline, *outcome.details, f"log: {outcome.log}"]))
        if launched.is_scheduler_only:
            return MeasureResult()
        ranks = json.loads(found.read_bytes())
    result = MeasureResult(
        device=device_name(ranks[0]["chip"]) or ranks[0]["chip"],
        versions=installed_versions(os.environ),
        ranks=[{name: value for name, value in each.items() if name != "collectives"} for each in ranks],
        collectives=health.collectives_of(ranks),
        findings=health.findings_of(ranks),
    )
    output_file.write_text(json_text(result.to_dict()))
    return result


def _target_and_size(job: Job, hosts: HostOptions) -> tuple[str, int]:
    """Unless the config or the scheduler says otherwise, every device of every host is measured."""
    devices = len(visible_devices(discover().devices, os.environ))
    target = "Ascend" if devices else "CPU"
    if job.device.target.given:
        target = job.device.target.value
    allocation = detect_allocation(os.environ)
    if allocation.workers or job.world_size > 1:
        return target, allocation.workers or job.world_size
    ranks_per_host = devices if target == "Ascend" and devices else _CPU_RANKS
    return target, (hosts.nodes or allocation.nodes or 1) * ranks_per_host


def config_for(target: str, size: int, binding: str | None = None) -> dict[str, Any]:
    return {
        "use_parallel": size > 1,
        "context": {"device_target": target, "mode": "PYNATIVE_MODE"},
        "parallel": {"parallel_mode": "DATA_PARALLEL"} if size > 1 else {},
        "msctx": {"bind_cpus": binding or "on"},
    }
