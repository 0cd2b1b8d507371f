"""The one verdict on a job, which `report` and `diagnose` both give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msctx.run.logs.diagnosis import Diagnosis, diagnosis_of, line_findings
from msctx.run.logs.findings import LogFinding, ModelFacts, findings_in
from msctx.run.logs.first_cause import Cause
from msctx.run.logs.folders import files_not_read, logs_in
from msctx.run.logs.places import Places
from msctx.run.logs.progress import StepReader, reader_of
from msctx.run.logs.reader import Log
from msctx.run.logs.restarting import is_restarting
from msctx.run.logs.series import Series
from msctx.run.logs.starts import StartLogs, starts_in
from msctx.run.logs.state import State

if TYPE_CHECKING:
    from msctx.job import Job

SOUND_STATES = ("ended well", "still running")


@dataclass(frozen=True)
class Verdict:
    diagnosis: Diagnosis  # of the last start
    series: Series  # of all starts
    findings: tuple[LogFinding, ...]
    evidence: tuple[str, ...]  # that was used, the strongest first
    not_read: tuple[Path, ...]
    ranks: int  # that the last start's logs show
    rank: int  # whose log gave the steps
    job: "Job | None" = None

    @property
    def state(self) -> State:
        return self.diagnosis.state

    @property
    def exit_status(self) -> int:
        return 0 if self.state.name in SOUND_STATES and not self.findings else 1


def judge(places: Places, job_for: "Callable[[int], Job | None]", *, needs_series: bool = True) -> Verdict:
    """`job_for` gets the number of ranks. Without `needs_series`, a job that has failed is read only at its ends."""
    with logs_in(places.logs) as found:
        starts = starts_in(found)
        readers = [_reader_of(start) for start in starts]
        last = starts[-1]
        ranks = max(last.found.logs, default=0) + 1
        recorded = places.last_start and places.last_start.ending
        diagnosis = diagnosis_of(last.found, readers[-1], is_complete=bool(recorded and recorded.is_complete))
        diagnosis = _with_what_launch_knows(diagnosis, places)
        series = Series()
        job = None
        findings: tuple[LogFinding, ...] = ()
        if needs_series or diagnosis.state.name != "failed":
            for start, reader in zip(starts, readers, strict=True):
                if start.lead:
                    with Log(start.lead.text) as log:
                        series.read_attempt(log.lines(), reader)
            job = job_for(ranks)
            findings = _findings(line_findings(last.found, readers[-1]), series, job, last)
    if findings and diagnosis.state.name == "ended well":
        message = diagnosis.state.message.replace("ended well", "ran to its end", 1)
        diagnosis = replace(diagnosis, state=replace(diagnosis.state, message=message))
    evidence = _evidence(places, last, next(filter(None, reversed(readers)), None))
    return Verdict(diagnosis, series, findings, evidence, tuple(files_not_read(places.logs)), ranks, last.rank, job)


def _reader_of(start: StartLogs) -> StepReader | None:
    if start.lead is None:
        return None
    with Log(start.lead.text) as log:
        return reader_of(log)


def _with_what_launch_knows(diagnosis: Diagnosis, places: Places) -> Diagnosis:
    state = diagnosis.state
    if state.name in ("failed", "stopped") and is_restarting(places.logs):
        message = "still running: an attempt has ended, and `launch` may start the job again"
        return replace(diagnosis, cause=None, state=State("still running", message, state.tail, may_go_on=True))
    ending = places.last_start and places.last_start.ending
    if not ending or diagnosis.cause:
        return diagnosis
    if ending.status:
        place = f" after {state.tail.step}" if state.tail and state.tail.step else ""
        cause = Cause("exit-status", f"`launch` exited with {ending.status}: {ending.summary}")
        return replace(diagnosis, cause=cause, state=State("failed", f"it ended{place}", state.tail))
    return diagnosis


def _findings(
    of_ranks: Iterable[LogFinding], series: Series, job: "Job | None", last: StartLogs
) -> tuple[LogFinding, ...]:
    """The series says more of a NaN, and the ranks say where it came first."""
    facts = ModelFacts()
    if job:
        from msctx.run.logs.likely_causes import facts_of, with_likely_cause

        facts = facts_of(job, last.found.logs)
    findings = {each.code: each for each in findings_in(series, facts)}
    for finding in of_ranks:
        known = findings.get(finding.code)
        if not known:
            findings[finding.code] = finding
        elif finding.rank is not None:
            findings[finding.code] = replace(known, rank=finding.rank) if known.step == finding.step else finding
    ordered = sorted(findings.values(), key=lambda each: each.step or 0)
    return tuple(with_likely_cause(each, job) if job else each for each in ordered)


def _evidence(places: Places, last: StartLogs, reader: StepReader | None) -> tuple[str, ...]:
    used = {
        "the run's record": places.last_start,
        "the ranks' exit statuses": last.found.events,
        f"steps in the format of {reader.format.name}" if reader else "logs without a step": True,
    }
    return tuple(name for name, is_used in used.items() if is_used)
