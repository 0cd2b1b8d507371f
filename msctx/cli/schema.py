import click

from msctx import api
from msctx.cli import common


@click.command()
def schema() -> None:
    """Print a JSON Schema, for completion in editors."""
    common.echo_json(api.schema().to_dict())
