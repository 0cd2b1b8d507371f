import os
from collections.abc import Iterator
from typing import Any

import click

from msctx.cli import common
from msctx.cli.target import read_target
from msctx.config.tree import leaves
from msctx.diagnostics import printable, spell
from msctx.host.cpulist import format_list
from msctx.host.process import forecast_process
from msctx.layout.mesh import AXES
from msctx.plan import Plan, make_plan
from msctx.rules import check_job


@click.command(cls=common.CommandWithScript)
@common.file_or_script
@click.option("--rank", type=common.whole(0), default=0, show_default=True, metavar="R", help="The rank to show.")
@common.config_options()
@common.ignore_option
def show(
    file: str | None,
    script: tuple[str, ...],
    rank: int,
    overrides: dict[str, Any],
    world_size: int | None,
    format: str,
    ignore: tuple[str, ...],
) -> None:
    """Print what build_context will do on one rank."""
    target = read_target(file, script, overrides)
    job = common.checked_job(target.config, world_size, ignore, **target.facts)
    if rank >= job.world_size:
        raise click.BadParameter(f"the job has ranks 0 to {job.world_size - 1}", param_hint="--rank")
    process = forecast_process(os.environ, rank, job.world_size, launched=job.parallelism.enabled.value)
    plan = make_plan(job, process, os.environ)
    notes = [*(each for each in check_job(job).diagnostics if each.severity == "note"), *plan.notes]
    groups = {axis: job.mesh.group(axis, plan.rank) for axis in AXES}
    origins = dict(_origins(plan))
    if format == "json":
        values = {"context": plan.context, "auto_parallel": plan.auto_parallel, "origins": origins}
        steps = {
            "steps": [step.to_json() for step in plan.steps],
            "notes": [note.to_json() for note in notes],
        }
        common.echo_json({"rank": rank, "world_size": job.world_size, **values, "groups": groups, **steps})
        return
    click.secho(f"rank {rank} of {job.world_size} ({job.mesh}), started by {process.launcher.value}\n", bold=True)
    final = leaves({"context": plan.context, "parallel": plan.auto_parallel})
    common.print_table(("setting", "value", "from"), ((key, spell(value), origins[key]) for key, value in final))
    click.echo()
    rows = ((axis, ranks.index(plan.rank), format_list(ranks)) for axis, ranks in groups.items())
    common.print_table(("axis", ">index", "group"), rows)
    click.secho("\ncalls, in order", bold=True)
    for number, step in enumerate(plan.steps, 1):
        click.echo(printable(f"{number:2}. {step}"))
    if notes:
        click.echo()
        common.echo_diagnostics(notes)


def _origins(plan: Plan) -> Iterator[tuple[str, str]]:
    config = plan.job.config
    for key, value in leaves({"context": plan.context, "parallel": plan.auto_parallel}):
        yield key, str(config.origin(key)) if config[key] == value else "derived"
