"""Tells the other hosts' launches of a failure, which MindSpore would let them wait minutes for.

They talk over UDP, on the number of the scheduler's TCP port, through node 0. This is a courtesy:
where the datagrams are dropped, each host still stops when MindSpore times out.
"""

import json
import socket
import time
from contextlib import suppress
from typing import Any

from msctx.launch.cluster import Cluster, master_socket

_GREETING_SECONDS = 1
_FAREWELL_SECONDS = 1.5  # so that a node which has only just started hears it too
_MAX_TEXT = 1000  # within one Ethernet frame


class Peers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._socket = master_socket(cluster, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._job = f"msctx {cluster.nodes}"
        self._others: set[Any] = set()
        self._next_greeting = 0.0
        self._first_to_leave: tuple[int, int] | None = None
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
                with suppress(ValueError, TypeError, LookupError, OverflowError):
                    job, text, left = json.loads(data)
                    if job == self._job and isinstance(text, str):
                        self._others.add(sender)
                        self.first_to_leave(left and (int(left[0]), int(left[1])))
                        if text:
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

    def _is_waiting_for_nodes(self) -> bool:
        return self._cluster.node_rank == 0 and len(self._others) < self._cluster.nodes - 1

    def _send(self, text: str) -> None:
        data = json.dumps([self._job, text, self._first_to_leave], ensure_ascii=False).encode()
        master = (self._cluster.master_addr, self._cluster.master_port)
        for address in [master] if self._cluster.node_rank else self._others:
            with suppress(OSError):
                self._socket.sendto(data, address)
