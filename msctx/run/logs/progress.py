"""Reads the lines in which a job logs a step."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from math import inf, isfinite, nan

from msctx.run.logs import formats
from msctx.run.logs.formats import FORMATS, KNOWN_FORMATS, PLAIN, LogFormat, message_of
from msctx.run.logs.reader import Log

LOOKED_FOR = "a line with a step and a loss, such as `step 10 loss 2.31` or `step 10/500, loss: 2.31`"

_LARGEST_FLOAT32 = 3.41e38
_SAMPLED_LINES = 24  # at each end of a log
_WHOLE_LOSSES = ("total", "train", "training")


@dataclass(frozen=True)
class LoggedStep:
    in_epoch: int | None  # None: its format has no step
    per_epoch: int | None = None
    epoch: int | None = None  # counted from 1
    epochs: int | None = None
    loss: float | None = None
    seconds: float | None = None
    gradient_norm: float | None = None
    overflows: bool = False

    @property
    def number(self) -> int:
        """Counts across epochs, where the line says how long one is."""
        return max((self.epoch or 1) - 1, 0) * (self.per_epoch or 0) + (self.in_epoch or 0)

    @property
    def total(self) -> int | None:
        return self.per_epoch if self.epoch is None else self.per_epoch and self.epochs and self.per_epoch * self.epochs

    def __str__(self) -> str:
        if self.in_epoch is None:
            return "its last logged step"
        place = f"step {self.number:,}" + (f" of {self.total:,}" if self.total else "")
        has_epochs = self.epoch is not None and self.epochs != 1
        return place + (f" (epoch {self.epoch}{f' of {self.epochs}' if self.epochs else ''})" if has_epochs else "")


@dataclass(frozen=True)
class StepReader:
    """How one job's logs are read. A script may log its evaluation in the same form, under another label."""

    format: LogFormat
    label: str | None = None  # the words before the step, in a script's own lines
    per_epoch: int | None = None
    first_epoch: int = 1
    counts_across_epochs: bool = False  # its steps go on from one epoch to the next

    def step_in(self, line: str) -> LoggedStep | None:
        message = message_of(line)
        found = self.format.step.search(message)
        if not found:
            return None
        fields = found.groupdict()
        if self.format is PLAIN:
            fields = self._of_a_script(message, found)
        elif not self.format.always_closes and formats.OF_AN_EVALUATION.search(message, 0, found.start("loss")):
            return None
        return self._step(fields, message) if fields else None

    def closes(self, line: str) -> bool:
        return bool(self.format.closing.match(message_of(line)))

    def opens(self, line: str) -> bool:
        return bool(self.format.opening and self.format.opening.match(message_of(line)))

    def _of_a_script(self, message: str, found: re.Match[str]) -> dict[str, str | None]:
        losses = list(formats.LOSSES.finditer(message))
        if not losses and not formats.SECONDS.search(message):
            return {}
        before = message[: losses[0].end() if losses else found.end()]
        if formats.OF_AN_EVALUATION.search(before) or formats.OF_AN_ERROR.search(before):
            return {}
        is_another_kind = self.label not in (None, _label(message, found)) and (
            self.per_epoch is None or _whole(found["per_epoch"]) != self.per_epoch
        )
        if is_another_kind:
            return {}
        epoch = formats.EPOCH.search(message)
        return {
            **found.groupdict(),
            "epoch": epoch and epoch[1],
            "epochs": epoch and epoch[2],
            "loss": _loss_of(losses),
        }

    def _step(self, fields: dict[str, str | None], message: str) -> LoggedStep:
        epoch = None if self.counts_across_epochs else _whole(fields.get("epoch"))
        loss = fields.get("loss")
        norm = formats.NORM.search(message)
        return LoggedStep(
            in_epoch=_whole(fields.get("step")),
            per_epoch=_whole(fields.get("per_epoch")),
            epoch=None if epoch is None else epoch + 1 - self.first_epoch,
            epochs=None if epoch is None else _whole(fields.get("epochs")),
            loss=nan if "nan iter" in message and formats.NAN_STEPS.search(message) else _float32(loss),
            seconds=_seconds_in(message),
            # MindFormers' PyNative trainer writes this where it has no norm.
            gradient_norm=_float32(norm[1]) if norm and "grad_norm: NaN" not in message else None,
            overflows=bool(formats.OVERFLOW.search(message)),
        )


