import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.evidence import echo_evidence
from msctx.cli.progress import working
from msctx.diagnostics import ConfigError, printable
from msctx.job import Job
from msctx.job.weights import COUNTER, OPTIMIZER_STATE
from msctx.rehearsal.result import RankResult
from msctx.sizing.cluster import memory_cap_mib

_SLICE_ROWS = 16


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
@click.option(
    "--build-only", is_flag=True, help="Stop before the compile: build the model, the data and the optimizer, and load."
)
@click.option("--memory", is_flag=True, help="Plan memory too, and report the peak.")
@click.option("--quick", is_flag=True, help="Keep only one layer of each kind in each stage and VPP chunk.")
@common.register_option
@common.keep_builder_option
@common.config_options()
@common.device_option
@common.ignore_option
@common.resume_option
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
def rehearse(format: str, **options: Any) -> None:
    """Build and compile ranks of the job, with no Ascend device.

    It runs SCRIPT, or else MindFormers' trainer, in MindSpore's dry run, and shows the weights, the data and the
    model that the trainer got. If the config's data is not on this machine, the data is made up.
    With run_mindformer.py as SCRIPT, leave FILE out.
    """
    try:
        with working() as terminal:
            result = api.rehearse(progress=terminal, **options)
    except ConfigError as error:
        refused = [asdict(RankResult(rank, False, str(error))) for rank in options["ranks"] or [0]]
        click.get_current_context().meta["json"] = {"ranks": refused}
        raise
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        for rank in result.ranks:
            _echo_result(rank, result.job, compiles=not result.build_only)
        echo_evidence(result)
    raise SystemExit(0 if result.passed else 1)


def _echo_result(result: RankResult, job: Job, *, compiles: bool) -> None:
    failure = "crashed" if result.crashed else "failed"
    verdict = "passed" if result.passed else failure
    stage = f" (stage {job.mesh.index('pp', result.rank)})" if job.mesh.pp > 1 else ""
    heading = f"rank {result.rank} of {job.world_size}{stage} {verdict} in {result.seconds:.0f} s"
    click.secho(f"\n{heading}", fg="green" if result.passed else "red", bold=True)
    lines = (result.error or "").splitlines()
    if result.key:
        lines.append(f"--> {result.key} ({job.config.origin(result.key)})")
    if result.source:
        lines.append(f"--> {result.source}")
    if result.help:
        lines.append(f"help: {result.help}")
    if result.passed and compiles and not result.graphs and not result.real:
        lines.append("no graph was compiled, so this shows only that the script ran")
    if result.note:
        lines.append(result.note)
    if result.real:
        lines.append(f"real: {', '.join(result.real)}")
    lines += [f"not real: {part}, because {reason}" for part, reason in result.made_up.items()]
    if result.peak_mib is not None:
        lines.append(f"peak: {result.peak_mib:,} MiB, and {result.reserved_mib:,} MiB with fragmentation")
        lines.append(
            f"needs: {result.needed_mib:,} MiB with the optimizer's moments, of {memory_cap_mib(job):,.0f} MiB"
        )
    lines += [f"{name}: {path}" for name, path in (("strategy", result.strategy_file), ("log", result.log)) if path]
    for line in lines:
        click.echo(f"  {printable(line)}")
    _echo_slices(result)


def _echo_slices(result: RankResult) -> None:
    """Layers that are sliced alike share a row. The JSON has every parameter."""
    rows = Counter(
        (re.sub(r"\.\d+\.", ".*.", name), " x ".join(map(str, whole)), " x ".join(map(str, local)))
        for name, (whole, local) in result.slices.items()
        if whole != local and not OPTIMIZER_STATE.search(name) and not COUNTER.search(name)
    )
    if rows:
        click.echo()
        shown = [(name, count, whole, local) for (name, whole, local), count in rows.items()]
        rest = [(f"and {len(shown) - _SLICE_ROWS} more", "", "", "")] if shown[_SLICE_ROWS:] else []
        common.print_table(("sliced parameter", ">count", ">whole", ">on this rank"), shown[:_SLICE_ROWS] + rest)
