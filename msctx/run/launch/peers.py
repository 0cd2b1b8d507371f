"""Tells the other hosts' launches of a failure, which MindSpore would let them wait for, and agrees on restarts.

They talk over UDP, on the number of the scheduler's TCP port, through node 0. Where the datagrams are dropped, each
host still stops when MindSpore times out, and none restarts.

Each launch draws a random token. The first greeting for a node's number takes that seat, with its address and token.
After that, a datagram counts only if it comes from that address and holds the tokens of both ends.
"""

import json
import secrets
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from msctx.run.launch.cluster import Cluster, master_socket

_GREETING_SECONDS = 1
_FAREWELL_SECONDS = 1.5  # so that a node which has only just started hears it too
_MAX_TEXT = 1000  # within one Ethernet frame


@dataclass(frozen=True)
class _Seat:
    address: Any
    token: str


class _Datagram(NamedTuple):
    job: str
    node: int
    token: str
    receivers_token: str
    text: str  # the account of a failure
    first_to_leave: tuple[int, int] | None
    idle_seconds: float
    attempt: int  # to which the three above belong
    stopped_by: int | None
    vote: tuple[int, bool] | None  # after which attempt, and whether to restart. Node 0's is the decision


class Peers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._socket = master_socket(cluster, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._job = f"msctx 3: {cluster.workers} on {cluster.nodes}"
        self._token = secrets.token_hex(16)
        self._seats: dict[int, _Seat] = {}
        self._next_greeting = 0.0
        self._first_to_leave: tuple[int, int] | None = None
        self._attempt = 0
        self._text = ""
        self._vote: tuple[int, bool] | None = None
        self._votes: dict[int, bool] = {}  # of the other nodes, after this attempt
        self.stopped_by: signal.Signals | None = None
        self.last_progress = time.monotonic()  # of any rank, on any host
        with suppress(OSError):
            join = self._socket.connect if cluster.node_rank else self._socket.bind
            join((cluster.master_addr, cluster.master_port))

    def news(self) -> str | None:
        """Another node's account of its failure, if one has come."""
        if time.monotonic() >= self._next_greeting:
            self._next_greeting = time.monotonic() + _GREETING_SECONDS
            self._send()
        account = None
        with suppress(OSError):
            for _ in range(10 * self._cluster.nodes):
                data, sender = self._socket.recvfrom(4 * _MAX_TEXT)
                with suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
                    text = self._take(_Datagram(*json.loads(data)), sender)
                    account = account or text or None
        return account

    def first_to_leave(self, candidate: tuple[int, int] | None) -> tuple[int, int] | None:
        """As `Events.first_to_leave`, over all hosts. The greetings carry it."""
        self._first_to_leave = min(filter(None, (candidate, self._first_to_leave)), default=None)
        return self._first_to_leave

    def announce(self, text: str) -> None:
        self._text = text.encode()[:_MAX_TEXT].decode(errors="ignore")
        self._repeat(_FAREWELL_SECONDS if self._is_waiting_for_nodes() else 0.2)

    def stop(self, number: signal.Signals) -> None:
        self.stopped_by = number
        self._send()

    def agree_to_restart(self, is_willing: bool, seconds: float, gives_up: Callable[[], object]) -> bool | None:
        """Call it once this host's ranks are gone. True if every host is willing; None if one has not answered."""
        is_master = self._cluster.node_rank == 0
        if not is_master:
            self._vote = (self._attempt, is_willing)
        deadline = time.monotonic() + seconds
        while not self._has_all_votes() and is_willing and all(self._votes.values()):
            if time.monotonic() > deadline or self.stopped_by or gives_up():
                return None
            self._repeat(0.05)
        decision = is_willing and all(self._votes.values())
        if is_master:
            self._vote = (self._attempt, decision)
        self._repeat(0.05 if decision else _FAREWELL_SECONDS)  # while the job runs, greetings repeat a yes
        if decision:
            self._attempt, self._text, self._votes, self._first_to_leave = self._attempt + 1, "", {}, None
        return decision

    def close(self) -> None:
        self._socket.close()

    def _repeat(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._send()
            time.sleep(0.05)
            self.news()

    def _take(self, datagram: _Datagram, sender: Any) -> str:
        node, is_for_us = datagram.node, datagram.receivers_token == self._token
        may_sit = node in range(1, self._cluster.nodes) if self._cluster.node_rank == 0 else node == 0 and is_for_us
        if datagram.job != self._job or not may_sit:
            return ""
        seat = _Seat(sender, str(datagram.token)[:32])
        if node not in self._seats:
            self._seats[node], self._next_greeting = seat, 0
        if self._seats[node] != seat or not is_for_us:
            return ""
        if datagram.stopped_by:
            self.stopped_by = self.stopped_by or signal.Signals(datagram.stopped_by)
        if datagram.vote and datagram.vote[0] == self._attempt:
            self._votes[node] = bool(datagram.vote[1])
        if datagram.attempt != self._attempt:
            return ""
        left = datagram.first_to_leave
        self.first_to_leave(left and (int(left[0]), int(left[1])))
        self.last_progress = max(self.last_progress, time.monotonic() - max(float(datagram.idle_seconds), 0))
        return str(datagram.text)

    @property
    def _others(self) -> int:
        """The nodes that this one talks to."""
        return 1 if self._cluster.node_rank else self._cluster.nodes - 1

    def _is_waiting_for_nodes(self) -> bool:
        return len(self._seats) < self._others

    def _has_all_votes(self) -> bool:
        return len(self._votes) == self._others

    def _send(self) -> None:
        master = _Seat((self._cluster.master_addr, self._cluster.master_port), "")
        # Rounded up by more than a datagram's journey, so that an echo of our own progress is never news.
        idle_seconds = time.monotonic() - self.last_progress + 0.5
        news = (self._text, self._first_to_leave, idle_seconds, self._attempt, self.stopped_by, self._vote)
        for seat in [self._seats.get(0, master)] if self._cluster.node_rank else self._seats.values():
            datagram = _Datagram(self._job, self._cluster.node_rank, self._token, seat.token, *news)
            with suppress(OSError):
                self._socket.sendto(json.dumps(datagram, ensure_ascii=False).encode(), seat.address)
