"""The Python stacks of a job's living ranks. Each writes its own on a signal, even from inside a collective."""

import os
import re
import sysconfig
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from msctx.host.cpulist import format_list
from msctx.run.launch.rank_wrapper import RANK_SCRIPT, STARTED, stack_signal
from msctx.run.status_events import status_events

_PATIENCE_SECONDS = 1
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARY = re.compile(r"/(mindspore|numpy|msctx/(runtime|run|sharding))/|^<frozen |/runpy\.py$")
_WAITS = re.compile(
    r"barrier|all_?reduce|all_?gather|all_?to_?all|reduce_?scatter|broadcast|sum_over_ranks|^init$|^recv$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_library(self) -> bool:
        is_standard = self.file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in self.file
        return is_standard or bool(_LIBRARY.search(self.file))

    def __str__(self) -> str:
        return f"{self.function}, {os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True)
class Stack:
    """Two ranks at the same lines of the user's code are at the same place, whatever a library does below it."""

    own: tuple[Frame, ...]  # innermost first
    waits_in: str | None

    def __str__(self) -> str:
        place = str(self.own[0]) if self.own else "library code"
        return f"{self.waits_in}, called from {place}" if self.waits_in else place


def stack_file(folder: Path, rank: int) -> Path:
    return folder / "stacks" / f"rank_{rank}.txt"


def running_wrappers(folder: Path) -> dict[int, int]:
    """The process id of each rank's wrapper, from the events of a launch on this host."""
    wrappers = {}
    for path in folder.glob("events_*.jsonl"):
        for event in status_events(path.read_text(errors="replace")):
            if event.status == STARTED and event.rank is not None and _writes_to(event.pid, path):
                wrappers[event.rank] = event.pid
    return wrappers


def _writes_to(pid: int, events_file: Path) -> bool:
    """A process id may have been given out again, or be another host's."""
    with suppress(psutil.Error, OSError):
        words = psutil.Process(pid).cmdline()
        return any(word.endswith(events_file.name) and os.path.samefile(word, events_file) for word in words)
    return False


def take_stacks(folder: Path, wrappers: Mapping[int, int]) -> dict[int, Stack]:
    sizes = {}
    for rank, pid in wrappers.items():
        with suppress(psutil.Error, OSError, IndexError, AttributeError):
            child = psutil.Process(pid).children()[0]
            size = stack_file(folder, rank).stat().st_size
            if _has_handler(child.pid):  # without one, the signal would end it
                child.send_signal(stack_signal())
                sizes[rank] = size
    stacks: dict[int, Stack] = {}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while len(stacks) < len(sizes) and time.monotonic() < deadline:
        time.sleep(0.02)
        stacks = {rank: stack for rank, size in sizes.items() if (stack := _read(stack_file(folder, rank), size))}
    return stacks


def groups_of(stacks: Mapping[int, Stack]) -> list[tuple[Stack, list[int]]]:
    """The odd ones out come first: those that do not wait, and then the fewest."""
    groups: dict[Stack, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack, []).append(rank)
    return sorted(groups.items(), key=lambda group: (bool(group[0].waits_in), len(group[1])))


def odd_rank(stacks: Mapping[int, Stack]) -> int | None:
    groups = [(bool(stack.waits_in), len(ranks), ranks[0]) for stack, ranks in groups_of(stacks)]
    return groups[0][2] if len(groups) > 1 and groups[0][:2] != groups[1][:2] else None


def describe(stacks: Mapping[int, Stack]) -> list[str]:
    lines = []
    for stack, ranks in groups_of(stacks):
        verbs = ("waits", "wait") if stack.waits_in else ("is", "are")
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"{len(ranks)} ranks ({format_list(ranks)})"
        lines += [f"{who} {verbs[len(ranks) > 1]} in {stack}", *(f"    from {frame}" for frame in stack.own[1:4])]
    return lines


def _has_handler(pid: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(caught and int(caught[1], 16) >> (stack_signal() - 1) & 1)


def _read(path: Path, start: int) -> Stack | None:
    """The main thread is the last in a dump, and it ends in the script that runs the rank."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        main = file.read().decode(errors="replace").rpartition("most recent call first):")[2]
        frames = [Frame(name, int(line), function) for name, line, function in _FRAME.findall(main)]
        if frames and (frames[-1].file.endswith(os.path.basename(RANK_SCRIPT)) or main.endswith("...\n")):
            own = tuple(frame for frame in frames if not frame.is_library)
            below = frames[: frames.index(own[0])] if own else frames
            return Stack(
                own, next((frame.function for frame in reversed(below) if _WAITS.search(frame.function)), None)
            )
    return None
