"""What the launches of one job tell one another: a failure, a signal, their progress, and how they will start."""

import select
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msctx.diagnostics import SetupError
from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.hub import CLOSING, GREETING, HUB, LOST, PRESENT, REFUSED, Hub, Line, encoded

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.3
_GREETING_SECONDS = 3
_LEAVING = "leaving"


class Peers:
    """Each launch posts under a topic, and sees every node's last post there. A restart begins with empty topics."""

    def __init__(self, cluster: HostGroup) -> None:
        self._cluster = cluster
        self._line: Line | None = None
        self._posts: dict[str, dict[int, Any]] = defaultdict(dict)
        self._lost: set[int] = set()
        self._attempt = 0
        self.last_progress = time.monotonic()  # of any rank, on any host
        self._hub = open_hub(cluster.master_addr, cluster.master_port) if cluster.hosts_scheduler else None

    def meet(self, deadline: float) -> set[int]:
        """Wait until every node has come. Returns those that have not by the deadline."""
        every = set(range(self._cluster.nodes))
        while True:
            if self._line is None:
                self._connect()
            self._listen(_POLL_SECONDS)
            if reason := self._posts[REFUSED].get(HUB):
                raise SetupError(f"node {self._cluster.node_rank} cannot join {self._master}: {reason}")
            absent = every - set(self._posts[PRESENT].get(HUB, ()))
            if not absent or time.monotonic() >= deadline:
                return absent

    def post(self, topic: str, value: object) -> None:
        self._send(f"{topic} {self._attempt}", value)

    def posts(self, topic: str) -> dict[int, Any]:
        """Maps each node to its post. This node's own is among them once the hub has passed it on."""
        self._listen(0)
        return self._posts[f"{topic} {self._attempt}"]

    def wait_for(self, topic: str, is_enough: Callable[[dict[int, Any]], object], seconds: float) -> dict[int, Any]:
        """The posts, once they are enough, a node has gone without posting, or the time is over."""
        deadline = time.monotonic() + seconds
        posts = self.posts(topic)
        while not is_enough(posts) and time.monotonic() < deadline:
            gone = self._lost | set(self._posts[_LEAVING])
            if self._line is None or gone - set(posts):
                break
            self._listen(_POLL_SECONDS)
            posts = self.posts(topic)
        return posts

    def are_all(self, posts: dict[int, Any]) -> bool:
        return len(posts) == self._cluster.nodes

    def announce(self, failure: str) -> None:
        self.post("failure", failure)

    def failure(self) -> str | None:
        """Another node's account of its failure, if one has come."""
        accounts = (text for node, text in self.posts("failure").items() if node != self._cluster.node_rank)
        return next(map(str, accounts), None)

    def lost_node(self) -> int | None:
        """Finds a node whose launch has gone without a word, as when it was killed."""
        self._listen(0)
        return min(self._lost - set(self._posts[_LEAVING]), default=None)

    def stop(self, number: signal.Signals) -> None:
        self._send("signal", int(number))

    @property
    def stopped_by(self) -> signal.Signals | None:
        self._listen(0)
        return next(map(signal.Signals, self._posts["signal"].values()), None)

    def first_to_leave(self, own: tuple[int, int] | None) -> tuple[int, int] | None:
        """Works as `Events.first_to_leave`, over all hosts."""
        posts = self.posts("first to leave")
        if own and list(own) != posts.get(self._cluster.node_rank):
            self.post("first to leave", own)
        return min(((barriers, rank) for barriers, rank in posts.values()), default=own)

    def note_progress(self) -> None:
        self._send("progress", None)

    def agree_to_restart(self, is_willing: bool, seconds: float, gives_up: Callable[[], object]) -> bool | None:
        """Call it once this host's ranks are gone. True if every host is willing; None if one has not answered."""
        self.post("restart", is_willing)
        if not is_willing:
            return False

        def is_decided(votes: dict[int, Any]) -> object:
            return self.are_all(votes) or not all(votes.values()) or self.stopped_by or gives_up()

        votes = self.wait_for("restart", is_decided, seconds)
        if not all(votes.values()):
            return False
        if not self.are_all(votes):
            return None
        self._attempt += 1
        return True

    def close(self) -> None:
        """Closing with lines unread would throw away what this node has just sent, so it first hears its own."""
        self._send(_LEAVING, None)
        deadline = time.monotonic() + _GREETING_SECONDS
        while self._line and self._cluster.node_rank not in self._posts[_LEAVING] and time.monotonic() < deadline:
            self._listen(_POLL_SECONDS)
        if self._hub:
            self._hub.close()
        if self._line:
            self._line.connection.close()

    @property
    def _master(self) -> str:
        return f"{self._cluster.master_addr}:{self._cluster.master_port}"

    def _connect(self) -> None:
        """It sends nothing before the greeting, since an earlier job's scheduler may still have the port."""
        cluster = self._cluster
        with suppress(OSError):
            connection = socket.create_connection((cluster.master_addr, cluster.master_port), _GREETING_SECONDS)
            line = Line(connection)
            with suppress(OSError):
                if connection.recv(len(GREETING)) == GREETING:
                    self._line = line
                    self._posts.clear()
                    self._lost.clear()
                    self._send("size", [cluster.nodes, cluster.workers])
                    return
            connection.close()
        time.sleep(_RETRY_SECONDS)

    def _send(self, topic: str, value: object) -> None:
        if self._line:
            self._line.send(encoded(self._cluster.node_rank, topic, value))

    def _listen(self, seconds: float) -> None:
        while self._line and select.select([self._line.connection], [], [], seconds)[0]:
            seconds = 0
            messages = self._line.receive()
            for node, topic, value in messages or ():
                self._posts[topic][node] = value
                if topic == "progress":
                    self.last_progress = time.monotonic()
                if (node, topic) == (HUB, LOST):
                    self._lost.add(value)
            if messages is None:
                self._line.connection.close()
                self._line = None
                if not self._posts[CLOSING] and not self._cluster.scheduler_is_apart:
                    self._lost.add(0)


def open_hub(address: str, port: int) -> Hub:
    try:
        return Hub(address, port)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {address}:{port}: {error.strerror}; give every node another --master-addr or port"
        ) from error
