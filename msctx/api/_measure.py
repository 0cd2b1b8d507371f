import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msctx
from msctx.api._common import Overrides, as_json, listed, require_counts
from msctx.api._doctor import doctor
from msctx.api._measurements import VERSION
from msctx.config import Source, read_config
from msctx.config.loading import load_config
from msctx.config.paths import input_files
from msctx.diagnostics import SetupError
from msctx.dialects import make_job
from msctx.host.topology import discover, visible_devices
from msctx.run.launch.launcher import launch
from msctx.run.launch.options import HostOptions, JobOptions, WatchOptions
from msctx.run.launch.schedulers import detect_allocation
from msctx.run.measure import health
from msctx.sizing.cluster import device_name
from msctx.system.files import Pathlike, json_text
from msctx.system.messages import Messenger, Progress
from msctx.system.outputs import OutputFile

SCRIPT = Path(msctx.__file__).parent / "run/measure/rank.py"
_CPU_RANKS = 2


@dataclass(frozen=True)
class Measured:
    device: str | None = None  # None: this pod ran only MindSpore's scheduler
    versions: Mapping[str, Any] = field(default_factory=dict)
    ranks: Sequence[Mapping[str, Any]] = ()
    collectives: Sequence[Mapping[str, Any]] = ()
    findings: Sequence[Mapping[str, Any]] = ()

    def to_dict(self) -> dict[str, Any]:
        return as_json({"version": VERSION, **vars(self)})


def measure(
    file: Source | None = None,
    *,
    output: Pathlike,
    force: bool = False,
    overrides: Overrides = None,
    world_size: int | None = None,
    nodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    rank_table: Pathlike | None = None,
    log_dir: Pathlike | None = None,
    timeout: int = 600,
    skip_host_checks: bool = False,
    progress: Progress = None,
) -> Measured:
    """Start ranks as `launch` does, and measure their chips and links. `file` gives the device and the ranks."""
    require_counts(world_size=world_size, nodes=nodes, master_port=master_port, timeout=timeout)
    require_counts(0, node_rank=node_rank)
    if Path(output).is_dir() or not os.access(Path(output).absolute().parent, os.W_OK):
        raise SetupError(f"--output {output} cannot be written; name a file in a folder that exists")
    devices = len(visible_devices(discover().devices, os.environ))
    job = make_job(load_config(file, overrides)) if file else make_job(read_config({}, overrides))
    inputs = [*input_files(job.config), *listed(rank_table or ())]
    output_file = OutputFile(output, "measure --output", force, inputs)
    target = job.device.target.value if job.device.target.given else "Ascend" if devices else "CPU"
    allocation = detect_allocation(os.environ)
    every_device = (nodes or allocation.nodes or 1) * (devices if target == "Ascend" and devices else _CPU_RANKS)
    size = world_size or allocation.workers or (job.world_size if job.world_size > 1 else every_device)
    hosts = HostOptions(nodes, node_rank, master_addr, master_port, rank_table, log_dir, timeout, skip_host_checks)
    with TemporaryDirectory(prefix="msctx-") as folder:
        found = Path(folder, "ranks.json")
        config = config_for(target, size, job.own.bind_cpus.value)
        options = JobOptions(config, [str(SCRIPT), str(found)], world_size=size, keeps_a_record=False)
        launched = launch(options, hosts, WatchOptions(), Messenger(progress))
        if (outcome := launched.outcome) and outcome.status:
            raise SetupError("\n  ".join([outcome.headline, *outcome.details, f"log: {outcome.log}"]))
        if launched.is_scheduler_only:
            return Measured()
        ranks = json.loads(found.read_bytes())
    result = Measured(
        device=device_name(ranks[0]["chip"]) or ranks[0]["chip"],
        versions=doctor().to_dict()["versions"],
        ranks=[{name: value for name, value in each.items() if name != "collectives"} for each in ranks],
        collectives=health.collectives_of(ranks),
        findings=health.findings_of(ranks),
    )
    output_file.write_text(json_text(result.to_dict()))
    return result


def config_for(target: str, size: int, binding: str | None = None) -> dict[str, Any]:
    return {
        "use_parallel": size > 1,
        "context": {"device_target": target, "mode": "PYNATIVE_MODE"},
        "parallel": {"parallel_mode": "DATA_PARALLEL"} if size > 1 else {},
        "msctx": {"bind_cpus": binding or "on"},
    }
