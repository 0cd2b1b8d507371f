from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.cluster import cluster_options
from msctx.cli.progress import working
from msctx.config import Config, read_config
from msctx.config.loading import with_own_settings
from msctx.config.writing import write_config
from msctx.diagnostics import MsctxError, printable
from msctx.layout.job import Job
from msctx.layout.mesh import AXES
from msctx.rules.engine import raise_reading_errors
from msctx.search.comparison import compared_with_own
from msctx.search.ranking import Candidate, Ranking
from msctx.search.space import DIMENSIONS, Space, searched_settings
from msctx.search.start import best_layouts, fewest_devices
from msctx.sizing.memory import MIB
from msctx.tables import format_table

_VERIFIED = 3


@click.command()
@click.argument("file", shell_complete=common.complete_path, metavar="FILE | MODEL_DIR")
@click.option(
    "--global-batch", type=common.whole(1, 2**24), metavar="B", help="Samples in a step.  [default: the config's]"
)
@common.config_options()
@common.ignore_option
@cluster_options
@click.option(
    "--fix",
    multiple=True,
    metavar="NAME[=VALUE]",
    help=f"Do not search NAME: keep it at VALUE, or at the config's value. NAME is one of {', '.join(DIMENSIONS)}.",
)
@click.option("--top", type=common.whole(1), default=10, show_default=True, metavar="N", help="Layouts to list.")
@click.option(
    "--write",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Save the fastest layout as a config.",
)
@click.option("--verify", is_flag=True, help=f"Rehearse the best {_VERIFIED}, and drop those that fail.")
def search(
    file: str | Config,
    overrides: dict[str, Any],
    world_size: int | None,
    global_batch: int | None,
    format: str,
    ignore: tuple[str, ...],
    fix: tuple[str, ...],
    top: int,
    write: Path | None,
    verify: bool,
) -> None:
    """List the parallel layouts that fit a cluster, fastest first."""
    names = {pair.partition("=")[0]: pair.partition("=")[2] for pair in fix}
    if unknown := [name for name in names if name not in DIMENSIONS]:
        raise click.BadParameter(f"{unknown[0]} is not one of {', '.join(DIMENSIONS)}", param_hint="--fix")
    if write and isinstance(file, Config):
        raise click.UsageError("--write changes a copy of a config; for a model folder, use `msctx init`")
    config = with_own_settings(read_config(file), ignore=common.rule_names(ignore))
    written = Job(config)
    # Holding a dimension changes the layout, never the job that is laid out.
    layout_keys = {setting.key for setting in searched_settings(written) if setting.state != "unusable"}
    original = written.with_values({key: value for key, value in overrides.items() if key not in layout_keys})
    world_size = world_size or original.world_size
    held = {DIMENSIONS[name](written).key: value for name, value in names.items()}
    overrides |= common.parse_overrides(f"{key}={value}" for key, value in held.items() if value)
    job = written.with_values(overrides)
    raise_reading_errors(job)
    if job.dialect.derives_dp:
        raise MsctxError("search does not lay out MindFormers 2's PyNative files; `msctx estimate` sizes one layout")
    space = Space.of(job, global_batch or original.global_batch, [*overrides, *held])
    with working("searching"):
        ranking = best_layouts(space, world_size, top)
        smallest = fewest_devices(space, world_size) if ranking.nearest_miss else None
    if verify and ranking.candidates:
        ranking = _verified(ranking)
    is_comparable = ranking.candidates and isinstance(file, str)
    comparison = compared_with_own(original, ranking.candidates[0]) if is_comparable else None
    changes = []
    if write and ranking.candidates and isinstance(file, str):
        changes = write_config(Path(file), write, overrides | ranking.candidates[0].settings)

    if format == "json":
        others = {"nearest_miss": ranking.nearest_miss, "smallest_cluster": smallest}
        candidates = [_as_json(candidate) for candidate in ranking.candidates]
        extras: dict[str, Any] = {name: each and _as_json(each) for name, each in others.items()}
        extras |= {"error": ranking.refusal, "comparison": comparison, "changed": [vars(change) for change in changes]}
        common.echo_json({"considered": ranking.considered, "candidates": candidates, **extras})
    elif ranking.candidates:
        click.secho(
            f"the best of {ranking.considered:,} layouts ({world_size} devices, batch {space.global_batch})\n",
            bold=True,
        )
        common.print_table(*_table(ranking.candidates))
        if comparison:
            click.echo(f"\n{comparison}")
        click.echo(f"\nwrote the first to {write}" if write else "\n--write OUT saves the first as a config")
        for change in changes:
            click.echo(printable(f"  {change}"))
    else:
        click.echo(failure_text(ranking, smallest, world_size, space.global_batch))
    raise SystemExit(0 if ranking.candidates else 1)


