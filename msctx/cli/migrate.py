from collections import defaultdict
from typing import Any

import click

from msctx import api
from msctx.authoring.migration import TARGETS
from msctx.cli import common
from msctx.cli.diff import echo_changes
from msctx.diagnostics import plural, printable


@click.command()
@click.argument("file", shell_complete=common.complete_path)
@click.option("--to", type=click.Choice(TARGETS), required=True, help="The kind of config to write.")
@click.option("--output", required=True, metavar="FILE", help="The config to write.")
@common.force_option
@common.config_options()
def migrate(format: str, **options: Any) -> None:
    """Write the same job for mcore, or for MindFormers 2's PyNative trainer.

    It lists what changes, and each key that has no counterpart.
    """
    result = api.migrate(**options)
    if format == "json":
        common.echo_json(result.to_dict())
        return
    click.echo(printable(f"wrote {result.output}, for {plural(result.world_size, 'rank')}") + "\n")
    echo_changes(result.changes)
    keys = defaultdict(list)
    for key, reason in result.dropped.items():
        keys[reason].append(key)
    for reason, its_keys in keys.items():
        click.echo(f"dropped: {printable(reason)}\n  {printable(', '.join(its_keys))}")
    click.echo("".join(f"\n{printable(note)}\n" for note in result.notes))
    common.echo_diagnostics(result.diagnostics)
