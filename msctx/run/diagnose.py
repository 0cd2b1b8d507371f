"""The work of `msctx diagnose`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from msctx.diagnostics import MsctxError, SetupError
from msctx.run.logs import diagnosis as diagnoses
from msctx.run.logs import stacks as stack_views
from msctx.run.logs.diagnosis import Diagnosis
from msctx.run.logs.findings import FINDINGS, LogFinding
from msctx.run.logs.signatures import SIGNATURES
from msctx.run.logs.verdict import Cause
from msctx.system.files import Pathlike, as_json


@dataclass(frozen=True)
class DiagnoseResult:
    """Why a job died and what each rank had to do with it, or else the stacks of a running job."""

    cause: Mapping[str, Any] | None = None
    roles: Mapping[int, str] = field(default_factory=dict)  # by rank
    stacks: Mapping[int, stack_views.Stack] = field(default_factory=dict)  # by rank, where they were asked for
    state: str = ""  # ended well, still running, stopped or failed
    summary: str = ""
    findings: tuple[LogFinding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        if not self.stacks:
            ranks = [{"rank": rank, "role": role} for rank, role in self.roles.items()]
            ending = {"state": self.state, "summary": self.summary, "findings": list(map(vars, self.findings))}
            return as_json({"cause": self.cause, "ranks": ranks, **ending})
        groups = [
            {"ranks": ranks, "waits_in": stack.waits_in, "frames": list(map(vars, stack.own))}
            for stack, ranks in stack_views.groups_of(self.stacks)
        ]
        return as_json({"stacks": groups})


def diagnose_logs(places: tuple[Path, ...], config: Pathlike | None) -> DiagnoseResult:
    diagnosis = diagnoses.diagnose(places)
    state = diagnosis.state
    cause = diagnosis.cause or _cause_without_error(diagnosis)
    described = None
    if cause:
        described = _described(cause, diagnosis) | _in_any_config(cause, config, places, len(diagnosis.roles))
    roles = {
        rank: "silent" if state.name == "stopped" and role == "ok" else role for rank, role in diagnosis.roles.items()
    }
    return DiagnoseResult(described, roles, {}, state.name, state.message, diagnosis.findings)


def configs_in(paths: Iterable[Path]) -> list[Path]:
    """Lists the configs that `launch` left with the logs, the latest first; or one that a person put there."""
    patterns = ("restart_*/config_*.yaml", "config_*.yaml", "config.yaml")
    found = [each for path in paths for pattern in patterns for each in path.glob(pattern)]
    return sorted(found, key=lambda each: each.stat().st_mtime, reverse=True)


def _cause_without_error(diagnosis: Diagnosis) -> Cause | None:
    """A job that vanished, or that trains the wrong thing, gets no all-clear."""
    state = diagnosis.state
    log = state.tail.file.path if state.tail else None
    if diagnosis.findings:
        return Cause(diagnosis.findings[0].code, diagnosis.findings[0].message, None, log)
    if state.name == "stopped":
        return Cause(
            "killed" if state.was_killed else "no-error", f"the job {state.message}", None, log, is_certain=False
        )
    return None


def _described(cause: Cause, diagnosis: Diagnosis) -> dict[str, Any]:
    failure = cause.failure
    signature = SIGNATURES.get(cause.code)
    meaning, help = (signature.meaning, signature.help) if signature else FINDINGS[cause.code]
    return {
        "rank": cause.rank,
        "code": cause.code,
        "message": cause.message,
        "meaning": meaning,
        "help": help,
        "certain": cause.is_certain,
        "log": cause.log and str(cause.log),
        "text": failure and failure.line,
        "retry": signature.retry if signature else "never",
        "line": diagnosis.line,
        "source": failure and failure.source,
        "details": [*(failure.details if failure else ()), *filter(None, [diagnosis.remark])],
    }


def _in_any_config(cause: Cause, config: Pathlike | None, paths: tuple[Path, ...], ranks: int) -> dict[str, Any]:
    if config:
        return _in_config(cause, config, ranks)
    for kept in configs_in(paths):
        with suppress(MsctxError, LookupError):
            return _in_config(cause, kept, ranks)
    return {}


def _in_config(cause: Cause, path: Pathlike, ranks: int) -> dict[str, Any]:
    from msctx.config import load_config
    from msctx.dialects import make_job

    job = make_job(load_config(path))
    job = make_job(job.config, ranks) if ranks > job.world_size else job
    setting = SIGNATURES[cause.code].setting if cause.code in SIGNATURES else None
    is_placed = cause.rank is not None and cause.rank < job.mesh.size
    return {
        "key": setting and attrgetter(setting)(job).key,
        "place": job.mesh.coordinates(cause.rank or 0) if is_placed else {},
    }


def stacks_of(places: tuple[Path, ...]) -> dict[int, stack_views.Stack]:
    taken: dict[int, stack_views.Stack] = {}
    for folder in places:
        taken |= stack_views.take_stacks(folder, stack_views.running_wrappers(folder))
    if not taken:
        raise SetupError("no rank of that job runs on this host; name the log folder of a running `msctx launch`")
    return taken
