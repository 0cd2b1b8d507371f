from dataclasses import asdict
from shutil import get_terminal_size
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.cluster import cluster_options
from msctx.cli.progress import working
from msctx.diagnostics import plural, printable
from msctx.job import Job
from msctx.sizing import estimate as sizing

_OF_TRAINING = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A"}
_COLOURS = {"fits": "green", "tight": "yellow", "too large": "red"}
_OF_PREDICTION = {"weights": "W", "cache": "C", "activations": "A"}


@click.command(cls=common.CommandWithScript)
@common.file_or_script
@common.config_options()
@common.ignore_option
@cluster_options
@click.option("--global-batch", type=common.whole(1, 2**24), metavar="B", help="For a model folder: samples in a step.")
def estimate(format: str, **options: Any) -> None:
    """Estimate each stage's memory, and the time of a step.

    FILE is a config, or the folder of a Hugging Face model. With `-- train.py ARGS`, it rehearses a script of
    your own, and sizes each of its networks. The exit status is 1 if the job is too large.
    """
    with working() as terminal:
        result = api.estimate(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    elif isinstance(result, api.ScriptEstimateResult):
        _echo_script(result)
    else:
        _echo(result.job, result.estimate, result.stages)
        common.echo_lines(result.measured)
    raise SystemExit(0 if result.fits else 1)


def _gib(mib: float) -> str:
    return f"{mib / 1024:.1f}"


def _echo(job: Job, result: sizing.Estimate, stages: list[dict[str, int]]) -> None:
    size = f"{result.shape.parameters / 1e9:.2f}B parameters"
    click.secho(f"{size} on {job.world_size} x {result.cluster.device} ({job.mesh})\n", bold=True)
    parts = _OF_PREDICTION if result.serving else _OF_TRAINING
    columns = [*parts, "needed"] if result.serving else [*parts, "peak", "needed"]
    rows = ([stage["stage"], stage["layers"], *(_gib(stage[f"{name}_mib"]) for name in columns)] for stage in stages)
    common.print_table([">stage", ">layers", *(f">{name}" for name in columns)], rows)
    click.echo()
    _echo_bars(result, stages, parts)

    span = f"between {_gib(result.least_mib)} and {_gib(result.most_mib)}"
    click.secho(result.verdict, fg=_COLOURS[result.verdict], bold=True, nl=False)
    click.echo(f": it needs about {_gib(result.needed_mib)} GiB ({span}), and the cap is {_gib(result.cap_mib)}")
    have = "have" if result.is_compared else "have not"
    click.echo(f"estimates of this kind {have} been compared with the dry run")
    for assumption in result.assumptions:
        click.echo(printable(f"note: {assumption}"))
    if serving := result.serving:
        click.echo(
            f"the KV cache holds {serving.cache_tokens:,} tokens; {serving.tokens_that_fit:,} would fit, "
            f"or {plural(serving.requests_that_fit, 'request')} of {result.shape.sequence:,}"
        )
        click.echo(f"a token takes at least {result.time.total * 1000:.1f} ms")
        return
    time = result.time
    tokens = job.global_batch * result.shape.sequence / job.world_size
    seconds = ", ".join(f"{name} {each:.2f}" for name, each in asdict(time).items())
    click.echo(f"step: about {time.total:.2f} s ({seconds}), or {tokens / time.total:,.0f} tokens/s per device")


def _echo_script(result: api.ScriptEstimateResult) -> None:
    job = result.job
    click.secho(f"rank 0 of {job.world_size} x {result.cluster.device} ({job.mesh}); sizes are in GiB\n", bold=True)
    rows = []
    for network in result.networks:
        layout = [f"{network['parameters'] / 1e6:,.1f}M", network["model_parallel"], network["state"]]
        sizes = [_gib(network[f"{name}_mib"]) for name in _OF_TRAINING]
        rows.append([printable(network["name"]), *layout, *sizes])
    common.print_table(["network", ">parameters", ">mp", "state", *(f">{name}" for name in _OF_TRAINING)], rows)
    click.echo()
    click.secho(result.verdict, fg=_COLOURS[result.verdict], bold=True, nl=False)
    needs = f"{_gib(result.needed_mib)} GiB ({_gib(result.peak_mib)} without fragmentation)"
    click.echo(f": it needs {needs}, and the cap is {_gib(result.cap_mib)}")
    time = result.time
    click.echo(f"step: about {time.total:.2f} s (compute {time.compute:.2f}, communication {time.communication:.2f})")
    common.echo_lines([*(f"note: {each}" for each in result.assumptions), *result.measured])


def _echo_bars(result: sizing.Estimate, stages: list[dict[str, int]], parts: dict[str, str]) -> None:
    width = max(min(get_terminal_size().columns, 100) - 20, 20)
    scale = width / max(result.cap_mib, result.needed_mib)
    cap = max(round(result.cap_mib * scale), 0)
    for stage in stages:
        bar = ""
        filled = 0
        for name, mark in parts.items():
            filled += stage[f"{name}_mib"]
            bar = bar.ljust(round(min(filled, stage["needed_mib"]) * scale), mark)
        bar = bar.ljust(round(stage["needed_mib"] * scale), "+").ljust(cap)
        click.echo(f"{stage['stage']:5}  {bar[:cap]}|{click.style(bar[cap:], fg='red')}")
    legend = ["sizes are in GiB; | is the cap; + is fragmentation, or the optimizer's buffers"]
    if not result.serving:
        legend.append("peak is what MindSpore's dry run would report, which leaves out the optimizer")
    click.secho("".join(f"{'':7}{line}\n" for line in legend), dim=True)
