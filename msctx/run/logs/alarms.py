"""The findings that single lines show: weights that were not loaded, a NaN, and a save that failed."""

import re
from collections.abc import Iterable, Iterator
from math import isfinite

from msctx.diagnostics import some_of
from msctx.job.weights import ADAPTER, COUNTER, OPTIMIZER_STATE, TRAINING_STATE
from msctx.run.logs.findings import LogFinding
from msctx.run.logs.formats import message_of
from msctx.run.logs.progress import LoggedStep, StepReader, first_step_offset, step_in
from msctx.run.logs.reader import Log
from msctx.run.logs.tails import Tail

_VERDICT = re.compile(r"Network parameters (are )?(not )?loaded|load checkpoint unified")
_COUNTED = re.compile(r"(\d+) parameters in the 'net' are not loaded")
_LISTED = re.compile(
    r"(?P<own>Network parameters are not loaded: \(?|not loaded in the network: |\] )[\[{](?P<names>'[^\]}]*)"
)
_FAILED_SAVES = ("Error saving checkpoint", "Failed to save the checkpoint")


class Alarms:
    def __init__(self, rank: int | None, reader: StepReader | None = None) -> None:
        self._rank = rank
        self._step_in = reader.step_in if reader else step_in
        self._step: LoggedStep | None = None
        self._failed_save: LogFinding | None = None
        self._nan: LoggedStep | None = None
        self._counted = 0  # by MindSpore, whose next line has the names
        self._unloaded: dict[str, None] = {}
        self._is_in_list = False
        self._has_verdict = False  # of MindFormers on the network. MindSpore's warnings after it are of the optimizer

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if self._is_in_list or self._counted or "loaded" in line or "unified" in line:
                self._read_weights(line)
            if "oss" in line and (step := self._step_in(line)):
                self._step = step
                self._nan = self._nan or (None if isfinite(step.loss or 0) else step)
            elif not self._failed_save and any(phrase in line for phrase in _FAILED_SAVES):
                self._failed_save = _failed_save(self._rank, line, self._step)

    def findings(self, *, final: bool = False) -> Iterator[LogFinding]:
        names = list(self._unloaded)
        if names or (final and self._counted):
            which = f": {some_of(names)}" if names else ""
            message = f"{len(names) or self._counted:,} parameters were not loaded, and stay random{which}"
            yield LogFinding("weights-not-loaded", 0, self._rank, message)
        if self._nan:
            yield LogFinding("loss-nan", self._nan.number, self._rank, f"the loss is {self._nan.loss} at {self._nan}")
        if self._failed_save:
            yield self._failed_save

    def _read_weights(self, line: str) -> None:
        names = []
        if self._has_verdict and not self._is_in_list and "Network parameters" not in line:
            return
        self._has_verdict |= bool(_VERDICT.search(line))
        if self._is_in_list and (item := re.search(r"  - (\S+)$", line)):
            names = [item[1]]
        elif (listed := _LISTED.search(line)) and (self._counted or listed["own"] != "] "):
            self._counted = 0
            names = re.findall(r"'([^']+)'", listed["names"])
            if listed["own"] == "] " and any(map(OPTIMIZER_STATE.search, names)):
                names = []  # this loaded an optimizer, which holds the weights too
        elif counted := _COUNTED.search(line):
            self._counted = int(counted[1])
        self._is_in_list = "Network parameters not loaded:" in line or (self._is_in_list and bool(names))
        expected = (ADAPTER, COUNTER, TRAINING_STATE)
        self._unloaded |= dict.fromkeys(name for name in names if not any(each.search(name) for each in expected))


def unloaded_weights(log: Log, rank: int | None) -> LogFinding | None:
    """Weights are loaded before the first step."""
    early_step = first_step_offset(log, end=2**13)
    if (place := log.find([b"not loaded"], 0, early_step)) is None:
        return None
    alarms = Alarms(rank)
    alarms.read(
        log.lines(log.line_start(max(place - 2**16, 0)), min(first_step_offset(log) or log.size(), place + 2**24))
    )
    return next(alarms.findings(final=True), None)


def first_nan(log: Log, tail: Tail, reader: StepReader | None) -> LogFinding | None:
    """A log that ends with a number is searched only for MindFormers' spelling, which keeps 1,000 logs quick."""
    alarms = Alarms(tail.rank, reader)
    phrases = (b"nan", b"NaN", b"NAN", b"inf") if tail.ends_in_nan else (b"loss: nan",)
    for phrase in phrases:
        for _, line in log.lines_with(phrase):
            alarms.read([line])
            if found := next((each for each in alarms.findings() if each.code == "loss-nan"), None):
                return found
    return None


def first_failed_save(log: Log, rank: int | None) -> LogFinding | None:
    place = log.find([phrase.encode() for phrase in _FAILED_SAVES])
    if place is None:
        return None
    start = log.line_start(place)
    line = next(log.lines(start))
    steps = filter(None, map(step_in, reversed(list(log.lines(log.line_start(max(start - 2**16, 0)), start)))))
    return _failed_save(rank, line, next(steps, None))


def _failed_save(rank: int | None, line: str, after: LoggedStep | None) -> LogFinding:
    when = f" after step {after.number:,}" if after else ""
    return LogFinding(
        "save-failed", after.number if after else None, rank, f"a save failed{when}: {message_of(line)[:300]}"
    )
