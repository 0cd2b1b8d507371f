from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.evidence import number_lines
from msctx.cli.progress import working
from msctx.diagnostics import plural
from msctx.export.options import DTYPES


@click.command()
@click.argument("config", metavar="FILE", type=click.Path(path_type=Path))
@click.option(
    "--output", type=click.Path(file_okay=False, path_type=Path), required=True, metavar="DIR", help="The new folder."
)
@click.option("--step", type=common.whole(1), metavar="N", help="The save to take.  [default: the last whole one]")
@click.option("--adapter", is_flag=True, help="Write a LoRA as peft's folder, and do not merge it.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), help="The weights' type.  [default: the base model's]")
@click.option(
    "--model",
    "model_dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The base model's folder, where the config does not name it.",
)
@click.option("--prove/--no-prove", default=True, help="Compare the logits with MindFormers'.  [default: prove]")
@common.force_option
@common.config_options()
def export(format: str, **options: Any) -> None:
    """Turn a job's save into a Hugging Face folder.

    FILE is the job's config. It needs no device.
    """
    with working() as terminal:
        result = api.export(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
        return
    lines = [f"from {result.save}", *result.changes]
    lines += number_lines(result.numbers) if result.numbers else [f"the logits are unproven: {result.unproven}"]
    heading = f"wrote {result.output}: step {result.step:,}, {plural(result.tensors, 'tensor')} in {result.dtype}"
    common.echo_lines([heading, *(f"  {line}" for line in lines)])
