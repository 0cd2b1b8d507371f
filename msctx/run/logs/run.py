"""A whole job from its logs: one log of each attempt for the steps, and all of the last for how it stands."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.run.logs.diagnosis import Diagnosis, diagnosis_of
from msctx.run.logs.findings import LogFinding, findings_in
from msctx.run.logs.folders import LogFile, LogSet, attempts_in
from msctx.run.logs.progress import LOOKED_FOR, last_step
from msctx.run.logs.reader import Log, time_of
from msctx.run.logs.series import Series

_END_BYTES = 2**16


class NoSteps(SetupError):
    """`is_running`: they may still come."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        state = diagnosis.cause.message if diagnosis.cause else diagnosis.state.message
        lines = [f"these logs have no step; msctx looks for {LOOKED_FOR}", f"the job: {state}"]
        super().__init__("\n  ".join(lines + [each.message for each in diagnosis.findings]))
        self.is_running = diagnosis.state.name == "still running"


@dataclass(frozen=True)
class LoggedRun:
    series: Series
    diagnosis: Diagnosis
    findings: tuple[LogFinding, ...]
    ranks: int  # that the last attempt's logs show
    rank: int  # whose log gave the steps


@dataclass(frozen=True)
class _Lead:
    """The log that speaks for its folder."""

    attempt: int
    rank: int
    file: LogFile
    has_loss: bool
    began: float | None
    ended: float | None

    def is_beside(self, other: "_Lead") -> bool:
        """The logs of two hosts run side by side. Those of a job that was submitted again follow one another."""
        if self.began and self.ended and other.began and other.ended:
            return self.attempt == other.attempt and self.began <= other.ended and other.began <= self.ended
        return self.attempt == other.attempt


def read_run(paths: Iterable[Path]) -> LoggedRun:
    with attempts_in(paths) as attempts:
        groups = _side_by_side([lead for number, found in enumerate(attempts) for lead in _leads(number, found)])
        series = Series()
        for group in groups:
            with Log(group[0].file.text) as log:
                series.read_attempt(log.lines())
        last = attempts[-1]
        if len(groups) > 1:
            last = attempts[groups[-1][0].attempt].within({lead.file.path.parent for lead in groups[-1]})
        diagnosis = diagnosis_of(last, every_finding=True)
    if series.last is None:
        raise NoSteps(diagnosis)
    findings = _merged(diagnosis.findings, findings_in(series))
    return LoggedRun(series, diagnosis, findings, max(last.logs, default=0) + 1, groups[-1][0].rank)


def _leads(attempt: int, found: LogSet) -> Iterable[_Lead]:
    outputs = [(rank, file) for rank, file in found.outputs if not file.is_a_copy] or found.outputs
    folders = defaultdict(list)
    for rank, file in outputs:
        folders[file.path.parent].append((rank or 0, file))
    for files in folders.values():
        with_loss = next((each for each in files if _has_loss(each[1])), None)
        rank, file = with_loss or files[0]
        with Log(file.text) as log:
            began = next(filter(None, map(time_of, log.lines(0, _END_BYTES))), None)
            ended = next(filter(None, map(time_of, reversed(log.last_lines(_END_BYTES)))), None)
        yield _Lead(attempt, rank, file, bool(with_loss), began, ended)


def _has_loss(file: LogFile) -> bool:
    with Log(file.text) as log:
        step = last_step(log)
    return step is not None and step.loss is not None


def _side_by_side(leads: Sequence[_Lead]) -> list[list[_Lead]]:
    """The groups are in the order of time, each with its best log first."""
    groups: list[list[_Lead]] = []
    for lead in sorted(leads, key=lambda each: (each.has_loss, each.rank), reverse=True):
        group = next((each for each in groups if any(map(lead.is_beside, each))), None)
        if group is None:
            group = []
            groups.append(group)
        group.append(lead)
    has_times = all(group[0].began for group in groups)
    return sorted(groups, key=lambda group: (group[0].began or 0) if has_times else group[0].attempt)


def _merged(of_ranks: Iterable[LogFinding], of_series: Iterable[LogFinding]) -> tuple[LogFinding, ...]:
    """The series says more of a NaN, and the ranks say where it came first."""
    findings = {each.code: each for each in of_series}
    for finding in of_ranks:
        known = findings.get(finding.code)
        findings[finding.code] = replace(known, rank=finding.rank) if known and known.step == finding.step else finding
    return tuple(sorted(findings.values(), key=lambda each: each.step or 0))
