from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.authoring.search.command import VERIFIED
from msctx.authoring.search.space import DIMENSIONS
from msctx.authoring.search.wording import failure_text, table_of, tight_lines
from msctx.cli import common
from msctx.cli.cluster import cluster_options
from msctx.cli.progress import working
from msctx.diagnostics import printable_lines
from msctx.rehearsal.script_estimate import TIME_IS_UNCOMPARED


@click.command(cls=common.CommandWithScript)
@click.argument("file", shell_complete=common.complete_path, metavar="FILE | MODEL_DIR")
@click.option(
    "--global-batch", type=common.whole(1, 2**24), metavar="B", help="Samples in a step.  [default: the config's]"
)
@common.config_options()
@common.ignore_option
@cluster_options
@click.option(
    "--pin",
    multiple=True,
    metavar="NAME[=VALUE]",
    help=f"Do not search NAME: keep it at VALUE, or at the config's value. NAME is one of {', '.join(DIMENSIONS)}.",
)
@click.option("--top", type=common.whole(1), default=10, show_default=True, metavar="N", help="Layouts to list.")
@click.option(
    "--write",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT",
    help="Save the first layout as a config.",
)
@common.force_option
@click.option("--verify", is_flag=True, help=f"Rehearse the best {VERIFIED}, and drop those that fail.")
@click.option("--probes", metavar="DIR", help="Write a few short jobs, whose step times can go into --measured.")
@click.option(
    "--probe-world-size",
    type=common.whole(1, 4096),
    default=8,
    show_default=True,
    metavar="N",
    help="Ranks in each of those.",
)
def search(format: str, pin: tuple[str, ...], **options: Any) -> None:
    """List the parallel layouts that fit a cluster, best first.

    With `-- train.py ARGS`, it lays out the networks of a script of your own, from a few rehearsals.
    """
    pinned = common.parse_overrides(pair if "=" in pair else f"{pair}=" for pair in pin)
    with working() as terminal:
        result = api.search(pin=pinned, progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    elif isinstance(result, api.ScriptSearchResult):
        _echo_script(result, options["write"])
    else:
        _echo_ranking(result, options["write"])
        common.echo_lines(result.measured)
        if result.next:
            common.echo_lines(["", "run the probes, then search again:", *(f"  {each}" for each in result.next)])
    found = result.candidates if isinstance(result, api.ScriptSearchResult) else result.ranking.candidates
    raise SystemExit(0 if found else 1)


def _echo_script(result: api.ScriptSearchResult, written: Path | None) -> None:
    if not result.candidates:
        miss = result.nearest_miss
        nearest = f"; the smallest is predicted to need {miss.layout.needed / 2**30:.1f}" if miss else ""
        click.echo(
            f"no layout on {result.world_size} devices was shown to fit {result.cap_mib / 1024:.1f} GiB{nearest}"
        )
        return
    about = f"{result.world_size} devices, {result.rehearsals} rehearsals"
    click.secho(f"the best of {result.considered:,} layouts ({about})\n", bold=True)
    rows = []
    for each in result.candidates:
        layout = each.layout
        choices = [
            f"mp {choice.model_parallel}, {choice.state}" + (", recomputed" if choice.recomputes else "")
            for choice in each.networks.values()
        ]
        rows.append([f"{layout.step_seconds:.2f}", f"{layout.needed / 2**30:.1f}", layout.global_batch, *choices])
    names = map(printable_lines, result.candidates[0].networks)
    common.print_table([">step s", ">GiB", ">global batch", *names], rows)
    saving = f"wrote the first to {written}" if written else "--write OUT saves the first as a config"
    lines = ["", "the first has been rehearsed, and the others are predicted", f"note: {TIME_IS_UNCOMPARED}", saving]
    common.echo_lines([*lines, *(f"  {change}" for change in result.changed), *result.measured])


def _echo_ranking(result: api.SearchResult, written: Path | None) -> None:
    ranking = result.ranking
    if not ranking.candidates:
        text = failure_text(ranking, result.smallest_cluster, result.world_size, result.global_batch)
        click.echo(printable_lines(text))
        common.echo_lines(tight_lines(ranking))
        return
    cluster = f"{result.world_size} devices, batch {result.global_batch}"
    click.secho(f"the best of {ranking.considered:,} layouts ({cluster})\n", bold=True)
    common.print_table(*table_of(ranking.candidates))
    if result.equally_fast > 1 and not ranking.candidates[0].estimate.serving:
        tie = f"the first {result.equally_fast} are within the model's error of one another"
        click.echo(f"\n{tie}, so the simplest is first")
    common.echo_lines(tight_lines(ranking))
    if result.comparison:
        click.echo(f"\n{result.comparison}")
    saving = f"wrote the first to {written}" if written else "--write OUT saves the first as a config"
    common.echo_lines(["", saving, *(f"  {change}" for change in result.changed)])
