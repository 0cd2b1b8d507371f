import os
import shlex
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import Target, read_target, warn, warn_unless_it_gets_the_config
from msctx.cli.terminal import Terminal
from msctx.diagnostics import ConfigError, Diagnostic, SetupError
from msctx.dialects.script import script_command
from msctx.host.rank_table import IncompleteTable, RankTable, inherited_table, read_rank_table
from msctx.host.versions import mindspore_release
from msctx.launch.cluster import Cluster, make_cluster, resolved, with_usable_address
from msctx.launch.msrun import OWN_FLAGS, Launch, scheduler_command
from msctx.launch.preflight import Needs
from msctx.launch.prepare import (
    environment_for_ranks,
    prepare,
    refuse_unfit_host,
    retry_until,
    table_for,
    usable_inherited_table,
)
from msctx.launch.schedulers import Allocation, detect_allocation
from msctx.launch.size import unimplied_size, with_node_count
from msctx.launch.supervisor import supervise
from msctx.layout.job import Job, communicates
from msctx.schema.options import OWN_SECTIONS


@click.command(cls=common.CommandWithScript, context_settings={"ignore_unknown_options": True})
@click.argument(
    "words",
    nargs=-1,
    shell_complete=common.complete_path,
    type=click.UNPROCESSED,
    metavar="FILE [MSRUN_FLAG]... -- SCRIPT [ARG]...",
)
@common.config_options(world_size_aliases=("--workers",))
@common.ignore_option
@click.option("--nodes", type=common.whole(1), metavar="N", help="Hosts in the job.")
@click.option("--node-rank", "--node_rank", type=common.whole(0), metavar="N", help="This host's number, from 0.")
@click.option("--master-addr", "--master_addr", metavar="HOST", help="Address of node 0.")
@click.option("--master-port", "--master_port", type=common.whole(1, 65535), metavar="PORT", help="Port on node 0.")
@click.option(
    "--rank-table",
    "--rank_table_file",
    metavar="FILE",
    help="HCCL's rank table.  [default: RANK_TABLE_FILE's, if it suits the job]",
)
@click.option(
    "--log-dir",
    "--log_dir",
    type=click.Path(path_type=Path),
    help="Folder for the logs.  [default: under OUTPUT_DIR/launch]",
)
@click.option(
    "--timeout",
    "--cluster_time_out",
    type=common.whole(1),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for every rank to join.",
)
@click.option(
    "--hang-timeout",
    type=common.SECONDS,
    metavar="SECONDS",
    help="Stop and explain a job in which no rank has made progress for so long.",
)
@click.option(
    "--tail", type=common.whole(0), metavar="RANK", help="The rank whose output is shown.  [default: this host's first]"
)
@click.option("--skip-host-checks", is_flag=True, help="Start even if the checks of this host fail.")
@common.keep_builder_option
@click.option("--dry-run", is_flag=True, help="Print the msrun command, and start nothing.")
def launch(
    words: tuple[str, ...],
    script: tuple[str, ...],
    overrides: dict[str, Any],
    world_size: int | None,
    format: str,
    ignore: tuple[str, ...],
    rank_table: str | None,
    log_dir: Path | None,
    timeout: int,
    hang_timeout: float | None,
    tail: int | None,
    skip_host_checks: bool,
    dry_run: bool,
    keep_builder: bool,
    **hosts: Any,
) -> None:
    """Check a config, then run a script on its cluster through msrun.

    The script's build_context() gets the config. The hosts come from the scheduler, unless flags name them.
    Flags that are not listed here go to msrun. With run_mindformer.py as SCRIPT, leave FILE out. For another
    script that reads a config of its own, leave FILE out and give --workers.
    """
    file, flags = _file_and_flags(words)
    has_config = bool(file or script_command(script))
    if not script or not (has_config or world_size):
        raise click.UsageError("write it as: msctx launch FILE -- SCRIPT [ARG]...")
    if (overrides or ignore) and not has_config:
        raise click.UsageError("--set and --ignore need a FILE")
    terminal, allocation, deadline = Terminal(), detect_allocation(os.environ), time.monotonic() + timeout
    if allocation.is_scheduler_only and not dry_run:
        terminal.say("this pod has no devices, so it runs only MindSpore's scheduler")
        os.execve(sys.executable, scheduler_command(), {"MS_TOPO_TIMEOUT": str(timeout), **os.environ})
    target = read_target(file, script, overrides, runs=True) if has_config else None
    table = None
    if rank_table:
        table = retry_until(partial(read_rank_table, rank_table), IncompleteTable, deadline, terminal.say)
    elif target is None or communicates(target.config):
        read = partial(retry_until, partial(inherited_table, os.environ), IncompleteTable, deadline, terminal.say)
        table = usable_inherited_table(read, warn)
    job = None
    if target:
        warn_unless_it_gets_the_config(target, script)
        may_go_unchecked = bool(world_size and not (file or overrides))
        size = world_size or allocation.workers or unimplied_size(target.config, table, allocation, hosts["nodes"])
        job = _checked(target, size, ignore, dry_run, may_go_unchecked=may_go_unchecked)
    workers = job.world_size if job else world_size or 1
    table = table_for(workers, table, warn)
    cluster = _cluster(workers, table, with_node_count(allocation, job, workers), hosts, terminal)
    environ = environment_for_ranks(allocation)
    if not skip_host_checks and not allocation.is_scheduler_only:
        refuse_unfit_host(Needs(job, workers, cluster.local_workers, table), environ, warn, dry_run=dry_run)
    if not dry_run:
        cluster = _reachable(cluster, deadline, terminal, checks=not skip_host_checks)
    shown_rank = _shown_rank(cluster, tail)
    run = prepare(
        job,
        cluster,
        script,
        flags=flags,
        log_dir=log_dir,
        timeout=timeout,
        dry_run=dry_run,
        environ=environ,
        table=table,
        keep_builder=keep_builder,
        hang_timeout=hang_timeout,
        script=target.command if target and (file or overrides) else None,
    )
    if dry_run:
        _echo_plan(run, allocation, format, terminal)
    else:
        _start(run, shown_rank, terminal)


