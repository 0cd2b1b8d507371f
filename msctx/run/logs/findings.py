"""What is wrong with a job that runs: its loss, its overflow, its step time and its weights."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import median

from msctx.diagnostics import some_of
from msctx.job.weights import ADAPTER, COUNTER, OPTIMIZER_STATE, TRAINING_STATE
from msctx.run.logs.progress import LoggedStep, first_step_offset, step_in
from msctx.run.logs.reader import Log
from msctx.run.logs.series import Curve, Series
from msctx.run.logs.state import Tail

_SPIKE_HISTORY = 100
_SPIKE_STRIDE = 20
_SPIKE_DEVIATIONS = 12
_SPIKE_RATIO = 1.5
_SPIKE_RISE = 0.25
_OVERFLOWS = 10
_OVERFLOWS_AT_THE_START = 33  # a dynamic loss scale may have to halve from 2**32 down
_DRIFT_LINES = 20
_DRIFT_RATIO = 1.15
_VERDICT = re.compile(r"Network parameters (are )?(not )?loaded|load checkpoint unified")
_COUNTED = re.compile(r"(\d+) parameters in the 'net' are not loaded")
_LISTED = re.compile(
    r"(?P<own>Network parameters are not loaded: \(?|not loaded in the network: |\] )[\[{](?P<names>'[^\]}]*)"
)

# By code: what it means, and what to do.
FINDINGS = {
    "loss-nan": (
        "The loss is NaN or infinite, so these steps teach the model nothing, and later saves may be ruined.",
        "go back to a save from before that step; lower the learning rate, use bfloat16, and look at that step's data",
    ),
    "loss-spike": (
        f"The loss is over {_SPIKE_RATIO} times the median of up to {_SPIKE_HISTORY} lines before it, and far outside "
        "their spread.",
        "if it does not come back, resume from an earlier save, with a lower learning rate or without that data",
    ),
    "overflow": (
        f"{_OVERFLOWS} logged steps in a row overflowed ({_OVERFLOWS_AT_THE_START} at the start), so they changed "
        f"no weight.",
        "use bfloat16 or a dynamic loss scale, and compute the norms and the softmax in float32",
    ),
    "step-time-drift": (
        f"The last steps take over {_DRIFT_RATIO} times as long as the first. Ranks wait for one another, so step "
        f"times "
        "cannot tell which card is slow.",
        "`msctx measure` compares the cards and the links; look also at the dataset, and at other jobs on the hosts",
    ),
    "weights-not-loaded": (
        "Some parameters of the model got no weights from the checkpoint. New adapters and an optimizer's state "
        "do not count.",
        "`msctx rehearse --build-only` lists them; compare the model's layers and names with the checkpoint's",
    ),
}


@dataclass(frozen=True)
class LogFinding:
    code: str
    step: int | None  # the first
    rank: int | None
    message: str


class Alarms:
    """The findings that single lines show, so that `launch` can give them at once."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._nan: LoggedStep | None = None
        self._counted = 0  # by MindSpore, whose next line has the names
        self._unloaded: dict[str, None] = {}
        self._is_in_list = False
        self._has_verdict = False  # of MindFormers on the network. MindSpore's warnings after it are of the optimizer

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if self._is_in_list or self._counted or "loaded" in line or "unified" in line:
                self._read_weights(line)
            if not self._nan and "oss" in line and (step := step_in(line)) and not isfinite(step.loss or 0):
                self._nan = step

    def findings(self, *, final: bool = False) -> Iterator[LogFinding]:
        names = list(self._unloaded)
        if names or (final and self._counted):
            which = f": {some_of(names)}" if names else ""
            message = f"{len(names) or self._counted:,} parameters were not loaded, and stay random{which}"
            yield LogFinding("weights-not-loaded", 0, self._rank, message)
        if self._nan:
            yield LogFinding("loss-nan", self._nan.number, self._rank, f"the loss is {self._nan.loss} at {self._nan}")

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


def first_nan(log: Log, tail: Tail) -> LogFinding | None:
    """A log that ends with a number is searched only for MindFormers' spelling, which keeps 1,000 logs quick."""
    alarms = Alarms(tail.rank)
    phrases = (b"nan", b"NaN", b"inf") if tail.ends_in_nan else (b"loss: nan",)
    for phrase in phrases:
        for _, line in log.lines_with(phrase):
            alarms.read([line])
            if found := next((each for each in alarms.findings() if each.code == "loss-nan"), None):
                return found
    return None


def findings_in(series: Series) -> Iterator[LogFinding]:
    """These hold for the whole job, so they name no rank."""
    for code, find in (
        ("loss-nan", _nan),
        ("loss-spike", _spike),
        ("overflow", _overflow),
        ("step-time-drift", _drift),
    ):
        if found := find(series):
            yield LogFinding(code, found[0], None, found[1])


def _nan(series: Series) -> tuple[int, str] | None:
    steps = [step for step, loss in series.loss if not isfinite(loss)]
    if not steps:
        return None
    since = "it still is" if steps[-1] == series.loss.steps[-1] else f"the last was step {steps[-1]:,}"
    return steps[0], f"the loss is NaN or infinite in {len(steps):,} logged steps from step {steps[0]:,}; {since}"


def _spike(series: Series) -> tuple[int, str] | None:
    losses = series.loss.values
    for start in range(_SPIKE_STRIDE, len(losses), _SPIKE_STRIDE):
        history = [loss for loss in losses[max(start - _SPIKE_HISTORY, 0) : start] if isfinite(loss)] or [0]
        usual = median(history)
        spread = median(abs(loss - usual) for loss in history)
        limit = max(usual + _SPIKE_DEVIATIONS * spread, usual * _SPIKE_RATIO, usual + _SPIKE_RISE)
        for index in range(start, min(start + _SPIKE_STRIDE, len(losses))):
            if isfinite(losses[index]) and losses[index] > limit:
                step = series.loss.steps[index]
                return step, f"the loss jumps to {losses[index]:.4g} at step {step:,}, from about {usual:.4g}"
    return None


def _overflow(series: Series) -> tuple[int, str] | None:
    for first, last in _stretches(series.overflow):
        steps = series.overflow.steps
        if last - first + 1 >= (_OVERFLOWS if first else _OVERFLOWS_AT_THE_START):
            return steps[first], f"every logged step from {steps[first]:,} to {steps[last]:,} overflowed"
    return None


def _stretches(flags: Curve) -> Iterator[tuple[int, int]]:
    first = None
    for index, flag in enumerate([*flags.values, 0]):
        if flag and first is None:
            first = index
        elif not flag and first is not None:
            yield first, index - 1
            first = None


def _drift(series: Series) -> tuple[int, str] | None:
    times: Sequence[float] = series.seconds.values
    lines = min(_DRIFT_LINES, len(times) // 3)
    if lines < 5:
        return None
    before = median(times[:lines])
    now = median(times[-lines:])
    limit = before * _DRIFT_RATIO
    if now <= limit or now - before < 0.01:
        return None
    index = len(times) - lines
    while index and median(times[index - 1 : index - 1 + lines]) > limit:
        index -= 1
    step = series.seconds.steps[next(each for each in range(index, len(times)) if min(times[each : each + 2]) > limit)]
    return step, f"from step {step:,} on, steps are slower: {now:.3g} s now, and {before:.3g} s at first"


def explanation(code: str) -> str:
    meaning, help = FINDINGS[code]
    return f"### {code} (a finding of `report`)\n\n{meaning} What to do: {help}.\n"
