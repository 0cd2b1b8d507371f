"""What is wrong with a job that runs, and the findings that its whole series of steps shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite, log
from statistics import median

from msctx.run.logs.series import Curve, Series

_SPIKE_HISTORY = 100
_SPIKE_STRIDE = 20
_SPIKE_DEVIATIONS = 12
_SPIKE_RATIO = 1.5
_SPIKE_RISE = 0.25
_OVERFLOWS = 10
_OVERFLOWS_AT_THE_START = 33  # a dynamic loss scale may have to halve from 2**32 down
_ZERO_LINES = 5
_NEARLY_ZERO = 0.01  # from here a loss may be rounded to 0
_CLIMB_LINES = 10
_CLIMB_RATIO = 1.5
_CLIMB_RISE = 0.5
_GUESSING_LINES = 20
_FAR_ABOVE_GUESSING = 1.0  # random weights start a little above ln(vocabulary)
_STEPS_ABOVE_GUESSING = 200
_NEAR_GUESSING = 0.9
_LARGEST_VOCABULARY = 300_000
_REPEATED_LINES = 20
_REPEATED_SHARE = 0.01
_DRIFT_LINES = 20
_DRIFT_RATIO = 1.15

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
    "loss-zero": (
        f"The loss is exactly 0 in the last {_ZERO_LINES} lines or more, so no token counts in it.",
        "`msctx rehearse --build-only` shows which tokens count; in a pipeline, give the logs of every stage",
    ),
    "loss-climbs": (
        f"The loss has risen to over {_CLIMB_RATIO} times its lowest level, and stays there.",
        "resume from a save before that step, with a lower learning rate, a longer warm-up, or clipping",
    ),
    "worse-than-guessing": (
        "The loss stays above ln(vocabulary), which a model gets that gives each token the same chance.",
        "`msctx rehearse --build-only` compares the model's logits, and shows its labels",
    ),
    "starts-untrained": (
        "A fine-tuning job begins with about the loss of guessing, so it does not start from the trained model.",
        "`msctx rehearse --build-only` counts the weights that are loaded, and compares the model's logits",
    ),
    "resume-differs": (
        f"Steps that ran again after a resume have losses that differ by over {_REPEATED_SHARE:.0%}, so the job did "
        "not go on with the same weights, optimizer state or data.",
        "resume with `msctx launch --resume`, which says what has changed; a script must restore its data's position",
    ),
    "save-failed": (
        "The trainer could not save, and went on. What it has learnt since its last whole save may be lost.",
        "look at the folder's space and rights; on several hosts start with `msctx launch`, which tests the folder",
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
    likely_cause: str | None = None  # from the config

    def __str__(self) -> str:
        return self.message + (f"; the likely cause: {self.likely_cause}" if self.likely_cause else "")


@dataclass(frozen=True)
class ModelFacts:
    """What the config says of the model. The log's own statements count where it says nothing."""

    vocabulary: int | None = None
    fine_tunes: bool = False
    lacks_last_stage: bool = False  # the logs are only of stages that have no loss


def findings_in(series: Series, model: ModelFacts) -> Iterator[LogFinding]:
    """These hold for the whole job, so they name no rank."""
    vocabulary = model.vocabulary or series.facts.get("vocabulary")
    fine_tunes = model.fine_tunes or "fine_tunes" in series.facts
    climb = _climb(series)
    found = {
        "loss-nan": _nan(series),
        "loss-zero": None if model.lacks_last_stage else _zero(series),
        "worse-than-guessing": _worse_than_guessing(series, vocabulary),
        "starts-untrained": _untrained(series, vocabulary) if fine_tunes and vocabulary else None,
        "loss-climbs": climb,
        "loss-spike": None if climb else _spike(series),
        "resume-differs": _other_losses(series),
        "overflow": _overflow(series),
        "step-time-drift": _drift(series),
    }
    return (LogFinding(code, each[0], None, each[1]) for code, each in found.items() if each)


def _zero(series: Series) -> tuple[int, str] | None:
    losses = series.loss.values
    first = next((index + 1 for index in reversed(range(len(losses))) if losses[index] != 0), 0)
    if len(losses) - first < _ZERO_LINES or (first and abs(losses[first - 1]) < _NEARLY_ZERO):
        return None
    step = series.loss.steps[first]
    return step, f"the loss is exactly 0 from step {step:,} on"


def _worse_than_guessing(series: Series, vocabulary: int | None) -> tuple[int, str] | None:
    is_of_language = series.reader is not None and series.reader.format.is_of_language_models
    losses = [loss for loss in series.loss.values if isfinite(loss)]
    if not (vocabulary or is_of_language) or len(losses) < _GUESSING_LINES:
        return None
    guessing = log(vocabulary or _LARGEST_VOCABULARY)
    recent = losses[len(losses) // 2 :]
    has_had_time = series.number - series.loss.steps[0] >= _STEPS_ABOVE_GUESSING
    if min(recent) <= guessing + (0 if has_had_time else _FAR_ABOVE_GUESSING):
        return None
    among = f"among {vocabulary:,} tokens gives {guessing:.3g}" if vocabulary else f"gives at most {guessing:.3g}"
    return series.loss.steps[0], f"the loss stays at about {median(recent):.3g}, and guessing {among}"


def _untrained(series: Series, vocabulary: int) -> tuple[int, str] | None:
    first = series.loss.values[:3]
    if len(first) < 3 or not min(first) > _NEAR_GUESSING * log(vocabulary):
        return None
    message = f"this fine-tuning job starts with a loss of {first[0]:.3g}, and guessing gives {log(vocabulary):.3g}"
    return series.loss.steps[0], message


def _climb(series: Series) -> tuple[int, str] | None:
    kept = [(step, loss) for step, loss in series.loss if isfinite(loss)]
    width = max(_CLIMB_LINES, len(kept) // 50)
    starts = range(len(kept) % width, len(kept), width)
    levels = [(kept[start][0], median(loss for _, loss in kept[start : start + width])) for start in starts]
    if len(levels) < 4:
        return None
    lowest = min(level for _, level in levels)
    limit = max(lowest * _CLIMB_RATIO, lowest + _CLIMB_RISE)
    last_below = max(index for index, (_, level) in enumerate(levels) if level <= limit)
    if last_below >= len(levels) - 2:
        return None
    step = levels[last_below + 1][0]
    return step, f"the loss has climbed from {lowest:.4g} to {levels[-1][1]:.4g}, and stays high from step {step:,} on"


def _other_losses(series: Series) -> tuple[int, str] | None:
    """Each resume is judged by its first repeated steps, since small differences grow."""
    for restart, repeated in series.repeated.items():
        first = [each for each in repeated[:_REPEATED_LINES] if isfinite(each.before) and isfinite(each.after)]
        shares = [abs(each.after - each.before) / abs(each.before or 1) for each in first]
        if len(shares) > 1 and median(shares) > _REPEATED_SHARE:
            worst = first[shares.index(max(shares))]
            losses = f"step {worst.step:,} had {worst.before:.4g} before, and {worst.after:.4g} now"
            return restart, f"after the resume at step {restart:,}, the same steps give other losses: {losses}"
    return None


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
    return f"### {code} (a finding)\n\n{meaning} What to do: {help}.\n"
