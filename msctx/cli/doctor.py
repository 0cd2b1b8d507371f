import os
from contextlib import suppress
from functools import partial
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import read_target, warn
from msctx.diagnostics import SetupError, printable
from msctx.host.process import DEVICES_PER_HOST
from msctx.host.rank_table import inherited_table
from msctx.host.topology import discover, visible_devices
from msctx.host.versions import installed_versions, version_problems
from msctx.launch import preflight
from msctx.launch.prepare import environment_for_ranks, table_for, usable_inherited_table
from msctx.launch.schedulers import detect_allocation
from msctx.layout.job import Job


@click.command(cls=common.CommandWithScript)
@click.argument(
    "file", required=False, shell_complete=common.complete_path, metavar="[FILE | -- run_mindformer.py ARG...]"
)
@common.config_options()
@common.ignore_option
@click.option("--nodes", type=common.whole(1), metavar="N", help="Hosts in the job.")
def doctor(
    file: str | None,
    script: tuple[str, ...],
    nodes: int | None,
    overrides: dict[str, Any],
    world_size: int | None,
    format: str,
    ignore: tuple[str, ...],
) -> None:
    """Check this host, and print what a bug report needs.

    With a config, it also checks that this host has the job's devices and files.
    """
    job = None
    if file or script:
        target = read_target(file, script, overrides)
        job = common.checked_job(target.config, world_size, ignore, on_its_host=True, **target.facts)
    elif overrides or ignore:
        warn("--set and --ignore have no effect without a FILE")
    versions, host = installed_versions(os.environ), discover()
    allocation = detect_allocation(os.environ)
    warnings: list[str] = []
    table = None
    if job is None or job.parallelism.enabled.value:
        table = usable_inherited_table(partial(inherited_table, os.environ), warnings.append)
    table = table_for(job.world_size, table, warnings.append) if job else table
    nodes = nodes or allocation.nodes or (len(table.servers) if table else None)
    visible = 0
    with suppress(SetupError):  # it is among the problems
        visible = len(visible_devices(host.devices, os.environ))
    local_workers = _local_workers(job, nodes, len(host.devices)) if job else visible
    needs = preflight.Needs(job, job.world_size if job else visible, local_workers, table)
    environ = environment_for_ranks(allocation)
    problems = [*version_problems(versions), *preflight.problems(needs, host, environ)]
    problems += [allocation.refusal] if allocation.refusal else []
    warnings += preflight.warnings(needs, host, environ)
    if format == "json":
        devices = [vars(each) for each in host.devices]
        common.echo_json({"versions": versions, "devices": devices, "problems": problems, "warnings": warnings})
    else:
        names = "/".join(dict.fromkeys(device.name for device in host.devices))
        rows = [(name, version or "not found") for name, version in versions.items()]
        common.print_table(("component", "version"), [*rows, ("devices", f"{len(host.devices)} {names}")])
        lines = [*(f"warning: {each}" for each in warnings), *(f"problem: {each}" for each in problems)]
        click.echo("\n".join(["", *map(printable, lines), *([] if problems else ["no problems found"])]))
    raise SystemExit(1 if problems else 0)


def _local_workers(job: Job, nodes: int | None, devices: int) -> int:
    """Unless the hosts are counted, the job is taken to fill hosts of the usual size, or of this one if larger."""
    if nodes := nodes or job.hardware.nodes.value:
        return -(-job.world_size // int(nodes))
    return min(job.world_size, max(devices, DEVICES_PER_HOST))