_READERS = tuple(map(StepReader, FORMATS))


def step_in(line: str) -> LoggedStep | None:
    """Reads a line by itself, in the first format that it has."""
    return next(filter(None, (reader.step_in(line) for reader in _READERS)), None)


def is_closing(line: str) -> bool:
    """Whether some trainer says so that it has ended."""
    message = message_of(line)
    return any(each.closing.match(message) for each in FORMATS)


def reader_of(log: Log) -> StepReader | None:
    """Chooses by the step lines at both ends of the log. Returns None if it has none."""
    first = list(islice(filter(step_in, (line for _, line in log.lines_with(b"oss"))), _SAMPLED_LINES))
    last = [line for _, line, _ in islice(last_steps(log), _SAMPLED_LINES)] if first else []
    reader = reader_for([*first, *reversed(last)])
    if reader and reader.format is PLAIN:
        return replace(reader, counts_across_epochs=_counts_across_epochs(log, reader))
    return reader


def reader_for(lines: Iterable[str]) -> StepReader | None:
    """The lines are in the order of the log."""
    messages = [message_of(line) for line in lines]
    for known in KNOWN_FORMATS:
        if steps := list(filter(None, map(StepReader(known).step_in, messages))):
            return StepReader(known, first_epoch=_first_epoch(steps))
    kinds = Counter(
        (_label(message, found), step.per_epoch)
        for message in messages
        if (step := _READERS[-1].step_in(message)) and (found := PLAIN.step.search(message))
    )
    if not kinds:
        return None
    label, per_epoch = max(kinds, key=lambda kind: (kinds[kind], kind[1] or 0))
    steps = list(filter(None, map(StepReader(PLAIN, label, per_epoch).step_in, messages)))
    return StepReader(PLAIN, label, per_epoch, _first_epoch(steps))


def _first_epoch(steps: list[LoggedStep]) -> int:
    return 0 if any(step.epoch == 0 for step in steps) else 1


def _counts_across_epochs(log: Log, reader: StepReader) -> bool:
    """The edge of the first epoch shows it: there the steps go on, or begin again."""
    steps = filter(None, (reader.step_in(line) for _, line in log.lines_with(b"oss")))
    for before, after in pairwise(steps):
        if before.epoch is None or not before.per_epoch:
            return False
        if after.epoch != before.epoch:
            return (after.in_epoch or 0) > (before.in_epoch or 0)
    return False


def _label(message: str, found: re.Match[str]) -> str:
    return "".join(filter(str.isalpha, message[: found.start()])).lower()


def _loss_of(losses: list[re.Match[str]]) -> str | None:
    """Of several, one that is no number counts, and then the total."""
    broken = (each for each in losses if not isfinite(float(each[2])) and (each[1] or "").lower() != "best")
    whole = (each for each in losses if (each[1] or "").lower() in _WHOLE_LOSSES)
    bare = (each for each in losses if not each[1])
    return next((each[2] for kind in (broken, whole, bare, losses) for each in kind), None)


def _seconds_in(message: str) -> float | None:
    found = formats.SECONDS.search(message)
    unit = found and (found[1] or found[3])
    return (_float32(found[2]) or 0) / (1000 if unit == "ms" else 1) if found and unit else None


def _whole(text: str | None) -> int | None:
    return None if text is None else int(text.replace(",", "")[:18])


def _float32(text: str | None) -> float | None:
    """A number that float32 cannot hold has overflowed, and so would a sum of such numbers."""
    if text is None:
        return None
    number = float(text)
    return number * inf if abs(number) > _LARGEST_FLOAT32 else number


def last_steps(log: Log, start: int = 0, reader: StepReader | None = None) -> Iterator[tuple[int, str, LoggedStep]]:
    """The latest first, each with its offset and its line."""
    read = reader.step_in if reader else step_in
    for offset, line in log.last_lines_with(b"oss", start):
        if step := read(line):
            yield offset, line, step


def last_step(log: Log) -> LoggedStep | None:
    return next((step for _, _, step in last_steps(log)), None)


def first_step_offset(log: Log, end: int | None = None) -> int | None:
    return next((offset for offset, line in log.lines_with(b"oss", 0, end) if step_in(line)), None)
