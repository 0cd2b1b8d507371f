"""From a checked job and the launch's flags to a Launch that can start."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from msctx.config.writing import snapshot
from msctx.diagnostics import SetupError
from msctx.dialects.script import ScriptCommand
from msctx.host.rank_table import TABLE_VARIABLES, AbsentTable, RankTable
from msctx.host.topology import discover
from msctx.job import Job
from msctx.plan.values import output_folder
from msctx.run.launch import preflight
from msctx.run.launch.cluster import Cluster
from msctx.run.launch.msrun import Launch, log_folder, msrun_program
from msctx.run.launch.schedulers import Allocation
from msctx.run.logs.folders import restart_folder
from msctx.system.files import write_text
from msctx.system.processes import user_command

T = TypeVar("T")


def environment_for_ranks(allocation: Allocation) -> dict[str, str]:
    """Without what the scheduler has set for the launcher alone."""
    dropped = (*allocation.inputs, *TABLE_VARIABLES)  # msrun names the table itself
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def usable_inherited_table(read: Callable[[], RankTable | None], warn: Callable[[str], None]) -> RankTable | None:
    try:
        return read()
    except AbsentTable as error:
        warn(f"{error}; the job goes without a table")
        return None


def table_for(workers: int, table: RankTable | None, warn: Callable[[str], None]) -> RankTable | None:
    """An image may name the table of its whole host, for a job that uses only some of the devices."""
    if table and table.variable and table.size != workers and (workers == 1 or len(table.servers) == 1):
        warn(f"the {table} has {table.size} ranks and the job has {workers}, so the job goes without it")
        return None
    return table


def retry_until(
    attempt: Callable[[], T], waits_for: type[SetupError], deadline: float, say: Callable[[str], None]
) -> T:
    """A scheduler starts its pods before their names resolve, or their rank table is whole."""
    has_said = False
    while True:
        try:
            return attempt()
        except waits_for as error:
            if time.monotonic() >= deadline:
                raise
            if not has_said:
                say(f"waiting: {error}")
            has_said = True
        time.sleep(0.5)


def refuse_unfit_host(
    needs: preflight.Needs, environ: Mapping[str, str], warn: Callable[[str], None], *, dry_run: bool
) -> None:
    host = discover()
    for warning in preflight.version_warnings(environ):
        warn(warning)
    if problems := list(preflight.problems(needs, host, environ, is_its_host=not dry_run)):
        raise SetupError("\n  ".join(["this host cannot start the job:", *problems]))
    for warning in preflight.warnings(needs, host, environ):
        warn(warning)


def prepare(
    job: Job | None,
    cluster: Cluster,
    command: Sequence[str],
    *,
    flags: Sequence[str],
    log_dir: Path | None,
    timeout: int,
    table: RankTable | None,
    dry_run: bool,
    environ: Mapping[str, str],
    **options: Any,
) -> Launch:
    """Unless it is a dry run, make the log folder. `options` are fields of the Launch."""
    words = tuple(user_command(command))
    msrun_program()  # refuses an install without MindSpore before anything is written
    output_dir = output_folder(job, os.environ) if job else os.path.abspath("output")
    return Launch(
        cluster,
        words,
        log_folder(cluster, output_dir, log_dir, create=not dry_run),
        timeout,
        os.path.abspath(table.path) if table and table.is_hccls else None,
        tuple(flags),
        has_config=job is not None,
        communicates=job.parallelism.enabled.value if job else cluster.workers > 1,
        environ=environ,
        device=preflight.lone_device(job, environ) if cluster.workers == 1 else None,
        **options,
    )


def with_config(launch: Launch, job: Job | None, script: ScriptCommand | None, *, dry_run: bool) -> Launch:
    """Write the resolved config among the logs. `script` is to read that one."""
    if job and not dry_run:
        write_text(launch.config, snapshot(job.config), copy_of=job.config.files)
    if not script:
        return launch
    return replace(launch, command=tuple(user_command(script.with_config(str(launch.config.absolute())))))


def restarted(first: Launch, restarts: int) -> Launch:
    """Its logs go to a folder inside the first attempt's."""
    folder = restart_folder(first.folder, restarts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write logs to {folder}: {error.strerror}") from error
    return replace(first, folder=folder, restarts=restarts)
