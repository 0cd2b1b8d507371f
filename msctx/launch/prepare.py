"""From a checked job and the launch's flags to a Launch that can start."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msctx.config.writing import snapshot
from msctx.diagnostics import SetupError
from msctx.dialects.script import ScriptCommand
from msctx.files import write_text
from msctx.host.topology import discover
from msctx.launch import preflight
from msctx.launch.cluster import Cluster, refuse_unusable_address
from msctx.launch.msrun import Launch, log_folder, msrun_program
from msctx.layout.job import Job
from msctx.plan.values import output_folder
from msctx.processes import user_command
from msctx.sizing.cluster import memory_limit_mib


def refuse_unfit_host(job: Job | None, cluster: Cluster, *, dry_run: bool) -> None:
    """A dry run may be made on a laptop, for another host: what only that host has is not asked for."""
    problems = list(preflight.launcher_problems(os.environ))
    host = discover()
    wants_devices = job.device.target.value == "Ascend" if job else bool(host.devices)
    if wants_devices and (host.devices or not dry_run):
        limit = memory_limit_mib(job) if job else None
        problems += preflight.device_problems(host, os.environ, cluster.local_workers, limit)
    if problems:
        raise SetupError("\n  ".join(["this host cannot start the job:", *problems]))
    if not dry_run:
        refuse_unusable_address(cluster)


def prepare(
    job: Job | None,
    cluster: Cluster,
    command: Sequence[str],
    *,
    flags: Sequence[str],
    log_dir: Path | None,
    timeout: int,
    rank_table: str | None,
    dry_run: bool,
    keep_builder: bool = False,
    script: ScriptCommand | None = None,
) -> Launch:
    """Unless it is a dry run, make the log folder and write the resolved config there. `script` is to read that one."""
    words = tuple(user_command(command))
    msrun_program()  # refuses an install without MindSpore before anything is written
    output_dir = output_folder(job, os.environ) if job else os.path.abspath("output")
    launch = Launch(
        cluster,
        words,
        log_folder(cluster, output_dir, log_dir, create=not dry_run),
        timeout,
        rank_table and os.path.abspath(rank_table),
        tuple(flags),
        has_config=job is not None,
        communicates=job.parallelism.enabled.value if job else cluster.workers > 1,
        keeps_builder=keep_builder,
    )
    if script:
        launch = replace(launch, command=tuple(user_command(script.with_config(str(launch.config.absolute())))))
    if job and not dry_run:
        write_text(launch.config, snapshot(job.config))
    return launch
