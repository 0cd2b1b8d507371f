import os
import shlex
from pathlib import Path

import click

from msctx import rules
from msctx.cli import common
from msctx.cli.cluster import starter_of, task_options
from msctx.cli.progress import working
from msctx.cli.search import failure_text
from msctx.config.commented import commented_text
from msctx.config.loading import cluster_values
from msctx.config.text import load
from msctx.diagnostics import MsctxError, printable, raise_errors
from msctx.files import write_text
from msctx.layout.mesh import divisors
from msctx.schema.kinds import MAX_RANKS
from msctx.schema.releases import MINDFORMERS_RELEASES
from msctx.search.start import best_layouts, fewest_devices, start
from msctx.sizing.cluster import DEFAULT_DEVICE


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
@click.option(
    "--global-batch",
    type=common.whole(1, 2**24),
    metavar="B",
    help="Samples in a step.  [default: 32, or 256 in pre-training]",
)
@click.option("--data", metavar="PATH", help="A JSON file in Alpaca's format, or a corpus in Megatron's.")
@click.option(
    "--mindformers",
    type=click.Choice(MINDFORMERS_RELEASES[MINDFORMERS_RELEASES.index("1.6") :]),
    help="The release that will run the job.  [default: the installed one, else 1.9]",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@common.format_option()
def init(
    model_dir: Path,
    task: str,
    seq_length: int | None,
    world_size: int,
    output: Path,
    device: str | None,
    global_batch: int | None,
    data: str | None,
    mindformers: str | None,
    force: bool,
    format: str,
) -> None:
    """Write a config for a Hugging Face model folder.

    It gets the fastest parallel layout that fits the devices.
    """
    if task == "predict" and (data or global_batch):
        raise click.UsageError("--data and --global-batch are for training; a prediction takes neither")
    if os.path.lexists(output) and not force:
        raise MsctxError(f"{output} exists; name another file, or replace it with --force")
    starter, device = starter_of(model_dir, task, seq_length, data, mindformers), device or DEFAULT_DEVICE
    with common.naming_missing_values(), working("searching for a layout"):
        begun = start(starter, world_size, global_batch, cluster_values({"device": device}))
    if task == "predict" and not begun.ranking.candidates and not begun.ranking.nearest_miss:
        sizes = [size for size in divisors(begun.space.shape.heads) if best_layouts(begun.space, size, 1).candidates]
        advice = f"; use a --world-size of {' or '.join(map(str, sizes))}" if sizes else ""
        raise MsctxError(f"this model cannot be split over {world_size} devices for a prediction{advice}")
    if not begun.ranking.candidates:
        smallest = fewest_devices(begun.space, world_size) if begun.ranking.nearest_miss else None
        raise MsctxError(failure_text(begun.ranking, smallest, world_size, begun.space.global_batch))
    text = commented_text(begun.tree, f"For MindFormers {starter.release.name}: {task} on {world_size} x {device}.")
    report = rules.check(load(text), world_size=world_size, mindformers=starter.release.name)
    raise_errors(report.diagnostics)
    write_text(output, text)

    best, name = begun.ranking.candidates[0], shlex.quote(str(output))
    script = f"run_mindformer.py --config {name}" + " --predict_data Hello" * (task == "predict")
    commands = [f"msctx check {name}", f"msctx rehearse {name} --quick", f"msctx launch -- {script}"]
    if format == "json":
        found = [each.to_json() for each in report.diagnostics]
        common.echo_json({"output": str(output), "set": best.settings, "diagnostics": found, "next": commands})
        return
    click.echo(printable(f"wrote {output}: {best.layout.mesh}"))
    click.echo(f"a rank needs about {best.estimate.needed_mib / 1024:.1f} of {best.estimate.cap_mib / 1024:.1f} GiB\n")
    common.echo_diagnostics(rules.check(output, world_size=world_size, mindformers=starter.release.name).diagnostics)
    click.echo("\n  ".join(map(printable, ["next:", *commands])))
