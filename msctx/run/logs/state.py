"""Whether a job with no error ended well, still runs, or stopped. It ended well only on evidence of that."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Literal

from msctx.run.logs.folders import LogFile, LogSet
from msctx.run.logs.progress import LoggedStep, is_closing, last_steps
from msctx.run.logs.reader import Log, time_of
from msctx.run.logs.stacks import running_wrappers

_END_BYTES = 2**13
_SILENT_SECONDS = 600
_COMPILE_SECONDS = 3600
_SILENT_LINES = 5
_ORPHANS = ("main process disappeared", "has exited, summary process will exit")  # said by a dead rank's helpers


@dataclass(frozen=True)
class Tail:
    """How one log ends."""

    rank: int | None
    file: LogFile
    step: LoggedStep | None
    has_reached_the_end: bool  # as far as its lines show
    is_closed: bool
    is_orphaned: bool
    silent_seconds: float
    patience: float

    @property
    def ends_in_nan(self) -> bool:
        return bool(self.step and not isfinite(self.step.loss or 0))


@dataclass(frozen=True)
class State:
    name: Literal["ended well", "still running", "stopped", "failed"]
    message: str
    tail: Tail | None = None  # of the log that has come furthest
    was_killed: bool = False


def tails_of(found: LogSet) -> list[Tail]:
    return [_tail(rank, file) for rank, file in found.outputs]


def state_of(found: LogSet, tails: list[Tail], statuses: Mapping[int, int]) -> State:
    stepping = [each for each in tails if each.step]
    lead = max(stepping, key=lambda each: each.step.number if each.step else 0, default=None)
    place = f"at {lead.step}" if lead else "before any logged step"
    ended_well = f"ended well {place}" if lead else "ended well"
    if statuses and statuses.keys() >= found.logs.keys() and not any(statuses.values()):
        return State("ended well", f"{ended_well}: every rank here exited with 0", lead)
    closers = stepping or [each for each in tails if each.is_closed]
    if closers and all(each.is_closed for each in closers):
        if lead is None or lead.has_reached_the_end:
            return State("ended well", f"{ended_well}, with the trainer's closing line", lead)
        return State(
            "stopped", f"stopped {place} with no error; its trainer closed early, as on a request to stop", lead
        )
    if any(each.is_orphaned and not each.is_closed for each in tails):
        message = f"stopped {place} with no error; its helper processes saw it vanish, so it was probably killed"
        return State("stopped", message, lead, was_killed=True)
    silent = min((each.silent_seconds for each in tails), default=0)
    if any(running_wrappers(each.path.parent) for each in found.events):
        return State("still running", f"still running, {place}; its last line is {duration(silent)} old", lead)
    if any(each.silent_seconds < each.patience for each in stepping or tails) or silent < _SILENT_SECONDS:
        message = f"still running, or stopped just now, {place}; its last line is {duration(silent)} old"
        return State("still running", message, lead)
    message = f"stopped {place} with no error, {duration(silent)} ago"
    if lead and lead.has_reached_the_end:
        message += "; it has no closing line, so its last save may be incomplete"
    return State("stopped", message, lead)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{1 if unit == 'h' else 0}f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _tail(rank: int | None, file: LogFile) -> Tail:
    with Log(file.text) as log:
        steps = last_steps(log)
        offset, line, step = next(steps, (0, "", None))
        _, earlier_line, earlier = next(steps, (0, "", None))
        ending = log.last_lines(min(log.size() - offset, _END_BYTES))
        is_closed = any(map(is_closing, ending)) or log.find([b"Training Over!"], offset) is not None
    # A copy's file is new, and its lines are not.
    times = [file.path.stat().st_mtime, next(filter(None, map(time_of, reversed(ending))), time_of(line))]
    interval = (time_of(line) or 0) - (time_of(earlier_line) or time_of(line) or 0)
    stride = step.number - earlier.number if step and earlier else 1
    return Tail(
        rank,
        file,
        step,
        has_reached_the_end=bool(step and (step.total or 0) - step.number < max(stride, 2)),
        is_closed=is_closed,
        is_orphaned=any(phrase in line for line in ending for phrase in _ORPHANS),
        silent_seconds=time.time() - min(filter(None, times), default=0),
        patience=max(_SILENT_SECONDS, _SILENT_LINES * interval) if step else _COMPILE_SECONDS,
    )
