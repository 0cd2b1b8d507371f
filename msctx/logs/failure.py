"""The earliest real error in one process's log. The log is read from its end, back to the last sign of progress."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import BinaryIO

from msctx.logs.reader import decoded
from msctx.logs.signatures import SIGNATURES, Signature

_BLOCK_BYTES, _WINDOW_BYTES, _MOST_WINDOWS = 2**18, 2**13, 8
_MARKERS = (b"ERROR", b"Traceback (most")
_TRACEBACK = "Traceback (most recent call last):"
_PROGRESS = re.compile(r"\b(loss|step|epoch|iter)\w*\W{1,8}\d|^(done|finished)\b|Training Over", re.IGNORECASE)
_HARMLESS = re.compile(r"\[(WARNING|INFO|EVENT|DEBUG)\] | - (WARNING|INFO) - ")
_SERIOUS = re.compile(r"\[(ERROR|CRITICAL|EXCEPTION)\]| - (ERROR|CRITICAL) - ")
_EXCEPTION = re.compile(r"(\w+\.)*[A-Za-z_]\w*(: |$)")
_ADVICE = re.compile(r"Possible Cause:|Solution:")
_AFTER_ADVICE = re.compile(r"^\s*$|TraceBack|Traceback|^-{10}|\[[A-Z]+\] |\bE[A-Z\d]\d{4}[:\[)]")
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)[- ](\d\d:\d\d:\d\d)[.,](\d{3})")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Failure:
    signature: Signature
    line: str
    time: float | None = None
    source: str | None = None  # the innermost Python frame


def failure_in(lines: Sequence[str]) -> Failure | None:
    """An error after which the process went on working is none."""
    return _earliest(lines[_after_progress(lines) or 0 :])


def failure_of(path: Path, *, even_if_survived: bool = False) -> Failure | None:
    """With `even_if_survived`, only a known first cause counts, wherever it stands."""
    earliest = None
    with suppress(OSError), path.open("rb") as file:
        for lines in _windows(file):
            start = None if even_if_survived else _after_progress(lines)
            found = _earliest(lines[start or 0 :])
            if found and (not even_if_survived or (found.signature.phrases and found.signature.role == "first")):
                earliest = found
            if start is not None:
                break
    return earliest


def line_number(path: Path, text: str) -> int | None:
    with suppress(OSError), path.open("rb") as file:
        number = 1
        while piece := file.readline(_BLOCK_BYTES):
            if text[:200] in decoded(piece):
                return number
            number += piece.endswith(b"\n")
    return None


def _windows(file: BinaryIO) -> Iterator[list[str]]:
    """The lines that may matter, latest first: the log's end, and whatever follows the first error in each block."""
    size = end = file.seek(0, 2)
    windows = 0
    while end > 0:
        start = max(end - (_BLOCK_BYTES // 8 if end == size else _BLOCK_BYTES), 0)  # most need only their end
        file.seek(start)
        block = file.read(end - start + _WINDOW_BYTES)
        places = [place for marker in _MARKERS if 0 <= (place := block.find(marker)) < end - start]
        last = max(end - start - (_WINDOW_BYTES if end == size else _WINDOW_BYTES // 16), 0)
        latest_traceback = block.rfind(_MARKERS[1], 0, last + len(_MARKERS[1])) if places else -1
        # A long traceback is read whole, and so is all that has come since the first error where that is little.
        first = min(
            [last, *(place for place in (*places, latest_traceback) if place >= max(last - 4 * _WINDOW_BYTES, 0))]
        )
        yield _lines(block, first, len(block) if places or end == size else end - start)
        if places and min(places) < first and (windows := windows + 1) <= _MOST_WINDOWS:
            yield _lines(block, min(places), min(places) + _WINDOW_BYTES)
        end = start


def _lines(block: bytes, start: int, end: int) -> list[str]:
    """With the line before, which may hold the only time stamp."""
    for _ in range(2):
        start = max(block.rfind(b"\n", max(start - 1024, 0), start), start - 1024, 0)
    piece = block[start:end]
    return piece.decode().splitlines() if piece.isascii() else [decoded(line) for line in piece.splitlines()]


def _after_progress(lines: Sequence[str]) -> int | None:
    for index in reversed(range(len(lines))):
        line = lines[index]
        is_own_output = not line.startswith((" ", "[WARNING] ", "[ERROR] ", "[CRITICAL] "))
        if is_own_output and _PROGRESS.search(line[:300]) and not _reports_an_error(line):
            return index + 1
    return None


def _reports_an_error(line: str) -> bool:
    return bool(
        re.search(r"Error|Exception|Traceback|\bE[A-Z\d]\d{4}\b", line) or _SERIOUS.search(line) or _ADVICE.search(line)
    )


def _earliest(lines: Sequence[str]) -> Failure | None:
    """Up to the end of the first traceback: a known cause there beats an echo, and an echo a plain exception."""
    found: dict[str, Failure] = {}
    stamped, source, awaits_exception = "", None, False
    for line in _first_episode(lines):
        stamped = line if _STAMP.search(line[:200]) else stamped
        if _TRACEBACK in line:
            awaits_exception = True
        elif frame := _FRAME.match(line):
            source = f"{frame[1]}:{frame[2]}"
        elif _SERIOUS.search(line) or not (_HARMLESS.search(line[:300]) or (awaits_exception and line.startswith(" "))):
            signature = _signature_of(line)
            if awaits_exception and _EXCEPTION.match(line):
                awaits_exception = False
                found["exception"] = Failure(SIGNATURES["exception"], line.strip()[:500], _time_of(stamped))
            if signature and _is_an_error(line, in_traceback="exception" in found):
                found.setdefault(signature.role, Failure(signature, line.strip()[:500], _time_of(stamped)))
    if awaits_exception:  # the log was cut
        found.setdefault("exception", Failure(SIGNATURES["exception"], _TRACEBACK, _time_of(stamped)))
    if "echo" in found and (line := _failed_bind(lines) or ""):
        found.setdefault("first", Failure(SIGNATURES["port-in-use"], line.strip()[:500], _time_of(line)))
    failure = next((found[role] for role in ("first", "echo", "wrapper", "exception") if role in found), None)
    return failure and replace(failure, source=source)


def _failed_bind(lines: Sequence[str]) -> str | None:
    """It is only a warning, since a worker goes on to try another port and to wait for the cluster."""
    steps = [line for line in lines if "Failed to call bind" in line or "Topology build timed out" in line]
    return steps[-1] if steps and "Failed to call bind" in steps[-1] else None


def _is_an_error(line: str, *, in_traceback: bool) -> bool:
    """A script may print any word or number, so elsewhere the line must look like an error."""
    return in_traceback or bool(
        _SERIOUS.search(line) or re.search(r"(?i)error|fail|fault|abort|terminate|\bE[A-Z\d]\d{4}\b", line)
    )


def _first_episode(lines: Sequence[str]) -> Iterator[str]:
    """Without CANN's advice, which names other errors than the one that has occurred."""
    tracebacks, in_advice = 0, False
    for line in lines:
        if "The above exception was" in line or "During handling of the above" in line:
            tracebacks -= 1
        if (tracebacks := tracebacks + (_TRACEBACK in line)) > 1:
            return
        in_advice = in_advice and not _AFTER_ADVICE.search(line)
        if not in_advice:
            yield _ADVICE.split(line[:4000])[0]
        in_advice = in_advice or bool(_ADVICE.search(line))


def _signature_of(line: str) -> Signature | None:
    if "Exception Location" in line or "ExceptionType" in line:  # this describes another rank
        return None
    for phrase, signature in _phrases():
        if phrase in line and (
            not phrase.isdecimal() or re.search(rf"(?<![\w.:]){phrase}(?![\w,]\w|\.\d)", _without_prefix(line))
        ):
            return signature
    return None


def _without_prefix(line: str) -> str:
    """A process id may equal an error's number."""
    return re.sub(r"\w+\(\d+[,:][^)]*\):|\[PID: \d+\]|\[\d{4,}\](?=[A-Za-z ])", "", line)


@cache
def _phrases() -> list[tuple[str, Signature]]:
    return [(phrase, signature) for signature in SIGNATURES.values() for phrase in signature.phrases]


def _time_of(line: str) -> float | None:
    if stamp := _STAMP.search(line):
        with suppress(ValueError, OverflowError):
            numbers = [int(part) for part in re.split("[-:]", f"{stamp[1]}:{stamp[2]}")]
            return time.mktime((*numbers, 0, 0, -1)) + int(stamp[3]) / 1000  # type: ignore[arg-type]
    return None
