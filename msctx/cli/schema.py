import click

from msctx.cli import common
from msctx.config.json_schema import json_schema


@click.command()
def schema() -> None:
    """Print a JSON Schema, for completion in editors."""
    common.echo_json(json_schema())
