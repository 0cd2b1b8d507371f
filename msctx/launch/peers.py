"""Tells the other hosts' launches of a failure, which MindSpore would let them wait minutes for.

They talk over UDP, on the number of the scheduler's TCP port, through node 0. This is a courtesy:
where the datagrams are dropped, each host still stops when MindSpore times out.

Each launch draws a random token. The first greeting for a node's number takes that seat, with its address and token.
After that, a datagram counts only if it comes from that address and holds the tokens of both ends.
"""

import json
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msctx.launch.cluster import Cluster, master_socket

_GREETING_SECONDS = 1
_FAREWELL_SECONDS = 1.5  # so that a node which has only just started hears it too
_MAX_TEXT = 1000  # within one Ethernet frame


@dataclass(frozen=True)
class _Seat:
    address: Any
    token: str


class Peers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._socket = master_socket(cluster, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._job = f"msctx 2: {cluster.workers} on {cluster.nodes}"
        self._token = secrets.token_hex(16)
        self._seats: dict[int, _Seat] = {}
        self._next_greeting = 0.0
        self._first_to_leave: tuple[int, int] | None = None
        self.last_progress = time.monotonic()  # of any rank, on any host
        with suppress(OSError):
            join = self._socket.connect if cluster.node_rank else self._socket.bind
            join((cluster.master_addr, cluster.master_port))

    def news(self) -> str | None:
        """Another node's account of its failure, if one has come."""
        if time.monotonic() >= self._next_greeting:
            self._next_greeting = time.monotonic() + _GREETING_SECONDS
            self._send("")
        with suppress(OSError):
            for _ in range(10 * self._cluster.nodes):
                data, sender = self._socket.recvfrom(4 * _MAX_TEXT)
                with suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
                    if text := self._take(json.loads(data), sender):
                        return text
        return None

    def first_to_leave(self, candidate: tuple[int, int] | None) -> tuple[int, int] | None:
        """As `Events.first_to_leave`, over all hosts. The greetings carry it."""
        self._first_to_leave = min(filter(None, (candidate, self._first_to_leave)), default=None)
        return self._first_to_leave

    def announce(self, text: str) -> None:
        deadline = time.monotonic() + (_FAREWELL_SECONDS if self._is_waiting_for_nodes() else 0.2)
        while time.monotonic() < deadline:
            self._send(text.encode()[:_MAX_TEXT].decode(errors="ignore"))
            time.sleep(0.1)
            self.news()

    def close(self) -> None:
        self._socket.close()

    def _take(self, message: Any, sender: Any) -> str:
        job, node, theirs, ours, text, left, idle_seconds = message
        is_for_us = ours == self._token
        may_sit = node in range(1, self._cluster.nodes) if self._cluster.node_rank == 0 else node == 0 and is_for_us
        if job != self._job or not may_sit:
            return ""
        seat = _Seat(sender, str(theirs)[:32])
        if node not in self._seats:
            self._seats[node], self._next_greeting = seat, 0
        if self._seats[node] != seat or not is_for_us:
            return ""
        self.first_to_leave(left and (int(left[0]), int(left[1])))
        self.last_progress = max(self.last_progress, time.monotonic() - max(float(idle_seconds), 0))
        return str(text)

    def _is_waiting_for_nodes(self) -> bool:
        return len(self._seats) < (1 if self._cluster.node_rank else self._cluster.nodes - 1)

    def _send(self, text: str) -> None:
        master = _Seat((self._cluster.master_addr, self._cluster.master_port), "")
        # Rounded up by more than a datagram's journey, so that an echo of our own progress is never news.
        idle_seconds = time.monotonic() - self.last_progress + 0.5
        for seat in [self._seats.get(0, master)] if self._cluster.node_rank else self._seats.values():
            message = [
                self._job,
                self._cluster.node_rank,
                self._token,
                seat.token,
                text,
                self._first_to_leave,
                idle_seconds,
            ]
            with suppress(OSError):
                self._socket.sendto(json.dumps(message, ensure_ascii=False).encode(), seat.address)
