"""A barrier that waits for as long as the other ranks live."""

import atexit
import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from mindspore.mint import distributed

from msctx.diagnostics import SetupError
from msctx.runtime.collectives import sum_over_ranks

_LEAVERS, _FIRST_LEAVER = "msctx.leavers", "msctx.first_leaver"
_LONGEST_PAUSE_SECONDS = 0.2


class Barrier:
    """The CPU's collectives give up after 30 s, so there the ranks first meet at counters that the scheduler keeps."""

    def __init__(self, rank: int, world_size: int, *, on_cpu: bool) -> None:
        self._rank, self._world_size = rank, world_size
        self._passed = 0
        self._counters = _schedulers_store() if on_cpu else None
        if self._counters:
            atexit.register(self._leave, self._counters, os.getpid())

    def wait(self) -> None:
        if self._counters:
            self._meet(self._counters)
        sum_over_ranks([0])

    def _meet(self, counters: Any) -> None:
        self._passed += 1
        name, pause = f"msctx.barrier.{self._passed}", 0.001
        arrived = counters.add(name, 1)
        while arrived < self._world_size:
            if leaver := counters.add(_FIRST_LEAVER, 0):
                raise SetupError(f"rank {leaver - 1} has ended without reaching this barrier; every rank must call it")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            arrived = counters.add(name, 0)

    def _leave(self, counters: Any, pid: int) -> None:
        with suppress(RuntimeError):
            if os.getpid() == pid and counters.add(_LEAVERS, 1) == 1:
                counters.add(_FIRST_LEAVER, self._rank + 1)


def _schedulers_store() -> Any:
    """None without a scheduler, or where MindSpore's store has no counters."""
    if "MS_SCHED_HOST" not in os.environ or not hasattr(getattr(distributed, "TCPStore", None), "add"):
        return None
    address = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
    return distributed.TCPStore(*address, timeout=timedelta(seconds=10), wait_for_workers=False)
