"""How the ranks of a job stop at one step, after the scheduler or `msctx launch` has asked them to."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType

from msctx.runtime.channel import SIGNALLED, tell_launch

GATE_VARIABLE = "MSCTX_STOP_GATE"

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_SLOT_BYTES = 8
_OPEN = 0
_UNDECIDED = -1
_POLL_SECONDS = 0.01


class StopRequest:
    """Remembers SIGTERM and SIGUSR1. Until one is made, these signals end the process at once."""

    def __init__(self) -> None:
        self.was_made = False
        self._pid = os.getpid()
        self._earlier = {}
        if threading.current_thread() is threading.main_thread():
            self._earlier = {each: signal.signal(each, self._note) for each in _SIGNALS}

    def _note(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier[signal.Signals(number)]
        if os.getpid() == self._pid:
            self.was_made = True
            tell_launch(SIGNALLED, number)
        elif number == signal.SIGTERM and not callable(earlier):  # a dataset ends its forked workers so
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(earlier):
            earlier(number, frame)


class StopGate:
    """A small file through which `launch` stops the ranks of its host at one step, with no collective.

    After each step a rank writes its step, and then reads the last one. `launch` first marks the last step as
    undecided, and then reads the ranks' steps. So a rank that has missed the mark is at most in the next step,
    and that one can be the last for all.
    """

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def is_last(self, rank: int, step: int) -> bool:
        """A rank asks this after each step. `step` must grow, and be the same on all ranks."""
        self._write(1 + rank, step)
        while (last := self._read(0)) == _UNDECIDED:
            time.sleep(_POLL_SECONDS)
        return last != _OPEN and step >= last

    def hold(self, ranks: Iterable[int]) -> list[int]:
        """Returns the step that each rank has finished, or 0. No rank passes another step until `stop_after`."""
        self._write(0, _UNDECIDED)
        return [self._read(1 + rank) for rank in ranks]

    def stop_after(self, step: int) -> None:
        self._write(0, step)

    def close(self) -> None:
        os.close(self._file)

    def _read(self, slot: int) -> int:
        return int.from_bytes(os.pread(self._file, _SLOT_BYTES, slot * _SLOT_BYTES), "little", signed=True)

    def _write(self, slot: int, number: int) -> None:
        os.pwrite(self._file, number.to_bytes(_SLOT_BYTES, "little", signed=True), slot * _SLOT_BYTES)
