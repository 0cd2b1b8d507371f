"""Where the launches of one job meet. It passes each line that one of them sends on to all.

It listens on the port of MindSpore's scheduler, which is the one port that every host is sure to reach. Once all nodes
have come it stops listening, and the scheduler takes the port. The connections stay, and nobody else can join them.
"""

import json
import selectors
import socket
import threading
from contextlib import suppress
from typing import Any

GREETING = b"msctx hub 1\n"
HUB = -1  # in the place of a node's number
# The hub's own topics.
PRESENT = "present"
REFUSED = "refused"
LOST = "lost"
CLOSING = "closing"

_POLL_SECONDS = 0.05
_SEND_SECONDS = 5
_LONGEST_LINE = 2**20


class Line:
    """A connection that carries one JSON list a line: the sender's node, a topic and a value."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unfinished = b""
        connection.settimeout(_SEND_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A proxy forgets a silent connection. A host that is gone counts as lost after a quarter of an hour.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 60), (socket.TCP_KEEPINTVL, 60), (socket.TCP_KEEPCNT, 14)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # the next read finds the end
            self.connection.sendall(data)

    def receive(self) -> list[tuple[int, str, Any]] | None:
        """Call it when there is something to read. None once the other end has gone, or has sent nonsense."""
        try:
            data = self.connection.recv(_LONGEST_LINE)
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            messages = [(int(node), str(topic), value) for node, topic, value in map(json.loads, lines)]
        except (OSError, ValueError, TypeError, OverflowError, RecursionError):
            return None
        return messages if data and len(self._unfinished) < _LONGEST_LINE else None


def encoded(node: int, topic: str, value: object = None) -> bytes:
    return json.dumps([node, topic, value]).encode() + b"\n"


class Hub:
    """Passes posts between the nodes, in a thread. A node's first line is its number of nodes and of ranks."""

    def __init__(self, address: str, port: int) -> None:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        self._listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._nodes: dict[Line, int] = {}
        self._size: list[int] | None = None
        self._outbox = b""
        self._closed = threading.Event()
        self.all_have_come = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="msctx hub", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _serve(self) -> None:
        while not self._closed.is_set():
            self._relay(_POLL_SECONDS)
        self._relay(0)
        for line in self._nodes:
            line.send(encoded(HUB, CLOSING))
        for key in list(self._selector.get_map().values()):
            (key.data.connection if key.data else self._listener).close()
        self._selector.close()

    def _relay(self, seconds: float) -> None:
        present = set(self._nodes.values())
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._read(key.data)
            else:
                self._accept()
        if not self.all_have_come.is_set() and present != set(self._nodes.values()):
            self._call_the_roll()
        outbox = self._outbox
        self._outbox = b""
        if outbox:
            for line in self._nodes:
                line.send(outbox)

    def _accept(self) -> None:
        with suppress(OSError):
            line = Line(self._listener.accept()[0])
            line.send(GREETING)
            self._selector.register(line.connection, selectors.EVENT_READ, line)

    def _read(self, line: Line) -> None:
        messages = line.receive()
        if messages is None:
            self._drop(line)
        elif line in self._nodes:
            self._outbox += b"".join(encoded(self._nodes[line], topic, value) for _, topic, value in messages)
        elif messages:
            self._admit(line, node=messages[0][0], size=messages[0][2])

    def _admit(self, line: Line, node: int, size: Any) -> None:
        if not (isinstance(size, list) and list(map(type, size)) == [int, int] and 0 <= node < size[0]):
            reason = "that is no node of a job"
        elif self._nodes and self._size and size != self._size:
            reason = f"the job there has {self._size[1]} ranks on {self._size[0]} nodes"
        elif self.all_have_come.is_set() or node in self._nodes.values():
            reason = f"another launch is node {node} already"
        else:
            self._size = size
            self._nodes[line] = node
            return
        line.send(encoded(HUB, REFUSED, reason))
        self._drop(line)

    def _drop(self, line: Line) -> None:
        """Before all have come, another launch may take the place."""
        node = self._nodes.pop(line, None)
        if node is not None and self.all_have_come.is_set():
            self._outbox += encoded(HUB, LOST, node)
        self._selector.unregister(line.connection)
        line.connection.close()

    def _call_the_roll(self) -> None:
        self._outbox += encoded(HUB, PRESENT, sorted(self._nodes.values()))
        if self._size and len(self._nodes) == self._size[0]:
            self._selector.unregister(self._listener)
            self._listener.close()
            self.all_have_come.set()
