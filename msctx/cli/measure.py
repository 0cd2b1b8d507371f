from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.hosts import host_options
from msctx.cli.progress import Terminal
from msctx.diagnostics import printable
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
        click.echo(
            printable(", ".join(f"{name} {version}" for name, version in result.versions.items() if version)) + "\n"
        )
        slowest = sorted(result.ranks, key=lambda each: each["tflops"])[:_RANKS_SHOWN]
        rows = (
            (
                each["rank"],
                each["host"],
                each["chip"],
                f"{each['tflops']:.3g}",
                f"{each['free_mib'] / 1024:.1f}",
                each["cpus"],
            )
            for each in sorted(slowest, key=lambda each: each["rank"])
        )
        common.print_table([">rank", "host", "chip", ">TFLOPS", ">free GiB", "CPUs"], rows)
        click.echo(f"these are the slowest of {len(result.ranks):,}\n" if len(result.ranks) > _RANKS_SHOWN else "")
        links = (
            (
                each["name"],
                each["place"],
                len(each["ranks"]),
                f"{each['latency_seconds'] * 1e6:,.0f}",
                f"{each['gigabytes_per_second']:.3g}",
                "right" if each["correct"] else "WRONG",
            )
            for each in result.collectives
        )
        common.print_table(["collective", "place", ">ranks", ">microseconds", ">GB/s", "result"], links)
        findings = [f"finding[{each['code']}]: {each['message']}" for each in result.findings]
        click.echo("\n".join(map(printable, ["", *findings, f"wrote {options['output']}"])))
    raise SystemExit(1 if result.findings else 0)
