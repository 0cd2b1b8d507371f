from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.authoring.sized_job import STARTER_RELEASES
from msctx.cli import common
from msctx.cli.cluster import measured_option, task_options
from msctx.cli.prepare import data_options, echo_prepared
from msctx.cli.progress import working
from msctx.config.schema.kinds import MAX_RANKS
from msctx.diagnostics import printable


@click.command()
@click.argument("model_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@task_options(required=True)
@click.option("--world-size", type=common.whole(1, MAX_RANKS), required=True, metavar="N", help="Ranks in the job.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    metavar="FILE",
    help="The config to write.",
)
@common.device_option
@measured_option
@click.option(
    "--global-batch",
    type=common.whole(1, 2**24),
    metavar="B",
    help="Sequences in a step.  [default: about 32 samples, or 256 sequences in pre-training]",
)
@click.option(
    "--data",
    multiple=True,
    metavar="PATH",
    help="Data as `prepare` takes it, a file that it wrote, or a corpus in Megatron's format; repeatable.",
)
@click.option("--epochs", type=common.whole(1, 2**16), metavar="N", help="Passes over the data.  [default: 1]")
@data_options
@common.set_option
@click.option(
    "--mindformers",
    type=click.Choice(STARTER_RELEASES),
    help="The release that will run the job.  [default: the installed one, else 1.9]",
)
@click.option("--graph-mode", is_flag=True, help="Pretrain in graph mode, although MindFormers 2 has a PyNative class.")
@common.force_option
@common.format_option()
def init(format: str, **options: Any) -> None:
    """Write a config for a Hugging Face model folder.

    It gets the fastest parallel layout that fits the devices.
    """
    with working() as terminal:
        result = api.init(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
        return
    if result.data:
        echo_prepared(result.data)
    estimate = result.best.estimate
    click.echo(printable(f"wrote {result.output}: {result.best.layout.mesh}"))
    common.echo_lines(f"  {choice}" for choice in result.choices)
    if result.left_out:
        keys = ", ".join(result.left_out)
        click.echo(printable(f"left out, since MindFormers has no use for these keys of config.json: {keys}"))
    common.echo_lines(result.measured)
    click.echo(f"a rank needs about {estimate.needed_mib / 1024:.1f} of {estimate.cap_mib / 1024:.1f} GiB\n")
    common.echo_diagnostics(result.diagnostics)
    click.echo("\n  ".join(map(printable, ["next:", *result.next])))
