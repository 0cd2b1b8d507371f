"""Notices a job in which no rank makes progress: none writes to its log, enters a barrier, or moves in its own code."""

import time
from collections.abc import Callable, Mapping

from msctx.run.launch.events import Events
from msctx.run.launch.msrun import Launch
from msctx.run.launch.peers import Peers
from msctx.run.logs.reader import Log, without_noise
from msctx.run.logs.stacks import Stack

_LOOKS_A_TIME_OUT = 20


class HangWatch:
    """Notices a job without progress. It takes stacks only after a third of the time has passed in silence."""

    def __init__(self, launch: Launch, events: Events, take_stacks: Callable[[], Mapping[int, Stack]]) -> None:
        self._timeout = launch.hang_timeout or 0
        self._events = events
        self._take_stacks = take_stacks
        self._logs = [Log(launch.log(rank)) for rank in launch.cluster.ranks_of(launch.cluster.node_rank)]
        self._last_progress = self._last_look = time.monotonic()
        self._barriers: dict[int, int] = {}
        self._stacks: Mapping[int, Stack] = {}

    def has_hung(self, peers: Peers | None, *, is_forming: bool) -> bool:
        """While the cluster forms, `--timeout` decides."""
        now = time.monotonic()
        if now - self._last_look < min(self._timeout / _LOOKS_A_TIME_OUT, 10):
            return False
        self._last_look = now
        if self._has_spoken() or is_forming or (now - self._last_progress > self._timeout / 3 and self._has_moved()):
            self._last_progress = now
            self._stacks = {}
            if peers:
                peers.note_progress()
        if peers:
            self._last_progress = max(peers.last_progress, self._last_progress)
        return now - self._last_progress > self._timeout

    def all_wait_in_init(self) -> bool:
        return sum(stack.waits_in == "init" for stack in self._stacks.values()) == len(self._logs)

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def _has_spoken(self) -> bool:
        lines = [line for log in self._logs for line in without_noise(log.new_lines())]
        barriers = self._barriers
        self._barriers = dict(self._events.barriers)
        return bool(lines) or barriers != self._barriers

    def _has_moved(self) -> bool:
        earlier = self._stacks
        self._stacks = self._take_stacks()
        return any(rank in earlier and earlier[rank].own != stack.own for rank, stack in self._stacks.items())
