from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.api import DiagnoseResult
from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnostics import some_of
from msctx.host.cpulist import format_list
from msctx.run.logs import stacks

_ROLES = {
    "first": "failed",
    "echo": "only waited",
    "silent": "reported nothing",
    "missing": "no log",
    "ok": "no error",
}


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--config", metavar="FILE", help="The job's config.  [default: the one that launch left in the folder]")
@click.option("--stacks", is_flag=True, help="Print the Python stacks of a running job, without stopping it.")
@common.format_option()
def diagnose(format: str, **options: Any) -> None:
    """Say why a job died, from its logs.

    PATH is the job's config or its `output_dir`, if `launch` started it. Otherwise PATHs are log files, or folders of
    them: from each host and each start, with msrun's own output and CANN's plog where you have them. The exit status
    is 1 unless the job ended well or still runs, with no finding.
    """
    with working() as terminal:
        result = api.diagnose(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        common.echo_lines(stacks.describe(result.stacks) if result.stacks else _lines(result))
    raise SystemExit(result.exit_status)


def _lines(result: DiagnoseResult) -> Iterator[str]:
    cause = result.cause
    if cause:
        yield f"{'cause' if cause['certain'] else 'likely cause'}[{cause['code']}]: {cause['message']}"
        places = (
            cause["log"] and ":".join(map(str, filter(None, (cause["log"], cause["line"])))),
            cause["source"],
            cause.get("key"),
        )
        yield from (f"  --> {place}" for place in places if place)
        if cause.get("place"):
            yield f"  rank {cause['rank']} is at " + ", ".join(
                f"{axis} {index}" for axis, index in cause["place"].items()
            )
        yield from (f"  {line}" for line in cause["details"])
        yield f"  {cause['meaning']}" + ("" if cause["certain"] else " The evidence is weak.")
        yield f"  help: {cause['help']}"
    others = (each for each in result.findings if not cause or each.code != cause["code"])
    yield from (f"also[{each.code}]: {each}" for each in others)
    if result.state != "failed" and not (cause and result.summary in cause["message"]):
        yield result.summary
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, role in result.roles.items():
        ranks[role].append(rank)
    yield from (f"{text}: rank {format_list(ranks[role])}" for role, text in _ROLES.items() if role in ranks)
    if result.not_read:
        yield f"not read: {some_of(result.not_read)}"
    yield f"this is from {', and '.join(result.evidence)}"
