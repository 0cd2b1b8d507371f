"""How each log ends: its last step, and what follows that."""

import re
from dataclasses import dataclass
from math import isfinite

from msctx.run.logs.folders import LogFile, LogSet
from msctx.run.logs.formats import KNOWN_FORMATS, message_of
from msctx.run.logs.progress import LoggedStep, StepReader, last_steps
from msctx.run.logs.reader import Log, time_of

SILENT_SECONDS = 600

_END_BYTES = 2**15
_COMPILE_SECONDS = 3600
_SILENT_LINES = 5
_ORPHANS = ("main process disappeared", "has exited, summary process will exit")  # said by a dead rank's helpers
_KILLED = re.compile(
    r"(?:\S+: line \d+: +\d+ |\[\d+\][+-]? +|\S+: +\d+ )?(?:Killed|Terminated|已杀死|已终止)(?: {2}.*| python.*)?$"
    r"|.*(?:\*\*\* (?:JOB|STEP) .* CANCELLED|Detected \d+ oom.kill|: task \d+: (?:Killed|Out Of Memory))"
)
_CRITICAL = re.compile(r"\[CRITICAL\] | - CRITICAL - ")


@dataclass(frozen=True, eq=False)
class Tail:
    rank: int | None
    file: LogFile
    step: LoggedStep | None
    has_reached_the_end: bool | None  # None: its lines give no total
    is_closed: bool
    always_closes: bool  # its trainer has a closing line of its own
    has_begun_again: bool  # another run follows the closing line
    killed_by: str | None  # what shows it
    critical_line: str | None
    written: float  # the file's time
    stamp: float | None  # the last line's
    patience: float  # the seconds for which it may be silent

    @property
    def ends_in_nan(self) -> bool:
        return bool(self.step and not isfinite(self.step.loss or 0))


def tails_of(found: LogSet, reader: StepReader | None) -> list[Tail]:
    """A launcher's own output holds no steps, but may say that the job was killed."""
    beside = [file for file in found.others if found.logs and _killed_by(_last_lines(file))]
    return [_tail(rank, file, reader) for rank, file in (*found.outputs, *((None, file) for file in beside))]


def _last_lines(file: LogFile) -> list[str]:
    with Log(file.text) as log:
        return log.last_lines(_END_BYTES)


def _tail(rank: int | None, file: LogFile, reader: StepReader | None) -> Tail:
    with Log(file.text) as log:
        steps = last_steps(log, reader=reader)
        offset, line, step = next(steps, (0, "", None))
        _, earlier_line, earlier = next(steps, (0, "", None))
        ending = log.last_lines(min(log.size() - offset, _END_BYTES))
        far_back = [each for _, each in log.lines_with(b"Training Over!", offset, log.size() - _END_BYTES)]
    after_closing = _after_closing([*far_back, *ending], reader if step else None)
    has_begun_again = after_closing is not None and _is_another_run(after_closing, reader)
    interval = (time_of(line) or 0) - (time_of(earlier_line) or time_of(line) or 0)
    return Tail(
        rank,
        file,
        step,
        has_reached_the_end=_has_reached_the_end(step, earlier),
        is_closed=after_closing is not None and not has_begun_again,
        always_closes=bool(reader and reader.format.always_closes),
        has_begun_again=has_begun_again,
        killed_by=_killed_by(ending) or (_orphaned(ending) if after_closing is None else None),
        critical_line=next(filter(_CRITICAL.search, ending), None),
        written=file.path.stat().st_mtime,
        stamp=next(filter(None, map(time_of, reversed(ending))), time_of(line)),
        patience=max(SILENT_SECONDS, _SILENT_LINES * interval) if step and not has_begun_again else _COMPILE_SECONDS,
    )


def _after_closing(lines: list[str], reader: StepReader | None) -> list[str] | None:
    """Returns the last closing line and those after it. Without a step, a script's `done` may be that of anything."""
    formats = [reader.format] if reader else KNOWN_FORMATS[:1]
    closings = (
        index for index, line in enumerate(lines) if any(each.closing.match(message_of(line)) for each in formats)
    )
    last = max(closings, default=None)
    return None if last is None else lines[last:]


def _is_another_run(lines: list[str], reader: StepReader | None) -> bool:
    closed, *later = (time_of(line) for line in lines)
    is_much_later = bool(closed) and any(each and each - (closed or 0) > _COMPILE_SECONDS for each in later)
    return is_much_later or any(map((reader or StepReader(KNOWN_FORMATS[0])).opens, lines))


def _has_reached_the_end(step: LoggedStep | None, earlier: LoggedStep | None) -> bool | None:
    """A job may log only some of its steps, or count them from 0."""
    if not step or not step.total:
        return None
    stride = step.number - earlier.number if earlier else 1
    return step.total - step.number < max(stride, 2)


def _killed_by(lines: list[str]) -> str | None:
    line = next((each.strip() for each in lines[-20:] if _KILLED.match(each.strip()[:500])), None)
    return line and f"it was killed: {line[:200]}"


def _orphaned(lines: list[str]) -> str | None:
    is_orphaned = any(phrase in line for line in lines for phrase in _ORPHANS)
    return "its helper processes saw it vanish, so it was probably killed" if is_orphaned else None
