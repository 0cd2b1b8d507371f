"""The work of `msctx diagnose`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msctx.diagnostics import SetupError
from msctx.run.logs import stacks as stack_views
from msctx.run.logs.diagnosis import Diagnosis
from msctx.run.logs.findings import FINDINGS, LogFinding
from msctx.run.logs.first_cause import Cause
from msctx.run.logs.jobs import JobOfLogs
from msctx.run.logs.places import places_of
from msctx.run.logs.signatures import SIGNATURES
from msctx.run.logs.verdict import Verdict, judge
from msctx.system.files import Pathlike, as_json

if TYPE_CHECKING:
    from msctx.job import Job


@dataclass(frozen=True)
class DiagnoseResult:
    """Why a job died and what each rank had to do with it, or else the stacks of a running job."""

    cause: Mapping[str, Any] | None = None
    roles: Mapping[int, str] = field(default_factory=dict)  # by rank
    stacks: Mapping[int, stack_views.Stack] = field(default_factory=dict)  # by rank, where they were asked for
    state: str = ""  # ended well, still running, stopped, failed or cannot tell
    summary: str = ""
    findings: tuple[LogFinding, ...] = ()
    evidence: tuple[str, ...] = ()  # that was used
    not_read: tuple[str, ...] = ()  # files beside the logs
    exit_status: int = 0

    def to_dict(self) -> dict[str, Any]:
        if not self.stacks:
            ranks = [{"rank": rank, "role": role} for rank, role in self.roles.items()]
            ending = {"state": self.state, "summary": self.summary, "findings": list(map(vars, self.findings))}
            read = {"evidence": self.evidence, "not_read": self.not_read}
            return as_json({"cause": self.cause, "ranks": ranks, **ending, **read})
        groups = [
            {"ranks": ranks, "waits_in": stack.waits_in, "frames": list(map(vars, stack.own))}
            for stack, ranks in stack_views.groups_of(self.stacks)
        ]
        return as_json({"stacks": groups})


def diagnose_logs(paths: tuple[Path, ...], config: Pathlike | None) -> DiagnoseResult:
    places = places_of(paths)
    job_for = JobOfLogs(places, config)
    verdict = judge(places, job_for, needs_series=False)
    diagnosis = verdict.diagnosis
    state = verdict.state
    cause = diagnosis.cause or _cause_without_error(verdict)
    described = None
    if cause:
        job = verdict.job or job_for(verdict.ranks)
        described = _described(cause, diagnosis) | (_in_config(cause, job) if job else {})
    roles = {
        rank: "silent" if state.name == "stopped" and role == "ok" else role for rank, role in diagnosis.roles.items()
    }
    not_read = tuple(map(str, verdict.not_read))
    return DiagnoseResult(
        described,
        roles,
        {},
        state.name,
        state.message,
        verdict.findings,
        verdict.evidence,
        not_read,
        verdict.exit_status,
    )


def _cause_without_error(verdict: Verdict) -> Cause | None:
    """A job that vanished, or that trains the wrong thing, gets no all-clear."""
    state = verdict.state
    log = state.tail.file.path if state.tail else None
    if state.name == "stopped" and (state.was_killed or not verdict.findings):
        code = "killed" if state.was_killed else "no-error"
        return Cause(code, f"the job {state.message}", None, log, is_certain=False)
    if verdict.findings:
        return Cause(verdict.findings[0].code, str(verdict.findings[0]), None, log)
    return Cause("cannot-tell", state.message, None, log) if state.name == "cannot tell" else None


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


def _in_config(cause: Cause, job: "Job") -> dict[str, Any]:
    setting = SIGNATURES[cause.code].setting if cause.code in SIGNATURES else None
    is_placed = cause.rank is not None and cause.rank < job.mesh.size
    return {
        "key": setting and attrgetter(setting)(job).key,
        "place": job.mesh.coordinates(cause.rank or 0) if is_placed else {},
    }


def stacks_of(paths: tuple[Path, ...]) -> dict[int, stack_views.Stack]:
    taken: dict[int, stack_views.Stack] = {}
    for folder in places_of(paths).logs:
        taken |= stack_views.take_stacks(folder, stack_views.running_wrappers(folder))
    if not taken:
        raise SetupError("no rank of that job runs on this host; name the log folder of a running `msctx launch`")
    return taken
