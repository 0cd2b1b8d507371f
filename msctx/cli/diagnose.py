from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnosis import stacks
from msctx.diagnosis.failure import line_number
from msctx.diagnosis.folders import diagnose as diagnose_logs
from msctx.diagnosis.signatures import SIGNATURES
from msctx.diagnosis.verdict import Cause
from msctx.diagnostics import MsctxError, SetupError, printable
from msctx.host.cpulist import format_list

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
@click.option(
    "--stacks", "wants_stacks", is_flag=True, help="Print the Python stacks of a running job, without stopping it."
)
@common.format_option()
def diagnose(paths: tuple[Path, ...], config: str | None, wants_stacks: bool, format: str) -> None:
    """Say why a job died, from its logs.

    PATHs are log files, or folders of them: from one or several hosts, with msrun's own output and CANN's plog where
    you have them. The exit status is 1 if there is a cause.
    """
    if wants_stacks:
        _echo_stacks(paths, format)
        return
    with working("reading the logs"):
        diagnosis = diagnose_logs(paths)
    cause = _described(diagnosis.cause, config, paths, len(diagnosis.roles)) if diagnosis.cause else None
    if format == "json":
        common.echo_json(
            {"cause": cause, "ranks": [{"rank": rank, "role": role} for rank, role in diagnosis.roles.items()]}
        )
    else:
        for line in _lines(cause, diagnosis.roles):
            click.echo(printable(line))
    raise SystemExit(1 if cause else 0)


def _described(cause: Cause, config: str | None, paths: tuple[Path, ...], ranks: int) -> dict[str, Any]:
    text = cause.failure and cause.failure.line
    entry: dict[str, Any] = {"rank": cause.rank, "code": cause.code, "message": cause.message, "help": cause.help}
    entry |= {"certain": cause.is_certain, "log": cause.log and str(cause.log), "text": text}
    entry |= {
        "line": cause.log and text and line_number(cause.log, text),
        "source": cause.failure and cause.failure.source,
    }
    if config:
        return entry | _in_config(cause, config, ranks)
    for kept in (each for path in paths for each in path.glob("config_*.yaml")):
        with suppress(MsctxError, LookupError):
            return entry | _in_config(cause, str(kept), ranks)
    return entry


def _in_config(cause: Cause, path: str, ranks: int) -> dict[str, Any]:
    from msctx.config import load_config
    from msctx.layout.job import Job
    from msctx.layout.mesh import AXES

    job = Job(load_config(path))
    job = Job(job.config, ranks) if ranks > job.world_size else job
    setting_of, is_placed = SIGNATURES[cause.code].setting, cause.rank is not None and cause.rank < job.mesh.size
    place = job.mesh.coordinates(cause.rank or 0) if is_placed else {}
    return {"key": setting_of and setting_of(job).key, "place": {axis: place[axis] for axis in AXES if axis in place}}


def _lines(cause: dict[str, Any] | None, roles: dict[int, str]) -> Iterator[str]:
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


def _echo_stacks(folders: tuple[Path, ...], format: str) -> None:
    taken: dict[int, stacks.Stack] = {}
    for folder in folders:
        taken |= stacks.take_stacks(folder, stacks.running_wardens(folder))
    if not taken:
        raise SetupError("no rank of that job runs on this host; name the log folder of a running `msctx launch`")
    if format == "json":
        groups = [
            {"ranks": ranks, "waits_in": stack.waits_in, "frames": list(map(vars, stack.own))}
            for stack, ranks in stacks.groups_of(taken)
        ]
        common.echo_json({"stacks": groups})
    else:
        click.echo("\n".join(map(printable, stacks.describe(taken))))
