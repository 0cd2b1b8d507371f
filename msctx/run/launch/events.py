"""What the rank wrappers have reported of a job's processes on this host. The scheduler's rank is None."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from signal import Signals
from typing import Any

from msctx.diagnostics import SetupError
from msctx.run.launch.rank_wrapper import SCRIPT_FINISHED, STARTED
from msctx.run.status_events import StatusEvent, status_events
from msctx.runtime.channel import COMPLETED, ENTERED, LEFT_AFTER, SIGNALLED
from msctx.system.processes import is_running

Rank = int | None


class Events:
    """Reads the rank wrappers' channel, and keeps a copy among the logs."""

    def __init__(self, copy: Path) -> None:
        try:
            self.channel = os.path.join(tempfile.mkdtemp(prefix="msctx-"), "events")
            os.mkfifo(self.channel)
        except OSError as error:
            raise SetupError(f"cannot make a pipe in the temporary folder: {error.strerror}; set TMPDIR") from error
        self._reader = open(os.open(self.channel, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        self._copy = copy
        self.wrappers: dict[Rank, int] = {}  # their process ids
        self.statuses: dict[Rank, int] = {}  # of those that have ended or failed, earliest first
        self.finished: set[Rank] = set()  # their scripts ended well; the shutdown may still fail
        self.barriers: dict[int, int] = {}  # how many each rank has entered
        self.signal: Signals | None = None  # the first that a rank has got, and will stop for
        self.is_complete = False  # whether MindFormers' trainer has taken its last step
        self._left_after: dict[int, int] = {}

    def update(self) -> None:
        # Look for the dead first: whatever they reported before their end is then in the channel.
        vanished = [rank for rank, pid in self.wrappers.items() if rank not in self.statuses and not is_running(pid)]
        text = (self._reader.read() or b"").decode()
        for line in text.splitlines():
            self._take_news(json.loads(line))
        for event in status_events(text):
            self._take_status(event)
        for rank in vanished:
            if rank not in self.statuses:
                self._take_status(StatusEvent(rank, self.wrappers[rank], -Signals.SIGKILL, time.time()))

    def close(self) -> None:
        self._reader.close()
        shutil.rmtree(os.path.dirname(self.channel), ignore_errors=True)

    def first_to_leave(self) -> tuple[int, int] | None:
        """Among the ranks that ended well, finds the one that entered the fewest barriers: that count, and the rank."""
        ended_well = self.finished | {rank for rank, status in self.statuses.items() if status == 0}
        return min(((count, rank) for rank, count in self._left_after.items() if rank in ended_well), default=None)

    def _take_news(self, news: dict[str, Any]) -> None:
        if ENTERED in news:
            self.barriers[news["rank"]] = news[ENTERED]
        elif LEFT_AFTER in news:
            self._left_after[news["rank"]] = news[LEFT_AFTER]
        elif SIGNALLED in news:
            self.signal = self.signal or Signals(news[SIGNALLED])
        elif COMPLETED in news:
            self.is_complete = True

    def _take_status(self, event: StatusEvent) -> None:
        if isinstance(event.status, int):
            self.statuses.setdefault(event.rank, event.status)
        elif event.status == STARTED:
            self.wrappers[event.rank] = event.pid
            self.statuses.pop(event.rank, None)  # MindSpore's fault tolerance may start a rank again
            self.finished.discard(event.rank)
        elif event.status == SCRIPT_FINISHED:
            self.finished.add(event.rank)
        with suppress(OSError), self._copy.open("a") as file:
            file.write(event.to_line())
