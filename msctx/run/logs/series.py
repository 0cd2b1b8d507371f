"""A job's steps over all its attempts, and where its wall time went."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from msctx.run.logs.formats import message_of
from msctx.run.logs.progress import LoggedStep, StepReader
from msctx.run.logs.reader import time_of

_SAVING = re.compile(r"(?i)\bsav(ing|ed?) (the |model |a )?(ckpt|checkpoint|state|model)")
_RESTART_SECONDS = 5  # no job starts again sooner
_LONGEST_LAG = 32  # in lines, by which another rank in the same file may be behind
_RATE = re.compile(r"(?<![\d.])(\d{1,9}(?:\.\d+)?) samples/s/p")
# What MindFormers and MindSpore state of the job. The first statement counts.
_FACTS = {
    "sequence": re.compile(r"""['"]seq_length['"]: (\d+)"""),
    "vocabulary": re.compile(r"""['"]vocab_size['"]: (\d+)"""),
    "fine_tunes": re.compile(r"""['"]run_mode['"]: ['"]finetune()"""),
    "global_batch": re.compile(r"global_batch_size: (\d+)"),
}
_PEAK = re.compile(r"Actual peak memory usage \(with fragments\): (\d+)M")


@dataclass
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self.steps, self.values, strict=True)

    def add(self, step: int, value: float | None) -> None:
        if value is not None and not (self.steps and self.steps[-1] == step):
            self.steps.append(step)
            self.values.append(value)

    def after(self, step: int) -> dict[int, float]:
        first = bisect_right(self.steps, step)
        return dict(zip(self.steps[first:], self.values[first:], strict=True))

    def forget_after(self, step: int) -> float:
        """Returns the sum of those values."""
        kept = bisect_right(self.steps, step)
        lost = sum(self.values[kept:])
        del self.steps[kept:], self.values[kept:]
        return lost

    def median(self, last: int = 0) -> float | None:
        return median(self.values[-last:]) if self.values else None


@dataclass
class _FirstStep:
    """An attempt's first step line. Its step time includes the compile, so the usual one is counted instead."""

    step: int
    wait: float
    is_kept: bool = True


class RepeatedStep(NamedTuple):
    step: int
    before: float  # its loss
    after: float


