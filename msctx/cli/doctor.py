import os
from typing import Any

import click

from msctx.cli import common
from msctx.config import read_config
from msctx.host.process import DEVICES_PER_HOST
from msctx.host.topology import discover, visible_devices
from msctx.host.versions import installed_versions, version_problems
from msctx.launch import preflight
from msctx.layout.job import Job
from msctx.sizing.cluster import memory_limit_mib


@click.command()
@click.argument("file", required=False)
@common.config_options()
@click.option("--nodes", type=click.IntRange(1), metavar="N", help="Hosts in the job.")
def doctor(file: str | None, nodes: int | None, overrides: dict[str, Any], world_size: int | None, format: str) -> None:
    """Check this host, and print what a bug report needs.

    With FILE, the devices are held against that job.
    """
    job = common.checked_job(read_config(file, overrides), world_size, on_its_host=True) if file else None
    versions, host = installed_versions(os.environ), discover()
    problems = [*version_problems(versions), *preflight.launcher_problems(os.environ)]
    if job.device.target.value == "Ascend" if job else host.devices or host.notes:
        visible = len(visible_devices(host.devices, os.environ))
        workers = _local_workers(job, nodes, len(host.devices)) if job else visible
        problems += preflight.device_problems(host, os.environ, workers, memory_limit_mib(job) if job else None)
    if format == "json":
        common.echo_json({"versions": versions, "devices": [vars(each) for each in host.devices], "problems": problems})
    else:
        names = "/".join(dict.fromkeys(device.name for device in host.devices))
        rows = [(name, version or "not found") for name, version in versions.items()]
        common.print_table(("component", "version"), [*rows, ("devices", f"{len(host.devices)} {names}")])
        click.echo("\n" + ("\n".join(f"problem: {problem}" for problem in problems) or "no problems found"))
    raise SystemExit(1 if problems else 0)


def _local_workers(job: Job, nodes: int | None, devices: int) -> int:
    """Unless the hosts are counted, the job is taken to fill hosts of the usual size, or of this one if larger."""
    if nodes := nodes or job.hardware.nodes.value:
        return -(-job.world_size // int(nodes))
    return min(job.world_size, max(devices, DEVICES_PER_HOST))