def _verified(ranking: Ranking) -> Ranking:
    from msctx.cli.rehearse import run_rehearsal

    passed = []
    for number, candidate in enumerate(ranking.candidates[:_VERIFIED], 1):
        click.echo(f"rehearsing layout {number} ({candidate.layout.mesh})", err=True)
        failures = [
            result for result in run_rehearsal(candidate.job, memory=candidate.job.task.trains) if not result.passed
        ]
        for failure in failures[:1]:
            click.echo(f"dropped: {failure.error}\nlog: {failure.log}", err=True)
        passed += [] if failures else [candidate]
    return replace(ranking, candidates=passed, refusal=None if passed else "the best layouts failed their rehearsal")


def _as_json(candidate: Candidate) -> dict[str, Any]:
    result = candidate.estimate
    return {
        "set": candidate.settings,
        "peak_mib": round(max(memory.peak for memory in result.memories) / MIB),
        "needed_mib": round(result.needed_mib),
        "most_mib": round(result.most_mib),
        "compared_with_dry_run": result.is_compared,
        "step_seconds": result.time.total,
        "world_size": candidate.job.world_size,
    }


def _table(candidates: list[Candidate]) -> tuple[list[str], list[list[object]]]:
    rows = [_row(candidate) for candidate in candidates]
    return [f">{header}" for header in rows[0]], [list(row.values()) for row in rows]


def _row(candidate: Candidate) -> dict[str, object]:
    layout, mesh, result = candidate.layout, candidate.layout.mesh, candidate.estimate
    memory = {"GiB": f"{result.needed_mib / 1024:.1f}"}
    if serving := result.serving:
        degrees = {axis: mesh.degree(axis) for axis in ("dp", "mp", "ep")}
        return {
            "token ms": f"{result.time.total * 1000:.1f}",
            **memory,
            **degrees,
            "requests": serving.requests_that_fit,
        }
    recomputed = sum(stage.recomputed for stage in result.stages)
    return {
        "step s": f"{result.time.total:.2f}",
        **memory,
        **{axis: mesh.degree(axis) for axis in AXES},
        "vpp": layout.interleave,
        "micro batches": f"{layout.micro_batches} x {layout.micro_batch_size}",
        "optimizer": f"level{layout.optimizer_level}" if layout.optimizer_level else "-",
        "recomputed": f"{recomputed}/{result.shape.layers}" if recomputed else "-",
    }


def failure_text(ranking: Ranking, smallest: Candidate | None, world_size: int, global_batch: int) -> str:
    if ranking.refusal:
        return f"no layout can be used:\n\n{ranking.refusal}"
    if not (miss := ranking.nearest_miss):
        advice = "change one of them, or give `search` fewer --fix and --set"
        return f"no layout has {world_size} devices and a batch of {global_batch}: {advice}"
    needed, cap = miss.estimate.most_mib / 1024, miss.estimate.cap_mib / 1024
    parts = [f"nothing fits on {world_size} devices. The closest layout needs up to {needed:.1f} of {cap:.4g} GiB:"]
    parts.append(format_table(*_table([miss]), 1000))
    if smallest:
        parts.append(f"the smallest cluster that fits has {smallest.job.world_size} devices:")
        parts.append(format_table(*_table([smallest]), 1000))
    else:
        parts.append(f"no larger cluster fits either, with a batch of {global_batch}")
    return "\n\n".join(parts)