class Series:
    """The curves hold the steps that were kept: a restart from an earlier save forgets those after it."""

    def __init__(self) -> None:
        self.loss = Curve()
        self.gradient_norm = Curve()
        self.overflow = Curve()
        self.seconds = Curve()  # of one step, without those that compile
        self.samples_per_second = Curve()  # of one device, as MindFormers prints it
        self.last: LoggedStep | None = None
        self.number = 0  # of the last step, across epochs
        self.restarts: list[int] = []  # the first step that each logged
        self.saves: list[int] = []  # the step that each followed
        self.repeated: dict[int, list[RepeatedStep]] = {}  # by the first step of each resume
        self.reader: StepReader | None = None
        self.facts: dict[str, int] = {}
        self.peak_mib: int | None = None
        self.began: float | None = None
        self.ended: float | None = None
        self._work = Curve()  # the seconds that went into the steps up to each line
        self._spent = dict.fromkeys(("steps", "start", "saves", "restarts", "repeated steps", "other"), 0.0)
        self._starts: list[_FirstStep] = []
        self._kept_starts: list[_FirstStep] = []
        self._forgotten: dict[int, float] = {}  # the losses of the steps that the last restart went back over
        self._behind: list[tuple[LoggedStep, float | None]] = []  # lines of a restart, or of a slower rank
        self._stride = 1  # steps from one line to the next
        self._stepped_at: float | None = None
        self._epochs_before = 0  # their steps, where lines do not say how long an epoch is
        self._is_starting = self._has_saved = self._compiles = False

    def read_attempt(self, lines: Iterable[str], reader: StepReader | None) -> None:
        self.begin_attempt(reader)
        self.read(lines)
        self._take_those_behind()

    def begin_attempt(self, reader: StepReader | None) -> None:
        self.reader = reader or self.reader
        self._is_starting = True

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            now = time_of(line)
            if now and (self.ended is None or now >= self.ended):
                self.began = self.began or now
                self.ended = now
            if self.reader and ("oss" in line or "ime" in line) and (step := self.reader.step_in(line)):
                self._sort_out(step, now)
            elif "samples/s/p" in line and not self._compiles and (rate := _RATE.search(line)):
                self.samples_per_second.add(self.number, float(rate[1]))
            elif "av" in line and _SAVING.search(message_of(line)):
                self._see_save()
            elif "peak" in line and (peak := _PEAK.search(line)):
                self.peak_mib = max(self.peak_mib or 0, int(peak[1]))
            sought = _FACTS if self._compiles or self._is_starting else {}
            for name, pattern in sought.items():
                if fact := pattern.search(line):
                    self.facts.setdefault(name, int(fact[1] or 1))

    def _see_save(self) -> None:
        if not self._has_saved and not self._is_starting:
            self.saves.append(self.number)
        self._has_saved = True

    def _sort_out(self, step: LoggedStep, now: float | None) -> None:
        """A step that goes back is a restart, unless the lines soon go on from the furthest step."""
        number = self._number_of(step)
        is_much_later = now and self._stepped_at and now - self._stepped_at > self._longest_pause
        if self._is_starting or is_much_later:
            self._take_those_behind()
            self._take(step, now)
        elif number < self.number or (self._behind and number == self.number):
            self._behind.append((step, now))
            if len(self._behind) > _LONGEST_LAG:
                self._take_those_behind()
        else:
            has_caught_up = len(self._behind) > 2 and self._number_of(self._behind[-1][0]) == self.number
            if has_caught_up and not now:
                self._take_those_behind()
            self._behind.clear()
            self._take(step, now)

    @property
    def _longest_pause(self) -> float:
        return max(_RESTART_SECONDS, 3 * self.seconds.values[-1] if self.seconds.values else 0)

    def _take_those_behind(self) -> None:
        behind, self._behind = self._behind, []
        if len(behind) > 1:  # a single line is a summary, or a slower rank's last
            for step, now in behind:
                self._take(step, now)

    def _number_of(self, step: LoggedStep) -> int:
        if step.in_epoch is None:
            return self.number + 1
        return self._steps_before(step) + step.number

    def _steps_before(self, step: LoggedStep) -> int:
        last = self.last
        begins_an_epoch = last and step.per_epoch is None and (step.epoch or 0) > (last.epoch or 0)
        return self.number if last and begins_an_epoch and step.number <= last.number else self._epochs_before

    def time_spent(self) -> dict[str, float] | None:
        """The parts are in seconds, and add up to the time from the first line to the last."""
        usual = self.seconds.median()
        if not (self.began and self.ended and self._stepped_at and self.ended > self.began and usual is not None):
            return None
        spent = dict(self._spent)
        spent["steps"] += sum(self._work.values)
        for start in self._starts:
            work = min(start.wait, usual * min(self._stride, start.step))
            spent["start" if start is self._starts[0] else "restarts"] += start.wait - work
            spent["steps" if start.is_kept else "repeated steps"] += work
        last = "saves" if self._has_saved else "other"
        if self._is_starting:
            last = "restarts"
        spent[last] += self.ended - self._stepped_at
        return spent

    def _take(self, step: LoggedStep, now: float | None) -> None:
        number = self._number_of(step)
        self._epochs_before = self._steps_before(step)
        if self._is_starting or number < self.number:  # several runs may have written to one file
            self._start(number, now)
        elif number > self.number:
            self._advance(number, step, now)
        self.last = step
        self.number = number
        self.loss.add(number, step.loss)
        if step.loss is not None and number in self._forgotten:
            repeated = RepeatedStep(number, self._forgotten.pop(number), step.loss)
            self.repeated.setdefault(self.restarts[-1], []).append(repeated)
        self.gradient_norm.add(number, step.gradient_norm)
        self.overflow.add(number, step.overflows)
        if step.seconds is not None and not self._compiles:
            self.seconds.forget_after(number - 1)  # it may stand on a line of its own
            self.seconds.add(number, step.seconds)

    def _start(self, number: int, now: float | None) -> None:
        if self.last:
            self.restarts.append(number)
        is_a_resume = bool(self.loss.steps) and number > self.loss.steps[0]
        self._forgotten = self.loss.after(number - 1) if is_a_resume else {}
        del self.saves[bisect_right(self.saves, number) :]
        self._spent["repeated steps"] += self._work.forget_after(number - 1)
        for curve in (self.loss, self.gradient_norm, self.overflow, self.seconds, self.samples_per_second):
            curve.forget_after(number - 1)
        while self._kept_starts and self._kept_starts[-1].step >= number:
            self._kept_starts.pop().is_kept = False
        if now and self.began:
            self._starts.append(_FirstStep(number, max(now - (self._stepped_at or self.began), 0)))
            self._kept_starts.append(self._starts[-1])
        self._stepped_at = now or self._stepped_at
        self._is_starting = False
        self._has_saved = False
        self._compiles = True

    def _advance(self, number: int, step: LoggedStep, now: float | None) -> None:
        steps = number - self.number
        self._stride = steps if self._compiles else self._stride
        if now and self._stepped_at and now >= self._stepped_at:
            elapsed = now - self._stepped_at
            recent = self.seconds.values[-1] if self._has_saved and self.seconds.values else None
            each = step.seconds or recent or elapsed / steps
            work = min(elapsed, each * steps)
            self._work.add(number, work)
            self._spent["saves" if self._has_saved else "other"] += elapsed - work
            self.seconds.add(number, each)
        self._stepped_at = now or self._stepped_at
        self._has_saved = self._compiles = False
