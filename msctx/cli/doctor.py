import os
from typing import Any

import click

from msctx.cli import common
from msctx.host.topology import discover, visible_devices
from msctx.host.versions import installed_versions, version_problems
from msctx.launch import preflight
from msctx.sizing.cluster import memory_limit_mib


@click.command()
@click.argument("file", required=False)
@common.config_options()
def doctor(file: str | None, overrides: dict[str, Any], world_size: int | None, format: str) -> None:
    """Check this host, and print what a bug report needs.

    With FILE, the devices are held against that job.
    """
    job = common.checked_job(file, overrides, world_size) if file else None
    versions, host = installed_versions(os.environ), discover()
    problems = [*version_problems(versions), *preflight.launcher_problems(os.environ)]
    if job.config["context.device_target"] == "Ascend" if job else host.devices or host.notes:
        visible = len(visible_devices(host.devices, os.environ))
        workers = min(job.world_size, len(host.devices) or 1) if job else visible
        problems += preflight.device_problems(host, os.environ, workers, memory_limit_mib(job.config) if job else None)
    if format == "json":
        common.echo_json({"versions": versions, "devices": [vars(each) for each in host.devices], "problems": problems})
    else:
        names = "/".join(dict.fromkeys(device.name for device in host.devices))
        rows = [(name, version or "not found") for name, version in versions.items()]
        common.print_table(("component", "version"), [*rows, ("devices", f"{len(host.devices)} {names}")])
        click.echo("\n" + ("\n".join(f"problem: {problem}" for problem in problems) or "no problems found"))
    raise SystemExit(1 if problems else 0)
