import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from msctx.cli import common
from msctx.cli.target import read_target, warn_unless_it_gets_the_config
from msctx.config.loading import with_own_settings
from msctx.diagnostics import ConfigError, printable
from msctx.files import run_folder
from msctx.host.versions import mindspore_release
from msctx.layout.job import Job
from msctx.processes import Interrupted
from msctx.rehearsal import runner
from msctx.rehearsal.quick import cut
from msctx.rehearsal.runner import Rehearsal, Result
from msctx.rehearsal.standin import cache_folder
from msctx.rules import RULES, check_job
from msctx.sizing.cluster import memory_cap_mib

_SLICE_ROWS = 16
_OPTIMIZER_STATE = re.compile(r"(adam_[mv]|accu_grads|moments?\d?|accum|exp_avg\w*)\.")


@click.command(cls=common.CommandWithScript)
@click.argument("file", required=False, shell_complete=common.complete_path, metavar="FILE [-- SCRIPT [ARG]...]")
@click.option(
    "--rank",
    "ranks",
    type=common.whole(0),
    multiple=True,
    metavar="R",
    help="The rank to compile; repeatable.  [default: one of the first pipeline stage and one of the last]",
)
@click.option("--memory", is_flag=True, help="Plan memory too, and report the peak.")
@click.option("--quick", is_flag=True, help="Keep only one layer of each kind in each stage and VPP chunk.")
@common.register_option
@common.keep_builder_option
@common.config_options()
@common.device_option
@common.ignore_option
@click.option("--no-check", is_flag=True, help="Skip the rules of `msctx check`.")
@click.option(
    "--steps", type=common.whole(1), default=2, show_default=True, metavar="N", help="Stop after this many steps."
)
@click.option(
    "--timeout",
    type=common.SECONDS,
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="Time limit for each rank.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Folder for the logs.  [default: under ~/.cache/msctx]",
)
def rehearse(
    file: str | None,
    script: tuple[str, ...],
    ranks: tuple[int, ...],
    memory: bool,
    quick: bool,
    register_paths: tuple[str, ...],
    keep_builder: bool,
    overrides: dict[str, Any],
    world_size: int | None,
    format: str,
    device: str | None,
    ignore: tuple[str, ...],
    no_check: bool,
    steps: int,
    timeout: float,
    output: Path | None,
) -> None:
    """Compile ranks of the job, with no Ascend device.

    It runs SCRIPT, or else MindFormers' trainer, in MindSpore's dry run. If the config's data is not on this
    machine, the data is made up. With run_mindformer.py as SCRIPT, leave FILE out.
    """
    if quick and memory:
        raise click.UsageError(
            "--quick removes layers, so the memory would be wrong; give only one of --quick and --memory"
        )
    ignore += ("unknown-key", *RULES) if no_check else ("missing-path",)
    try:
        target = read_target(file, script, overrides, runs=True)
        warn_unless_it_gets_the_config(target, script)
        facts = {"uses_every_section": not script, "mindspore": mindspore_release(), **target.facts}
        facts["sources"] = (*register_paths, *facts["sources"])
        job = common.checked_job(with_own_settings(target.config, device=device), world_size, ignore, **facts)
    except ConfigError as error:
        click.get_current_context().meta["json"] = {
            "ranks": [asdict(Result(r, False, str(error))) for r in ranks or [0]]
        }
        raise
    if any(rank >= job.world_size for rank in ranks):
        raise click.BadParameter(f"the job has ranks 0 to {job.world_size - 1}", param_hint="--rank")
    cuts: dict[str, Any] = {}
    if quick:
        cuts, remark = cut(job)
        click.echo(remark, err=True)
    results = run_rehearsal(
        job.with_values(cuts),
        ranks,
        output,
        script=script,
        command=target.command,
        memory=memory,
        steps=steps,
        time_limit=timeout,
        is_cut=bool(cuts),
        keep_builder=keep_builder,
    )
    if format == "json":
        common.echo_json({"ranks": [asdict(result) for result in results]})
    else:
        for result in results:
            _echo_result(result, job)
    raise SystemExit(0 if all(result.passed for result in results) else 1)


def run_rehearsal(job: Job, ranks: tuple[int, ...] = (), output: Path | None = None, **options: Any) -> list[Result]:
    for missing in (each for each in check_job(job).diagnostics if each.code == "missing-file"):
        click.echo(f"rehearsing without `{missing.key}`", err=True)
        job = job.with_values(missing.fix)
    parent = Path(os.path.realpath(output or cache_folder() / "rehearsals"))  # MindSpore refuses `..` in a path
    rehearsal = Rehearsal(job, run_folder(parent), **options)
    try:
        with _progress() as progress:
            return runner.rehearse(rehearsal, list(dict.fromkeys(ranks)) or runner.default_ranks(job), progress)
    except Interrupted as stop:
        click.echo(f"{stop.signal.name} stopped the rehearsal; its logs are in {rehearsal.folder}", err=True)
        raise SystemExit(128 + stop.signal) from None


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal; in a pipe, a line for each new state."""
    console, started = Console(stderr=True), time.monotonic()
    seen: set[str] = set()

    def show(text: str) -> None:
        line = f"{time.monotonic() - started:4.0f} s  {text}"
        if console.is_terminal:
            spinner.update(line)
        elif text not in seen:
            seen.add(text)
            click.echo(line, err=True)

    with console.status("") as spinner:
        yield show


def _echo_result(result: Result, job: Job) -> None:
    verdict = "passed" if result.passed else "crashed" if result.crashed else "failed"
    stage = f" (stage {job.mesh.index('pp', result.rank)})" if job.mesh.pp > 1 else ""
    heading = f"rank {result.rank} of {job.world_size}{stage} {verdict} in {result.seconds:.0f} s"
    click.secho(f"\n{heading}", fg="green" if result.passed else "red", bold=True)
    lines = (result.error or "").splitlines()
    if result.key:
        lines.append(f"--> {result.key} ({job.config.origin(result.key)})")
    if result.source:
        lines.append(f"--> {result.source}")
    lines += [f"help: {result.help}"] if result.help else []
    if result.passed and not result.graphs:
        lines.append("no graph was compiled, so this shows only that the script ran")
    if result.note:
        lines.append(result.note)
    lines += [f"real: {', '.join(result.real)}"] if result.real else []
    lines += [f"not real: {part}, because {reason}" for part, reason in result.made_up.items()]
    if result.peak_mib is not None:
        cap = memory_cap_mib(job)
        lines.append(f"peak: {result.peak_mib:,} MiB, {result.reserved_mib:,} MiB with fragments, of {cap:,.0f} MiB")
    lines += [f"{name}: {path}" for name, path in (("strategy", result.strategy_file), ("log", result.log)) if path]
    for line in lines:
        click.echo(f"  {printable(line)}")
    _echo_slices(result)


def _echo_slices(result: Result) -> None:
    """Layers that are sliced alike share a row. The JSON has every parameter."""
    rows = Counter(
        (re.sub(r"\.\d+\.", ".*.", name), " x ".join(map(str, whole)), " x ".join(map(str, local)))
        for name, (whole, local) in result.slices.items()
        if whole != local and not _OPTIMIZER_STATE.match(name)
    )
    if rows:
        click.echo()
        shown = [(name, count, whole, local) for (name, whole, local), count in rows.items()]
        rest = [(f"and {len(shown) - _SLICE_ROWS} more", "", "", "")] if shown[_SLICE_ROWS:] else []
        common.print_table(("sliced parameter", ">count", ">whole", ">on this rank"), shown[:_SLICE_ROWS] + rest)
