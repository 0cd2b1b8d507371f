"""Reads a log of any length: as it grows, from its end, or by searching it."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msctx.run.logs.prefixes import without_prefix
from msctx.run.logs.texts import Text, Unpacked
from msctx.system.decoding import decode

TRACEBACK = "Traceback (most recent call last):"

_NOISE = re.compile(
    r"\[(WARNING|INFO)\] (DISTRIBUTED|PS|DEVICE|RUNTIME_FRAMEWORK|HCCL_ADPT)\("
    r"|\[WARNING\] ME\(.*(deprecated|/collective/|/cluster/|run_check/(?!.*does not match))"
    r"|\[MS_RUNTIME_PROF\]"
    r"|.*getlimits\.py:\d+: UserWarning|  (setattr\(self, word|return self\._float_to_str)"
)
_LOG_LINE = re.compile(r"\[(DEBUG|INFO|WARNING|ERROR|CRITICAL)\] ")
_STAMP = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[- T](\d\d):(\d\d):(\d\d)(?:[.,](\d{3}))?")
_AFTER_A_WORD = re.compile(r"[a-z]{2}[:=]? *$")
_LINE_END = re.compile(rb"[\r\n]")
_TAIL_BYTES = 2**20
_BLOCK_BYTES = 2**18
_FIRST_BLOCK_BYTES = 2**12
_LINE_BYTES = 2**10
_LONGEST_PREFIX = 2**13


def without_noise(lines: Iterable[str]) -> list[str]:
    """Drop what MindSpore says on every start."""
    return [line for line in lines if not _NOISE.match(line)]


def decoded(line: bytes) -> str:
    """Line by line, since a job's libraries do not agree on an encoding."""
    with suppress(UnicodeError):  # nearly every line, at a thousandth of the cost
        return line.decode("utf-8-sig" if line.startswith(b"\xef") else "utf-8")
    reading = decode(line)
    return reading.text if reading else line.decode(errors="replace")


def as_printed(line: bytes) -> str:
    """Removes what a launcher or a terminal has added to the line."""
    return without_prefix(decoded(line))


def time_of(line: str) -> float | None:
    """Logs state no time zone, so it is taken to be this machine's. A date after a word is no time of the line."""
    if (stamp := _STAMP.search(line, 0, 200)) and not _AFTER_A_WORD.search(line, 0, stamp.start()):
        with suppress(ValueError, OverflowError):
            numbers = [int(part or 0) for part in stamp.groups()]
            return time.mktime((*numbers[:6], 0, 0, -1)) + numbers[6] / 1000  # type: ignore[arg-type]
    return None


