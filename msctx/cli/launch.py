import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import Target, read_target, warn, warn_unless_it_gets_the_config
from msctx.cli.terminal import Terminal
from msctx.diagnostics import ConfigError, Diagnostic
from msctx.dialects.script import script_command
from msctx.host.rank_table import read_rank_table
from msctx.host.versions import mindspore_release
from msctx.launch.cluster import make_cluster
from msctx.launch.msrun import OWN_FLAGS, Launch
from msctx.launch.prepare import prepare, refuse_unfit_host
from msctx.launch.supervisor import supervise
from msctx.layout.job import Job
from msctx.schema.options import OWN_SECTIONS


@click.command(cls=common.CommandWithScript, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="FILE [MSRUN_FLAG]... -- SCRIPT [ARG]...")
@common.config_options(world_size_aliases=("--workers",))
@common.ignore_option
@click.option("--nodes", type=click.IntRange(1), metavar="N", help="Hosts in the job.")
@click.option("--node-rank", "--node_rank", type=click.IntRange(0), metavar="N", help="This host's number.")
@click.option("--master-addr", "--master_addr", metavar="HOST", help="Address of node 0.")
@click.option("--master-port", "--master_port", type=click.IntRange(1, 65535), metavar="PORT", help="Port on node 0.")
@click.option("--rank-table", "--rank_table_file", envvar="RANK_TABLE_FILE", metavar="FILE", help="HCCL's rank table.")
@click.option("--log-dir", "--log_dir", type=click.Path(path_type=Path), help="[default: under OUTPUT_DIR/launch]")
@click.option(
    "--timeout",
    "--cluster_time_out",
    type=click.IntRange(1),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for every rank to join.",
)
@click.option("--tail", type=click.IntRange(0), metavar="RANK", help="Whose output to show.  [default: the first here]")
@click.option("--skip-host-checks", is_flag=True, help="Start even if this host looks unfit.")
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
    tail: int | None,
    skip_host_checks: bool,
    dry_run: bool,
    keep_builder: bool,
    **hosts: Any,
) -> None:
    """Check a config, then run a script on its cluster through msrun.

    The script's build_context() gets the config. Flags that are not listed here go to msrun. run_mindformer.py needs
    no FILE. For another script that brings its own config, leave FILE out and give --workers.
    """
    file, flags = _file_and_flags(words)
    has_config = bool(file or script_command(script))
    if not script or not (has_config or world_size):
        raise click.UsageError("write it as: msctx launch FILE -- SCRIPT [ARG]...")
    if (overrides or ignore) and not has_config:
        raise click.UsageError("--set and --ignore need a FILE")
    terminal = Terminal()
    table = read_rank_table(rank_table) if rank_table else None
    target = read_target(file, script, overrides, runs=True) if has_config else None
    job = None
    if target:
        warn_unless_it_gets_the_config(target, script)
        job = _checked(
            target, world_size, ignore, dry_run, may_go_unchecked=bool(world_size and not (file or overrides))
        )
    if target and job and table and not world_size and job.world_size == 1:  # the config implies no size
        job = _checked(target, table.size, ignore, dry_run)
    cluster = make_cluster(job.world_size if job else world_size or 1, table, **hosts)
    ranks = cluster.ranks_of(cluster.node_rank)
    if tail is not None and tail not in ranks:
        raise click.BadParameter(f"this host has ranks {ranks[0]} to {ranks[-1]}", param_hint="--tail")
    if hosts["master_port"] not in (None, cluster.master_port):
        terminal.say(f"port {hosts['master_port']} is in use: taking {cluster.master_port}")
    if not skip_host_checks:
        refuse_unfit_host(job, cluster, dry_run=dry_run)
    run = prepare(
        job,
        cluster,
        script,
        flags=flags,
        log_dir=log_dir,
        timeout=timeout,
        rank_table=rank_table,
        dry_run=dry_run,
        keep_builder=keep_builder,
        script=target.command if target and (file or overrides) else None,
    )
    if dry_run and format == "json":
        common.echo_json({"command": run.command_line(), "environment": run.variables(os.environ)})
    elif dry_run:
        click.echo(shlex.join(run.command_line()))
    else:
        _start(run, ranks[0] if tail is None else tail, terminal)


def _start(run: Launch, tail: int, terminal: Terminal) -> None:
    cluster = run.cluster
    terminal.say(
        f"starting {cluster.local_workers} of {common.plural(cluster.workers, 'rank')}; logs are in {run.folder}"
    )
    outcome = supervise(run, tail, progress=terminal.say, output=terminal.output)
    if outcome.status:
        terminal.error(outcome.headline, [*outcome.details, *([f"log: {outcome.log}"] if outcome.log else [])])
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
