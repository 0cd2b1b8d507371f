from dataclasses import asdict
from shutil import get_terminal_size
from typing import Any

import click

from msctx.cli import common
from msctx.cli.cluster import cluster_options
from msctx.config import Config, read_config
from msctx.layout.job import Job
from msctx.sizing import estimate as sizing
from msctx.sizing.memory import FRAGMENTS, MIB, Memory

_PARTS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A"}


@click.command(cls=common.CommandWithScript)
@common.file_or_script
@common.config_options()
@common.ignore_option
@cluster_options
def estimate(
    file: Config, overrides: dict[str, Any], world_size: int | None, format: str, ignore: tuple[str, ...]
) -> None:
    """Estimate each stage's memory, and the time of a step.

    The exit status is 1 if the job is too large.
    """
    # A limit above the card's is reported by `check`; here the smaller of the two is the cap.
    ignore += ("will-not-fit", "memory-limit", "missing-file", "missing-path")
    job = common.checked_job(read_config(file, overrides), world_size, ignore)
    result = sizing.estimate(job)
    fits = result.verdict != "too large"
    stages = [
        {"stage": stage.index, "layers": stage.layers, "recomputed": stage.recomputed, **_figures(memory)}
        for stage, memory in zip(result.stages, result.memories, strict=True)
    ]
    if format == "json":
        time = {"step_seconds": result.time.total, **{f"{k}_seconds": v for k, v in asdict(result.time).items()}}
        facts = {"device": result.cluster.device, "cap_mib": result.cap_mib, "parameters": result.shape.parameters}
        common.echo_json({"fits": fits, "verdict": result.verdict, **time, **facts, "stages": stages})
    else:
        _echo(job, result, stages)
    raise SystemExit(0 if fits else 1)


def _figures(memory: Memory) -> dict[str, int]:
    sizes = {
        "static": memory.static,
        "peak": memory.peak,
        "needed": memory.needed,
        "weights": memory.weights,
        "gradients": memory.accumulator,
        "optimizer": memory.moments,
        "activations": memory.passes,
    }
    return {f"{name}_mib": round(size / MIB) for name, size in sizes.items()}


def _echo(job: Job, result: sizing.Estimate, stages: list[dict[str, int]]) -> None:
    def gib(mib: float) -> str:
        return f"{mib / 1024:.1f}"

    size = f"{result.shape.parameters / 1e9:.2f}B parameters"
    click.secho(f"{size} on {job.world_size} x {result.cluster.device} ({job.mesh})\n", bold=True)
    columns = [*_PARTS, "peak", "needed"]
    rows = ([stage["stage"], stage["layers"], *(gib(stage[f"{name}_mib"]) for name in columns)] for stage in stages)
    common.print_table([">stage", ">layers", *(f">{name}" for name in columns)], rows)
    click.echo()
    width = max(min(get_terminal_size().columns, 100) - 20, 20)
    scale = width / max(result.cap_mib, result.needed_mib)
    cap = round(result.cap_mib * scale)
    for stage in stages:
        bar, filled = "", 0
        for name, mark in _PARTS.items():
            filled += stage[f"{name}_mib"]
            bar = bar.ljust(round(min(filled, stage["needed_mib"]) * scale), mark)
        bar = bar.ljust(round(stage["needed_mib"] * scale), "+").ljust(cap)
        click.echo(f"{stage['stage']:5}  {bar[:cap]}|{click.style(bar[cap:], fg='red')}")
    click.secho(f"{'':7}GiB; | is the cap; + is the update's buffers, or {FRAGMENTS:.0%} of A for fragments", dim=True)
    click.secho(f"{'':7}peak is what MindSpore's dry run would report, which leaves out O\n", dim=True)

    colour = {"fits": "green", "tight": "yellow", "too large": "red"}[result.verdict]
    doubt = f", or {gib(result.least_mib)} at the least" if result.verdict != "fits" else ""
    click.secho(result.verdict, fg=colour, bold=True, nl=False)
    click.echo(f": it needs {gib(result.needed_mib)} GiB{doubt}, and the cap is {gib(result.cap_mib)}")
    click.echo("HCCL's buffers lie outside the cap: each group takes twice HCCL_BUFFSIZE, or 400 MB")
    time, tokens = result.time, job.global_batch * result.shape.sequence / job.world_size
    parts = ", ".join(f"{name} {seconds:.2f}" for name, seconds in asdict(time).items())
    click.echo(f"step: about {time.total:.2f} s ({parts}), or {tokens / time.total:,.0f} tokens/s a device")
