"""From the logs of an attempt to how it ended, and why."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.run.logs.alarms import first_failed_save, first_nan, unloaded_weights
from msctx.run.logs.failure import Failure, failure_of, survived_cause
from msctx.run.logs.findings import LogFinding
from msctx.run.logs.first_cause import Cause, RankStatus, first_cause, role_of
from msctx.run.logs.folders import LogFile, LogSet
from msctx.run.logs.prefixes import source_of
from msctx.run.logs.progress import StepReader
from msctx.run.logs.reader import Log
from msctx.run.logs.signatures import SIGNATURES
from msctx.run.logs.state import State, state_of
from msctx.run.logs.tails import Tail, tails_of
from msctx.run.logs.texts import Text
from msctx.system.files import write_json


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None  # an error, or what `launch` saw
    roles: dict[int, str]
    state: State
    line: int | None = None  # of the cause, in its log
    remark: str | None = None


def diagnosis_of(found: LogSet, reader: StepReader | None, *, is_complete: bool) -> Diagnosis:
    files = _files_by_rank(found)
    statuses = found.statuses()
    every = {file.text: file for _, its_files in files for file in its_files}
    if not statuses and not found.events and not any(map(_size_of, every)):
        message = f"{next(iter(every.values())).path} is empty"
        if len(every) > 1:
            message += ", and so are the other logs"
        raise SetupError(message)
    rank_statuses = [
        _rank_status(rank, its_files, *statuses.get(-1 if rank is None else rank, (None, None)))
        for rank, its_files in files
    ]
    missing = found.missing()
    cause = first_cause(rank_statuses, missing)
    if cause and not (cause.failure and cause.failure.signature.role == "first"):
        earlier = [
            _with_survived_cause(each, its_files) for each, (_, its_files) in zip(rank_statuses, files, strict=True)
        ]
        if earlier != rank_statuses:
            rank_statuses = earlier
            cause = replace(first_cause(earlier, missing) or cause, is_certain=False)
        else:
            cause = _recorded_cause(found) or cause
    cause = cause or _recorded_cause(found)
    roles = {each.rank: role_of(each, cause) for each in rank_statuses if each.rank is not None}
    roles = dict(sorted((roles | dict.fromkeys(missing if cause else (), "missing")).items()))
    tails = tails_of(_some_of(found) if cause else found, reader)
    state = state_of(found, tails, {rank: status for rank, (status, _) in statuses.items()}, is_complete=is_complete)
    if not cause and state.name in ("stopped", "cannot tell"):
        cause = _last_critical_line(tails)
    if cause:
        place = f" after {state.tail.step}" if state.tail and state.tail.step else ""
        state = State("stopped" if cause.code == "stopped" else "failed", f"it ended{place}", state.tail)
    diagnosis = Diagnosis(cause, roles, state)
    file = every.get(cause.log) if cause and cause.log else state.tail and state.tail.file
    return _placed(diagnosis, file) if file else diagnosis


def _size_of(text: Text) -> int:
    with Log(text) as log:
        return log.size()


def _last_critical_line(tails: list[Tail]) -> Cause | None:
    """MindSpore also logs errors so that are then caught, so this counts only once the job has stopped."""
    for tail in reversed(tails):
        if line := tail.critical_line:
            failure = Failure(SIGNATURES["exception"], line.strip()[:500])
            who = "the job" if tail.rank is None else f"rank {tail.rank}"
            return Cause("exception", f"{who} failed: {failure.line}", tail.rank, tail.file.text, failure, False)
    return None


def record_cause(path: Path, cause: Cause) -> None:
    """What only a live launch can see, such as a hang."""
    with suppress(SetupError):
        if path.parent.is_dir():
            write_json(path, {"format": 1, "code": cause.code, "message": cause.message, "rank": cause.rank})


def _some_of(found: LogSet) -> LogSet:
    ranks = sorted(found.logs)
    return replace(found, logs={rank: found.logs[rank] for rank in ranks[:1] + ranks[-1:]})


def _recorded_cause(found: LogSet) -> Cause | None:
    causes = []
    for file in found.endings:
        with suppress(ValueError, LookupError, TypeError), Log(file.text) as stored:
            entry = json.loads(stored.read(0, -1))
            rank = None if entry["rank"] is None else int(entry["rank"])
            log = next((each.text for each in found.logs.get(rank or 0, ())), None)
            suspects = () if rank is None else (rank,)
            causes.append(Cause(SIGNATURES[entry["code"]].code, str(entry["message"]), rank, log, suspects=suspects))
    return min(causes, key=lambda cause: cause.rank is None, default=None)


def _files_by_rank(found: LogSet) -> list[tuple[int | None, list[LogFile]]]:
    logs = {rank: list(files) for rank, files in found.logs.items()}
    for pid, file in found.plogs:  # many jobs share CANN's folder
        logs.get(found.ranks_by_pid.get(pid, -1), []).append(file)
    unnamed = [*found.others, *(file for _, file in found.plogs)]
    if logs:  # a launcher may tag only some lines of a file
        unnamed = [file for file in found.others if file.text != file.whole]
    return [*logs.items(), *((None, [file]) for file in [*found.schedulers, *unnamed])]


def _rank_status(rank: int | None, files: list[LogFile], status: int | None, ended: float | None) -> RankStatus:
    """CANN's log often has the cause of which a worker's has only the wrapper."""
    rank_statuses = []
    for file in files:
        with Log(file.text) as log:
            rank_statuses.append(RankStatus(rank, file.text, failure_of(log), status, ended))

    def telling(rank_status: RankStatus) -> int:
        signature = rank_status.failure and rank_status.failure.signature
        return ("first", "echo", "wrapper").index(signature.role) if signature else 3

    is_well = rank_statuses[0].failure is None and status is None and files[0].path.name.startswith("worker_")
    best = min(rank_statuses, key=telling)
    return rank_statuses[0] if is_well and telling(best) == 2 else best


def _with_survived_cause(rank_status: RankStatus, files: list[LogFile]) -> RankStatus:
    if rank_status.rank is None or rank_status.status == 0:
        return rank_status
    for file in files:
        with Log(file.text) as log:
            if failure := survived_cause(log):
                return replace(rank_status, log=file.text, failure=failure)
    return rank_status


def line_findings(found: LogSet, reader: StepReader | None) -> Iterator[LogFinding]:
    """Each finding names the rank that shows it first, unless all do."""
    tails = tails_of(found, reader)
    weights = save = None
    nans = []
    for tail in reversed(tails):
        with Log(tail.file.text) as log:
            weights = weights or unloaded_weights(log, tail.rank)
            save = save or first_failed_save(log, tail.rank)
            if tail.step:
                nans.append(first_nan(log, tail, reader))
    yield from filter(None, (weights, save))
    if nan := min(filter(None, nans), key=lambda each: each.step or 0, default=None):
        is_shared = sum(bool(each and each.step == nan.step) for each in nans) == len(nans)
        yield replace(nan, rank=None) if is_shared else replace(nan, message=f"on rank {nan.rank}, {nan.message}")


def _placed(diagnosis: Diagnosis, file: LogFile) -> Diagnosis:
    """Finds the cause's line in the user's own file, since the copies will be deleted."""
    cause = diagnosis.cause
    failure = cause and cause.failure
    with Log(file.whole) as log:
        has_lost_lines = diagnosis.state.name in ("stopped", "failed") and not (failure and failure.exception)
        remark = log.why_incomplete() if has_lost_lines else None
        line = _line_number(log, file, failure.line, failure.offset) if failure else None
    return replace(diagnosis, cause=cause and replace(cause, log=file.path), line=line, remark=remark)


def _line_number(log: Log, file: LogFile, text: str, offset: int) -> int | None:
    phrase = max(re.findall(r"[ -~]+", text[:200]), key=len, default=text).encode()  # the same in any encoding
    for start, _ in log.lines_with(phrase, offset):
        if file.source is None or source_of(log.read(start, 300).decode(errors="replace")) == file.source:
            return log.line_number(start)
    return None
