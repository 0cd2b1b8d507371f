"""Tells `msctx launch` how often this rank has waited for all others, so that one which leaves early is named."""

import atexit
import json
import os
from contextlib import suppress

from msctx.host.process import CHANNEL_VARIABLE
from msctx.sharding.roll_call import ON_WAITING, Step, roll_call


class Barrier:
    def __init__(self, rank: int) -> None:
        self._rank, self._pid = rank, os.getpid()
        self._entered = 0
        self._channel: int | None = None
        with suppress(KeyError, OSError):
            self._channel = os.open(os.environ[CHANNEL_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        atexit.register(self._tell, "left_after")
        ON_WAITING[:] = [self._enter]

    def wait(self) -> None:
        roll_call(Step.BARRIER)

    def _enter(self) -> None:
        self._entered += 1
        self._tell("entered")

    def _tell(self, what: str) -> None:
        if self._channel is not None and os.getpid() == self._pid:
            with suppress(OSError):
                os.write(self._channel, json.dumps({"rank": self._rank, what: self._entered}).encode() + b"\n")
