from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msctx.api._common import Messenger, Pathlike, Progress, as_json, listed
from msctx.diagnostics import MsctxError, SetupError
from msctx.logs import folders
from msctx.logs import stacks as stack_views
from msctx.logs.failure import line_number
from msctx.logs.signatures import SIGNATURES
from msctx.logs.verdict import Cause


@dataclass(frozen=True)
class Diagnosed:
    cause: Mapping[str, Any] | None = None
    roles: Mapping[int, str] = field(default_factory=dict)  # by rank
    stacks: Mapping[int, stack_views.Stack] = field(default_factory=dict)  # by rank, where they were asked for

    def to_dict(self) -> dict[str, Any]:
        if not self.stacks:
            return as_json(
                {"cause": self.cause, "ranks": [{"rank": n, "role": role} for n, role in self.roles.items()]}
            )
        groups = [
            {"ranks": ranks, "waits_in": stack.waits_in, "frames": list(map(vars, stack.own))}
            for stack, ranks in stack_views.groups_of(self.stacks)
        ]
        return as_json({"stacks": groups})


def diagnose(
    paths: Pathlike | Iterable[Pathlike],
    *,
    config: Pathlike | None = None,
    stacks: bool = False,
    progress: Progress = None,
) -> Diagnosed:
    """Say why a job died, from its logs. With `stacks`, take the Python stacks of a running job instead."""
    places = tuple(map(Path, listed(paths)))
    if stacks:
        return Diagnosed(stacks=_stacks(places))
    Messenger(progress).status("reading the logs")
    diagnosis = folders.diagnose(places)
    cause = _described(diagnosis.cause, config, places, len(diagnosis.roles)) if diagnosis.cause else None
    return Diagnosed(cause, diagnosis.roles)


def _described(cause: Cause, config: Pathlike | None, paths: tuple[Path, ...], ranks: int) -> dict[str, Any]:
    text = cause.failure and cause.failure.line
    entry: dict[str, Any] = {"rank": cause.rank, "code": cause.code, "message": cause.message, "help": cause.help}
    entry |= {
        "certain": cause.is_certain,
        "log": cause.log and str(cause.log),
        "text": text,
        "retry": SIGNATURES[cause.code].retry,
    }
    entry |= {
        "line": cause.log and text and line_number(cause.log, text),
        "source": cause.failure and cause.failure.source,
    }
    if config:
        return entry | _in_config(cause, config, ranks)
    for kept in (each for path in paths for each in path.glob("config_*.yaml")):
        with suppress(MsctxError, LookupError):
            return entry | _in_config(cause, kept, ranks)
    return entry


def _in_config(cause: Cause, path: Pathlike, ranks: int) -> dict[str, Any]:
    from msctx.config import load_config
    from msctx.job import make_job

    job = make_job(load_config(path))
    job = make_job(job.config, ranks) if ranks > job.world_size else job
    setting_of, is_placed = SIGNATURES[cause.code].setting, cause.rank is not None and cause.rank < job.mesh.size
    return {
        "key": setting_of and setting_of(job).key,
        "place": job.mesh.coordinates(cause.rank or 0) if is_placed else {},
    }


def _stacks(places: tuple[Path, ...]) -> dict[int, stack_views.Stack]:
    taken: dict[int, stack_views.Stack] = {}
    for folder in places:
        taken |= stack_views.take_stacks(folder, stack_views.running_wrappers(folder))
    if not taken:
        raise SetupError("no rank of that job runs on this host; name the log folder of a running `msctx launch`")
    return taken