class Log:
    """A log that may still grow. It is held open, so it can be read after its folder was deleted."""

    def __init__(self, text: Text) -> None:
        self._unpacked = text if isinstance(text, Unpacked) else None
        self.path = text.path if isinstance(text, Unpacked) else text
        self._file: BinaryIO | None = None
        self._offset = 0
        self._unfinished = b""
        self.read(0, 0)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def size(self) -> int:
        if self._unpacked:
            return self._unpacked.size
        self.read(0, 0)
        return os.fstat(self._file.fileno()).st_size if self._file else 0

    def read(self, offset: int, size: int) -> bytes:
        if self._unpacked:
            return self._unpacked.read(max(offset, 0), size)
        try:
            self._file = self._file or self.path.open("rb", buffering=0)
            self._file.seek(max(offset, 0))
            return self._file.read(size)
        except OSError:
            return b""

    def new_lines(self, *, final: bool = False) -> list[str]:
        """The lines gained since the last look. One that redraws a progress bar starts with a carriage return."""
        data = self.read(self._offset, -1)
        self._offset += len(data)
        *lines, self._unfinished = re.split(rb"\r*\n|(?=\r)", self._unfinished + data)
        bar_has_paused = self._unfinished.startswith(b"\r") and len(self._unfinished) > 1 and not data
        if self._unfinished and (final or bar_has_paused):
            lines = [*lines, self._unfinished]
            self._unfinished = b""
        following = [*lines[1:], self._unfinished]
        pairs = zip(lines, following, strict=False)
        return [decoded(line) for line, after in pairs if line.strip(b"\r") or not (line or after.startswith(b"\r"))]

    def last_lines(self, size: int = _TAIL_BYTES) -> list[str]:
        return [as_printed(line) for line in self.read(self.size() - size, -1).splitlines()]

    def lines(self, start: int = 0, end: int | None = None) -> Iterator[str]:
        for _, block in self.blocks(start, end):
            yield from map(as_printed, block.splitlines())

    def line_start(self, offset: int) -> int:
        before = self.read(offset - _LINE_BYTES, min(offset, _LINE_BYTES))
        return offset - len(before) + before.rfind(b"\n") + 1

    def line_number(self, offset: int) -> int:
        return 1 + sum(block.count(b"\n") for _, block in self.blocks(0, offset))

    def find(self, phrases: Sequence[bytes], start: int = 0, end: int | None = None) -> int | None:
        """The offset of the first of them."""
        for offset, block in self.blocks(start, end):
            if places := [place for phrase in phrases if (place := block.find(phrase)) >= 0]:
                return offset + min(places)
        return None

    def lines_with(self, phrase: bytes, start: int = 0, end: int | None = None) -> Iterator[tuple[int, str]]:
        """Yields each line with its offset."""
        for offset, block in self.blocks(start, end):
            last = 0
            while (place := block.find(phrase, last)) >= 0:
                first, last = _line_around(block, place)
                yield offset + first, as_printed(block[first:last])

    def last_lines_with(self, phrase: bytes, start: int = 0, most: int = 64) -> Iterator[tuple[int, str]]:
        """The same from the end, and no more than `most` from each block."""
        end = self.size()
        size = _FIRST_BLOCK_BYTES
        while end > max(start, 0):
            offset = self.line_start(max(end - size, start, 0))
            block = self.read(offset, end - offset)
            first = len(block)
            for _ in range(most):
                if (place := block.rfind(phrase, 0, first)) < 0:
                    break
                first, last = _line_around(block, place)
                yield offset + first, as_printed(block[first:last])
            end = offset
            size = min(8 * size, _BLOCK_BYTES)

    def lacks(self, text: str) -> bool:
        """False where the log is too long to tell quickly."""
        return self.size() < _TAIL_BYTES and self.find([text.encode()]) is None

    def why_incomplete(self) -> str | None:
        """This applies only to the log of a process that has ended."""
        with suppress(OSError):
            if not shutil.disk_usage(self.path.parent).free and os.access(self.path.parent, os.W_OK):
                return "the log is incomplete: its disk is full"
        ending = self.read(self.size() - _LINE_BYTES, -1)
        last = ending.rpartition(b"\n")[2]
        if b"\r" not in last and last.strip(b" .-\\|/"):
            return "the log may be incomplete: it ends in the middle of a line, as when a disk is full"
        return None

    def blocks(self, start: int = 0, end: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Yields whole lines, unless one is longer than a block. The first block is small, since it is often enough."""
        end = self.size() if end is None else end
        size = _FIRST_BLOCK_BYTES
        while start < end and (block := self.read(start, min(size, end - start))):
            whole = len(block) if start + len(block) >= end else (block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1)
            if whole or size == _BLOCK_BYTES:
                block = block[: whole or len(block)]
                yield start, block
                start += len(block)
            size = _BLOCK_BYTES


def _line_around(block: bytes, place: int) -> tuple[int, int]:
    near = max(place - _LONGEST_PREFIX, 0)  # a progress bar may be one line of megabytes
    first = max(block.rfind(b"\n", near, place) + 1, block.rfind(b"\r", near, place) + 1, near)
    last = _LINE_END.search(block, place)
    return first, last.start() if last else len(block)


def last_lines(path: Path) -> list[str]:
    with Log(path) as log:
        return log.last_lines()


def last_words(lines: Iterable[str], most: int = 40) -> list[str]:
    """The log's last traceback, without MindSpore's C++ stack; failing that, its last lines."""
    lines = without_noise(lines)
    if TRACEBACK not in lines:
        return lines[-most // 4 :]
    start = len(lines) - 1 - lines[::-1].index(TRACEBACK)
    text = "\n".join(line for line in lines[start:] if not _LOG_LINE.match(line))
    lines = re.split(r"\n-{20,}\n- C\+\+ Call Stack", text)[0].rstrip().splitlines()
    return lines if len(lines) <= most else [*lines[: most // 4], "  ...", *lines[-most * 3 // 4 :]]
