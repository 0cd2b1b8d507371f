"""Whether a job with no error ended well, still runs, or stopped. Where the evidence does not decide, it says so."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msctx.run.logs.folders import LogSet
from msctx.run.logs.stacks import running_wrappers
from msctx.run.logs.tails import SILENT_SECONDS, Tail

StateName = Literal["ended well", "still running", "stopped", "failed", "cannot tell"]

_LARGEST_ZONE_SECONDS = 26 * 3600
_ZONE_SECONDS = 1800  # time zones differ by a multiple of this
_CLOCK_SECONDS = 120  # by which two hosts' clocks may differ


@dataclass(frozen=True)
class State:
    name: StateName
    message: str
    tail: Tail | None = None  # of the log that has come furthest
    was_killed: bool = False
    may_go_on: bool = False  # its logs may still grow


def state_of(found: LogSet, tails: list[Tail], statuses: Mapping[int, int], *, is_complete: bool = False) -> State:
    """`is_complete`: the run's record says that the trainer took its last step."""
    stepping = [each for each in tails if each.step]
    lead = max(stepping, key=lambda each: each.step.number if each.step else 0, default=None)
    place = f"at {lead.step}" if lead else "before any logged step"
    ended_well = f"ended well {place}" if lead else "ended well"
    is_short = lead is not None and lead.has_reached_the_end is False
    if is_complete:
        return State("ended well", f"{ended_well}: the trainer took its last step", lead)
    if statuses and statuses.keys() >= found.logs.keys() and not any(statuses.values()):
        if is_short:
            return State("stopped", f"stopped {place}, although every rank here exited with 0", lead)
        return State("ended well", f"{ended_well}: every rank here exited with 0", lead)
    if killer := next(filter(None, (each.killed_by for each in tails)), None):
        return State("stopped", f"stopped {place} with no error; {killer}", lead, was_killed=True)
    closers = stepping or [each for each in tails if each.is_closed]
    if closers and all(each.is_closed for each in closers):
        if is_short:
            return State("stopped", f"stopped {place} with no error; its trainer closed early", lead)
        return State("ended well", f"{ended_well}, with the trainer's closing line", lead)
    if any(each.has_begun_again for each in tails):
        return _without_an_end(found, [each for each in tails if each.has_begun_again], "before a step of its last run")
    return _without_an_end(found, tails, place, lead)


def _without_an_end(found: LogSet, tails: list[Tail], place: str, lead: Tail | None = None) -> State:
    now = time.time()
    age = min((now - each.written for each in tails), default=0)
    if any(running_wrappers(each.path.parent) for each in found.events):
        return State("still running", f"still running, {place}; its log is {duration(age)} old", lead, may_go_on=True)
    has_steps = any(each.step for each in tails)
    fresh = [
        each for each in tails if now - each.written < (each.patience if each.step or not has_steps else SILENT_SECONDS)
    ]
    if any(_clocks_agree(each) for each in fresh) or not tails:
        message = f"still running, or stopped just now, {place}; its last line is {duration(age)} old"
        return State("still running", message, lead, may_go_on=True)
    if doubtful := next(filter(_may_be_in_another_zone, fresh), None):
        gap = duration(abs(doubtful.written - (doubtful.stamp or 0)))
        message = (
            f"cannot tell whether it still runs, {place}: its last time stamp and its file's time are {gap} apart, "
            "as in a copy, or in another time zone"
        )
        return State("cannot tell", message, lead, may_go_on=True)
    if lead and lead.has_reached_the_end is not False and not lead.always_closes:
        return State(
            "cannot tell", f"cannot tell how it ended, {place}: the log has no error, and no closing line", lead
        )
    silent = min(now - _last_line_time(each, is_fresh=bool(fresh)) for each in tails)
    message = f"stopped {place} with no error, {duration(silent)} ago"
    if lead and lead.has_reached_the_end:
        message += "; it has no closing line, so its last save may be incomplete"
    return State("stopped", message, lead)


def _last_line_time(tail: Tail, *, is_fresh: bool) -> float:
    """A copy's file is new, and its lines are not."""
    is_a_copy = tail.stamp and (is_fresh or tail.written - tail.stamp > _LARGEST_ZONE_SECONDS)
    return tail.stamp if tail.stamp and is_a_copy else tail.written


def _clocks_agree(tail: Tail) -> bool:
    return tail.stamp is None or -_CLOCK_SECONDS < tail.written - tail.stamp < tail.patience


def _may_be_in_another_zone(tail: Tail) -> bool:
    gap = tail.written - (tail.stamp or 0)
    off_the_hour = abs(gap - round(gap / _ZONE_SECONDS) * _ZONE_SECONDS)
    return gap < 0 or (gap < _LARGEST_ZONE_SECONDS and off_the_hour < _CLOCK_SECONDS)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{1 if unit == 'h' else 0}f} {unit}"
    return f"{max(seconds, 0):.0f} s"
