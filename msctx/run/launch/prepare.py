"""What `launch` and `doctor` take from this host: its environment, its rank table, and whether it is fit."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from msctx.diagnostics import SetupError
from msctx.host.rank_table import TABLE_VARIABLES, AbsentTable, RankTable
from msctx.host.topology import discover
from msctx.run.launch import preflight
from msctx.run.launch.schedulers import Allocation

T = TypeVar("T")


def environment_for_ranks(allocation: Allocation) -> dict[str, str]:
    """Leaves out what the scheduler has set for the launcher alone."""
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
