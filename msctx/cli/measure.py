from collections.abc import Mapping, Sequence
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.hosts import host_options
from msctx.cli.progress import Terminal
from msctx.system.messages import Message

_RANKS_SHOWN = 16


@click.command()
@click.argument("file", required=False, shell_complete=common.complete_path)
@click.option("--output", required=True, metavar="FILE", help="The file to write, for `--measured`.")
@common.force_option
@common.config_options(world_size_aliases=("--workers",))
@host_options
def measure(format: str, **options: Any) -> None:
    """Measure the chips and the links, and name those that are slow.

    Start it on each host, as you would `launch`. Without FILE it takes every device, or two CPU ranks on each host.
    The exit status is 1 if there is a finding.
    """
    terminal = Terminal("msctx: ")

    def progress(message: Message) -> None:
        if message.kind != "output":  # the ranks' own lines are in their logs
            terminal(message)

    result = api.measure(progress=progress, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    elif result.ranks:
        versions = ", ".join(f"{name} {version}" for name, version in result.versions.items() if version)
        common.echo_lines([versions, ""])
        _echo_ranks(result.ranks)
        header = ["collective", "place", ">ranks", ">microseconds", ">GB/s", "result"]
        common.print_table(header, map(_link_row, result.collectives))
        findings = [f"finding[{each['code']}]: {each['message']}" for each in result.findings]
        common.echo_lines(["", *findings, f"wrote {options['output']}"])
    raise SystemExit(1 if result.findings else 0)


def _echo_ranks(ranks: Sequence[Mapping[str, Any]]) -> None:
    slowest = sorted(ranks, key=lambda each: each["tflops"])[:_RANKS_SHOWN]
    slowest.sort(key=lambda each: each["rank"])
    common.print_table([">rank", "host", "chip", ">TFLOPS", ">free GiB", "CPUs"], map(_rank_row, slowest))
    if len(ranks) > _RANKS_SHOWN:
        click.echo(f"these are the slowest of {len(ranks):,}")
    click.echo()


def _rank_row(rank: Mapping[str, Any]) -> list[object]:
    free = f"{rank['free_mib'] / 1024:.1f}"
    return [rank["rank"], rank["host"], rank["chip"], f"{rank['tflops']:.3g}", free, rank["cpus"]]


def _link_row(link: Mapping[str, Any]) -> list[object]:
    latency = f"{link['latency_seconds'] * 1e6:,.0f}"
    bandwidth = f"{link['gigabytes_per_second']:.3g}"
    result = "right" if link["correct"] else "WRONG"
    return [link["name"], link["place"], len(link["ranks"]), latency, bandwidth, result]
