"""Reading a MindSpore process's log for a person."""

import re
from collections.abc import Iterable
from pathlib import Path

_NOISE = re.compile(
    r"\[(WARNING|INFO)\] (DISTRIBUTED|PS|DEVICE|RUNTIME_FRAMEWORK|HCCL_ADPT)\("
    r"|\[WARNING\] ME\(.*(deprecated|/collective/|/cluster/|run_check/)"
    r"|\[MS_RUNTIME_PROF\]"
    r"|.*getlimits\.py:\d+: UserWarning|  (setattr\(self, word|return self\._float_to_str)"
)
_LOG_LINE = re.compile(r"\[(DEBUG|INFO|WARNING|ERROR|CRITICAL)\] ")
_TRACEBACK = "Traceback (most recent call last):"
_TAIL_BYTES = 2**20


def without_noise(lines: Iterable[str]) -> list[str]:
    """Drop what MindSpore says on every start."""
    return [line for line in lines if not _NOISE.match(line)]


def last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def last_words(path: Path, most: int = 40) -> list[str]:
    """The log's last traceback, without MindSpore's C++ stack; failing that, its last lines."""
    lines = without_noise(last_lines(path))
    if _TRACEBACK not in lines:
        return lines[-most // 4 :]
    start = len(lines) - 1 - lines[::-1].index(_TRACEBACK)
    text = "\n".join(line for line in lines[start:] if not _LOG_LINE.match(line))
    lines = re.split(r"\n-{20,}\n- C\+\+ Call Stack", text)[0].rstrip().splitlines()
    return lines if len(lines) <= most else [*lines[: most // 4], "  ...", *lines[-most * 3 // 4 :]]
