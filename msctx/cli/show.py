from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.progress import Terminal
from msctx.diagnostics import printable, to_yaml
from msctx.host.cpulist import format_list


@click.command(cls=common.CommandWithScript)
@common.file_or_script
@click.option("--rank", type=common.whole(0), default=0, show_default=True, metavar="R", help="The rank to show.")
@common.config_options()
@common.ignore_option
@common.resume_option
def show(format: str, **options: Any) -> None:
    """Print what build_context will do on one rank."""
    result = api.show(progress=Terminal(), **options)
    if format == "json":
        common.echo_json(result.to_dict())
        return
    plan = result.plan
    job = result.plan.job
    click.secho(
        f"rank {options['rank']} of {job.world_size} ({job.mesh}), started by {plan.process.launcher.value}\n",
        bold=True,
    )
    values = ((key, to_yaml(value), result.origins[key]) for key, value in result.values.items())
    common.print_table(("setting", "value", "from"), values)
    click.echo()
    groups = ((axis, ranks.index(plan.rank), format_list(ranks)) for axis, ranks in result.groups.items())
    common.print_table(("axis", ">index", "group"), groups)
    click.secho("\ncalls, in order", bold=True)
    for number, step in enumerate(plan.steps, 1):
        click.echo(printable(f"{number:2}. {step}"))
    if result.notes:
        click.echo()
        common.echo_diagnostics(result.notes)
