from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnostics import plural, printable
from msctx.huggingface.data.options import COLUMN_NAMES
from msctx.huggingface.data.result import PrepareResult


def _columns(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]} has no `=`; write it as in `--map {wrong[0]}=prompt`")
    return dict(pair.rpartition("=")[::2] for pair in pairs)


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    roles = ", ".join(COLUMN_NAMES)
    options = [
        click.option(
            "--map",
            "columns",
            multiple=True,
            callback=_columns,
            metavar="NAME=ROLE",
            help=f"Read the column NAME as one of {roles}; repeatable.",
        ),
        click.option("--drop", multiple=True, metavar="NAME", help="Leave a column unused; repeatable."),
        click.option("--skip-bad", is_flag=True, help="Leave bad records out, and count them."),
        click.option("--skip-long", is_flag=True, help="Go on although many samples are too long."),
        click.option("--trust-remote-code", is_flag=True, help="Run a tokenizer that is a program in the folder."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("model_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("data", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    metavar="FILE",
    help="The .parquet file to write.",
)
@click.option(
    "--seq-length",
    type=common.whole(2, 2**24),
    metavar="N",
    help="Tokens in a row.  [default: 4096, or the model's limit]",
)
@click.option("--pack/--no-pack", default=True, help="Put several samples in a row, or pad each.  [default: pack]")
@data_options
@common.force_option
@common.format_option()
def prepare(format: str, **options: Any) -> None:
    """Turn fine-tuning data into rows of tokens.

    The samples get the model's chat template, and are packed. DATA are files or folders.
    """
    with working() as terminal:
        result = api.prepare(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        echo_prepared(result)


def echo_prepared(result: PrepareResult) -> None:
    rows = f"{plural(result.rows, 'row')} of {result.seq_length:,} tokens"
    counted = result.counted_tokens / result.tokens
    sample = result.sample.replace("\n", "\\n")
    lines = [
        f"wrote {result.output}: {plural(result.samples, 'sample')} in {rows}",
        f"  lengths: {result.median_length:,} tokens at the median, and {result.longest:,} at most",
        f"  {result.padding:.1%} is padding; {counted:.0%} of the rest counts in the loss",
        f"  the first sample, with what counts in [[brackets]]: {sample}",
    ]
    if result.unused_columns:
        lines.append(f"  unused columns: {', '.join(result.unused_columns)}")
    for line in [*lines, *(f"  note: {note}" for note in result.notes)]:
        click.echo(printable(line))
