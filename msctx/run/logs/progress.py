"""The lines in which a job logs a step: every release of MindFormers', and any with a step and a loss."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from msctx.run.logs.reader import Log

LOOKED_FOR = "a line with a step and a loss, such as `step 10 loss 2.31` or `step 10/500, loss: 2.31`"

_NUMBER = r"([-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))"
_COUNT = r"""[\s:=\['"]*(\d{1,12})\b(?:\s*/\s*(\d{1,12}))?"""
_STEP = re.compile(rf"\b(?:global_|cur_)?(?:step|iter|iteration){_COUNT}")
_EPOCH = re.compile(rf"\bepoch{_COUNT}(?!\.)")
_LOSS = re.compile(rf"""\b(?:train[_/])?loss\b(?: is)?[\s:=\['"]*{_NUMBER}""")
_NORM = re.compile(rf"""(?:global|grad)[_ ]norm[\s:=\['"]*{_NUMBER}""")
_SECONDS = re.compile(rf"step[_ ]time[\s:=]*{_NUMBER}\s*(ms|s)\b")
_CLOSING = re.compile(
    r"(training|predict) over!|(?:^|\] |- )(training (is )?(completed?|finished|done)|done|finished)\b(?! \w)",
    re.IGNORECASE,
)
_LARGEST_FLOAT32 = 3.41e38
_NO_STEP = re.compile(r"\b(eval|val|valid|validation|test)\b|error\b|exception\b|^\w+(\.\w+)+: |^\s+file \"")


@dataclass(frozen=True)
class LoggedStep:
    in_epoch: int
    per_epoch: int | None = None
    epoch: int | None = None
    epochs: int | None = None
    loss: float | None = None
    seconds: float | None = None
    gradient_norm: float | None = None
    overflows: bool = False

    @property
    def number(self) -> int:
        """Counts across epochs, where the line says how long one is."""
        return max((self.epoch or 1) - 1, 0) * (self.per_epoch or 0) + self.in_epoch

    @property
    def total(self) -> int | None:
        return self.per_epoch if self.epoch is None else self.per_epoch and self.epochs and self.per_epoch * self.epochs

    def __str__(self) -> str:
        place = f"step {self.number:,}" + (f" of {self.total:,}" if self.total else "")
        has_epochs = self.epoch is not None and self.epochs != 1
        return place + (f" (epoch {self.epoch}{f' of {self.epochs}' if self.epochs else ''})" if has_epochs else "")


def step_in(line: str) -> LoggedStep | None:
    text = line[:1000].lower()
    if not (step := _STEP.search(text)):
        return None
    loss = _LOSS.search(text)
    seconds = _SECONDS.search(text)
    if not (loss or seconds) or _NO_STEP.search(text[: (loss or step).end()]):
        return None
    epoch = _EPOCH.search(text)
    norm = _NORM.search(text)
    return LoggedStep(
        in_epoch=int(step[1]),
        per_epoch=int(step[2]) if step[2] else None,
        epoch=int(epoch[1]) if epoch else None,
        epochs=int(epoch[2]) if epoch and epoch[2] else None,
        loss=_float32(loss[1]) if loss else None,
        seconds=_float32(seconds[1]) / (1000 if seconds[2] == "ms" else 1) if seconds else None,
        # MindFormers' PyNative trainer writes this where it has no norm.
        gradient_norm=_float32(norm[1]) if norm and "grad_norm: NaN" not in line else None,
        overflows="overflow cond: true" in text,
    )


def _float32(text: str) -> float:
    """A number that float32 cannot hold has overflowed, and so would a sum of such numbers."""
    number = float(text)
    return number * inf if abs(number) > _LARGEST_FLOAT32 else number


def is_closing(line: str) -> bool:
    """Whether a trainer says so that it has ended."""
    return bool(_CLOSING.search(line, 0, 300))


def last_steps(log: Log, start: int = 0) -> Iterator[tuple[int, str, LoggedStep]]:
    """The latest first, each with its offset and its line."""
    for offset, line in log.last_lines_with(b"oss", start):
        if step := step_in(line):
            yield offset, line, step


def last_step(log: Log) -> LoggedStep | None:
    return next((step for _, _, step in last_steps(log)), None)


def first_step_offset(log: Log, end: int | None = None) -> int | None:
    return next((offset for offset, line in log.lines_with(b"oss", 0, end) if step_in(line)), None)
