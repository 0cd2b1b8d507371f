from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnostics import printable
from msctx.host.cpulist import format_list
from msctx.logs import stacks
from msctx.logs.signatures import SIGNATURES

_ROLES = {
    "first": "failed",
    "echo": "only waited",
    "silent": "reported nothing",
    "missing": "no log",
    "ok": "no failure",
}


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@click.option("--config", metavar="FILE", help="The job's config.  [default: the one that launch left in the folder]")
@click.option("--stacks", is_flag=True, help="Print the Python stacks of a running job, without stopping it.")
@common.format_option()
def diagnose(format: str, **options: Any) -> None:
    """Say why a job died, from its logs.

    PATHs are log files, or folders of them: from one or several hosts, with msrun's own output and CANN's plog where
    you have them. The exit status is 1 if there is a cause.
    """
    with working() as terminal:
        result = api.diagnose(progress=terminal, **options)
    if format == "json":
        common.echo_json(result.to_dict())
    else:
        for line in stacks.describe(result.stacks) if result.stacks else _lines(result.cause, result.roles):
            click.echo(printable(line))
    raise SystemExit(1 if result.cause else 0)


def _lines(cause: Mapping[str, Any] | None, roles: Mapping[int, str]) -> Iterator[str]:
    if cause is None:
        yield "no failure was found in these logs"
    else:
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
        yield f"  {SIGNATURES[cause['code']].meaning}" + ("" if cause["certain"] else " The evidence is weak.")
        yield f"  help: {cause['help']}"
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, role in roles.items():
        ranks[role].append(rank)
    yield from (f"{text}: rank {format_list(ranks[role])}" for role, text in _ROLES.items() if role in ranks)
