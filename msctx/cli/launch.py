import os
import shlex
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.terminal import Terminal
from msctx.config import read_config
from msctx.host.rank_table import read_rank_table
from msctx.host.versions import mindspore_release
from msctx.launch.cluster import make_cluster
from msctx.launch.msrun import OWN_FLAGS
from msctx.launch.prepare import prepare, refuse_unfit_host
from msctx.launch.supervisor import supervise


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
    **hosts: Any,
) -> None:
    """Check a config, then run a script on its cluster through msrun.

    The script's build_context() gets the config. Flags that are not listed here go to msrun. For a script that
    brings its own config, leave FILE out and give --workers.
    """
    file, flags = _file_and_flags(words)
    if not script or not (file or world_size):
        raise click.UsageError("write it as: msctx launch FILE -- SCRIPT [ARG]...")
    if (overrides or ignore) and not file:
        raise click.UsageError("--set and --ignore need a FILE")
    terminal = Terminal()
    table = read_rank_table(rank_table) if rank_table else None
    facts = {"mindspore": mindspore_release(), "on_its_host": not dry_run}
    job = common.checked_job(read_config(file, overrides), world_size, ignore, **facts) if file else None
    if file and job and table and not world_size and job.world_size == 1:  # the config implies no size
        job = common.checked_job(read_config(file, overrides), table.size, ignore, **facts)
    cluster = make_cluster(job.world_size if job else world_size or 1, table, **hosts)
    ranks = cluster.ranks_of(cluster.node_rank)
    if tail is not None and tail not in ranks:
        raise click.BadParameter(f"this host has ranks {ranks[0]} to {ranks[-1]}", param_hint="--tail")
    if hosts["master_port"] not in (None, cluster.master_port):
        terminal.say(f"port {hosts['master_port']} is in use: taking {cluster.master_port}")
    if not skip_host_checks:
        refuse_unfit_host(job, cluster, dry_run=dry_run)
    run = prepare(
        job, cluster, script, flags=flags, log_dir=log_dir, timeout=timeout, rank_table=rank_table, dry_run=dry_run
    )

    if dry_run and format == "json":
        common.echo_json({"command": run.command_line(), "environment": run.variables(os.environ)})
    elif dry_run:
        click.echo(shlex.join(run.command_line()))
    else:
        terminal.say(f"starting {len(ranks)} of {common.plural(cluster.workers, 'rank')}; logs are in {run.folder}")
        outcome = supervise(run, ranks[0] if tail is None else tail, progress=terminal.say, output=terminal.output)
        if outcome.status:
            terminal.error(outcome.headline, [*outcome.details, *([f"log: {outcome.log}"] if outcome.log else [])])
        raise SystemExit(outcome.status)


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
