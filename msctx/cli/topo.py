from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.diagnostics import plural
from msctx.host.cpulist import format_list
from msctx.host.placement import HostPlacement
from msctx.host.topology import Host

_MARKS = digits + ascii_lowercase + ascii_uppercase
_CORES_A_LINE = 40


@click.command()
@click.option(
    "--ranks", type=common.whole(1, 4096), metavar="N", help="Ranks on the host.  [default: one for each device]"
)
@click.option(
    "--sysroot",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Read a snapshot, not this host.",
)
@click.option("--save", type=click.Path(path_type=Path), metavar="DIR", help="Save the host as a snapshot.")
@click.option("--bind-file", metavar="FILE", help="Write the file that `msrun --bind_numa` reads.")
@common.force_option
@common.format_option()
def topo(format: str, **options: Any) -> None:
    """Draw a host, and the cores that each rank gets."""
    result = api.topo(**options)
    if format == "json":
        common.echo_json(result.to_dict())
        return
    host = result.host
    placement = result.placement
    click.echo("\n".join(_picture(host, placement)) + "\n")
    rows = (
        (
            assignment.local_rank,
            "-" if assignment.device is None else assignment.device,
            format_list(assignment.nodes),
            format_list(assignment.cpus),
        )
        for assignment in placement.assignments
    )
    common.print_table((">rank", ">device", "memory", "CPUs"), rows)
    reserved = [f"CPUs {format_list(host.reserved)} are left to CANN's work queue"] if host.reserved else []
    for kind, remarks in (("note", [*placement.notes, *reserved]), ("warning", placement.warnings)):
        for remark in remarks:
            click.echo(f"{kind}: {remark}")


def _picture(host: Host, placement: HostPlacement) -> Iterator[str]:
    marks: dict[int, str] = {}
    for assignment in placement.assignments:
        marks |= {cpu: "*" if cpu in marks else _MARKS[assignment.local_rank % len(_MARKS)] for cpu in assignment.cpus}
    cores = sum(len(node.cores) for node in host.nodes)
    names = "/".join(dict.fromkeys(device.name for device in host.devices))
    yield f"{plural(cores, 'core')}, {plural(len(host.devices), f'{names} device'.strip())}"
    yield "each mark is a core: its rank, . if free, * if shared"
    width = min(max(len(node.cores) for node in host.nodes), _CORES_A_LINE)
    nodes = sorted(host.nodes, key=lambda node: (node.socket is None, node.socket or 0))
    for number, (socket, members) in enumerate(groupby(nodes, key=lambda node: node.socket)):
        heading = "no CPUs" if socket is None else f"socket {number}"
        for node in members:
            row = "".join(marks.get(core[0], ".") for core in node.cores)
            here = [device.id for device in host.devices if device.node == node.id]
            label = f"node {node.id}"
            devices = f"<- NPU {format_list(here)}" if here else ""
            for start in range(0, len(row) or 1, width):
                yield f"{heading:9} {label:8} [{row[start : start + width]:{width}}] {devices}".rstrip()
                heading = label = devices = ""
