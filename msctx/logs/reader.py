"""Reading a MindSpore process's log for a person."""

import os
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from msctx.system.decoding import decode

_NOISE = re.compile(
    r"\[(WARNING|INFO)\] (DISTRIBUTED|PS|DEVICE|RUNTIME_FRAMEWORK|HCCL_ADPT)\("
    r"|\[WARNING\] ME\(.*(deprecated|/collective/|/cluster/|run_check/(?!.*does not match))"
    r"|\[MS_RUNTIME_PROF\]"
    r"|.*getlimits\.py:\d+: UserWarning|  (setattr\(self, word|return self\._float_to_str)"
)
_LOG_LINE = re.compile(r"\[(DEBUG|INFO|WARNING|ERROR|CRITICAL)\] ")
_TRACEBACK = "Traceback (most recent call last):"
_TAIL_BYTES = 2**20


def without_noise(lines: Iterable[str]) -> list[str]:
    """Drop what MindSpore says on every start."""
    return [line for line in lines if not _NOISE.match(line)]


def decoded(line: bytes) -> str:
    """Line by line, since a job's libraries do not agree on an encoding."""
    reading = None if line.isascii() else decode(line)
    return reading.text if reading else line.decode(errors="replace")


class Log:
    """A log that may still grow. It is held open, so it can be read after its folder was deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._offset = 0
        self._unfinished = b""
        self._read(0, 0)

    def new_lines(self, *, final: bool = False) -> list[str]:
        """The lines gained since the last look. One that redraws a progress bar starts with a carriage return."""
        data = self._read(self._offset, -1)
        self._offset += len(data)
        *lines, self._unfinished = re.split(rb"\r*\n|(?=\r)", self._unfinished + data)
        bar_has_paused = self._unfinished.startswith(b"\r") and len(self._unfinished) > 1 and not data
        if self._unfinished and (final or bar_has_paused):
            lines, self._unfinished = [*lines, self._unfinished], b""
        following = [*lines[1:], self._unfinished]
        pairs = zip(lines, following, strict=False)
        return [decoded(line) for line, after in pairs if line.strip(b"\r") or not (line or after.startswith(b"\r"))]

    def last_lines(self) -> list[str]:
        return [decoded(line) for line in self._read(max(self._size() - _TAIL_BYTES, 0), -1).splitlines()]

    def lacks(self, text: str) -> bool:
        """False where the log is too long to tell quickly."""
        return self._size() < _TAIL_BYTES and text.encode() not in self._read(0, -1)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _size(self) -> int:
        self._read(0, 0)
        return os.fstat(self._file.fileno()).st_size if self._file else 0

    def _read(self, offset: int, size: int) -> bytes:
        try:
            self._file = self._file or self.path.open("rb")
            self._file.seek(offset)
            return self._file.read(size)
        except OSError:
            return b""


def last_lines(path: Path) -> list[str]:
    with closing(Log(path)) as log:
        return log.last_lines()


def last_words(lines: Iterable[str], most: int = 40) -> list[str]:
    """The log's last traceback, without MindSpore's C++ stack; failing that, its last lines."""
    lines = without_noise(lines)
    if _TRACEBACK not in lines:
        return lines[-most // 4 :]
    start = len(lines) - 1 - lines[::-1].index(_TRACEBACK)
    text = "\n".join(line for line in lines[start:] if not _LOG_LINE.match(line))
    lines = re.split(r"\n-{20,}\n- C\+\+ Call Stack", text)[0].rstrip().splitlines()
    return lines if len(lines) <= most else [*lines[: most // 4], "  ...", *lines[-most * 3 // 4 :]]
