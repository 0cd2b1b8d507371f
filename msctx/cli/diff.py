from collections.abc import Sequence
from typing import Any

import click

from msctx import api
from msctx.authoring.facts import Difference
from msctx.cli import common
from msctx.diagnostics import printable, to_yaml

_WIDEST_VALUE = 40


@click.command()
@click.argument("first", shell_complete=common.complete_path, metavar="FILE")
@click.argument("second", shell_complete=common.complete_path, metavar="FILE")
@common.config_options()
def diff(format: str, **options: Any) -> None:
    """Compare two jobs as they would run.

    Bases, aliases, defaults and dialects make no difference. What follows is compared too, such as the global batch,
    the memory and the step time.
    """
    result = api.diff(**options)
    if format == "json":
        common.echo_json(result.to_dict())
    elif result.changes:
        echo_changes(result.changes)
    else:
        click.echo("the two jobs are the same")


def echo_changes(changes: Sequence[Difference]) -> None:
    """A long value stands below the table, which would otherwise be too wide to read."""
    rows = [[printable(each.name), _shown(each.before), _shown(each.after)] for each in changes]
    long = [row for row in rows if max(map(len, row[1:])) > _WIDEST_VALUE]
    common.print_table(["", "before", "after"], (row for row in rows if row not in long))
    for name, before, after in long:
        click.echo(f"{name}\n  before: {before}\n  after:  {after}")


def _shown(value: object) -> str:
    return "-" if value is None else printable(to_yaml(value))