def _cluster(
    workers: int, table: RankTable | None, allocation: Allocation, flags: dict[str, Any], terminal: Terminal
) -> Cluster:
    cluster = make_cluster(workers, table, allocation, **flags)
    if allocation.warning and cluster.nodes == 1 and not flags["nodes"]:
        warn(allocation.warning)
    if flags["master_port"] not in (None, cluster.master_port):
        terminal.say(f"port {flags['master_port']} is in use: taking {cluster.master_port}")
    return cluster


def _reachable(cluster: Cluster, deadline: float, terminal: Terminal, *, checks: bool) -> Cluster:
    retry_until(partial(resolved, cluster.master_addr), SetupError, deadline if cluster.scheduler else 0, terminal.say)
    return with_usable_address(cluster) if checks else cluster


def _shown_rank(cluster: Cluster, tail: int | None) -> int:
    ranks = cluster.ranks_of(cluster.node_rank)
    if tail is not None and tail not in ranks:
        raise click.BadParameter(f"this host has ranks {ranks[0]} to {ranks[-1]}", param_hint="--tail")
    return ranks[0] if tail is None else tail


def _echo_plan(run: Launch, allocation: Allocation, format: str, terminal: Terminal) -> None:
    names = ("scheduler", "nodes", "node_rank", "master_addr", "master_port", "workers", "local_workers")
    place, command = {name: getattr(run.cluster, name) for name in names}, run.command_line()
    if allocation.is_scheduler_only:
        place, command = place | {"local_workers": 0}, scheduler_command()
    if format == "json":
        common.echo_json({"command": command, "environment": run.variables(run.environ), **place})
    else:
        terminal.say(_place(run.cluster))
        click.echo(shlex.join(command))


def _place(cluster: Cluster) -> str:
    master = f"{cluster.master_addr}:{cluster.master_port}"
    return f"{cluster.scheduler or 'no scheduler'}: node {cluster.node_rank} of {cluster.nodes}, master {master}"


def _start(run: Launch, tail: int, terminal: Terminal) -> None:
    cluster = run.cluster
    if cluster.scheduler:
        terminal.say(_place(cluster))
    terminal.say(
        f"starting {cluster.local_workers} of {common.plural(cluster.workers, 'rank')}; logs are in {run.folder}"
    )
    outcome = supervise(run, tail, progress=terminal.say, output=terminal.output)
    if outcome.status:
        terminal.error(
            outcome.headline, [*outcome.details, *outcome.stacks, *([f"log: {outcome.log}"] if outcome.log else [])]
        )
    raise SystemExit(outcome.status)


def _checked(
    target: Target, ranks: int | None, ignore: tuple[str, ...], dry_run: bool, *, may_go_unchecked: bool = False
) -> Job | None:
    """None where only msctx refuses the script's own config, which MindFormers takes."""
    facts = {"mindspore": mindspore_release(), "on_its_host": not dry_run, **target.facts}
    try:
        return common.checked_job(target.config, ranks, ignore, **facts)
    except ConfigError as error:
        if not may_go_unchecked or not all(map(_only_we_refuse, error.diagnostics)):
            raise
        common.echo_diagnostics((replace(each, severity="warning") for each in error.diagnostics), err=True)
        warn("MindFormers takes this config, so the job starts with its own build_context")
        return None


def _only_we_refuse(error: Diagnostic) -> bool:
    section = error.key.partition(".")[0]
    if error.code == "unknown-key":
        return section not in ("parallel", "parallel_config")
    return error.code == "duplicate-key" or (error.code == "bad-value" and section not in OWN_SECTIONS)


def _file_and_flags(words: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """Each of msrun's flags takes a value, after `=` or as the next word."""
    files, flags = [], []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            files.append(word)
        elif (name := word.partition("=")[0]) in OWN_FLAGS:
            raise click.UsageError(f"msctx sets {name} itself: {OWN_FLAGS[name]}")
        else:
            flags.append(word if "=" in word else f"{word}={next(remaining, '')}")
    if len(files) > 1:
        raise click.UsageError(f"put `--` before the script: msctx launch {files[0]} -- {' '.join(files[1:])}")
    return next(iter(files), None), flags
