from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.progress import Terminal


@click.command(cls=common.CommandWithScript)
@click.argument(
    "file", required=False, shell_complete=common.complete_path, metavar="[FILE | -- run_mindformer.py ARG...]"
)
@common.config_options()
@common.ignore_option
@click.option("--nodes", type=common.whole(1), metavar="N", help="Hosts in the job.")
def doctor(format: str, **options: Any) -> None:
    """Check this host, and print what a bug report needs.

    With a config, it also checks that this host has the job's devices and files.
    """
    result = api.doctor(progress=Terminal(), **options)
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        names = "/".join(dict.fromkeys(device.name for device in result.devices))
        rows = [(name, version or "not found") for name, version in result.versions.items()]
        common.print_table(("component", "version"), [*rows, ("devices", f"{len(result.devices)} {names}")])
        click.echo()
        common.echo_lines(f"warning: {each}" for each in result.warnings)
        common.echo_lines(f"problem: {each}" for each in result.problems)
        if not result.problems:
            click.echo("no problems found")
    raise SystemExit(1 if result.problems else 0)
