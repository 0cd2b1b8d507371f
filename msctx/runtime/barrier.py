"""Tells `msctx launch` how often this rank has waited for all others, so that one which leaves early is named."""

import atexit
import os

from msctx.runtime.channel import ENTERED, LEFT_AFTER, tell_launch
from msctx.sharding.roll_call import ON_WAITING, Collective, roll_call


class Barrier:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pid = os.getpid()
        self._entered = 0
        atexit.register(self._tell, LEFT_AFTER)
        ON_WAITING[:] = [self._enter]

    def wait(self) -> None:
        roll_call(Collective.BARRIER)

    def _enter(self) -> None:
        self._entered += 1
        self._tell(ENTERED)

    def _tell(self, kind: str) -> None:
        if os.getpid() == self._pid:
            tell_launch(kind, self._entered, self._rank)
