"""The lines of a launch folder's events file: when each process started, and how it ended."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class StatusEvent:
    rank: int | None  # None for the scheduler
    pid: int  # of the rank wrapper
    status: int | str  # an exit status, or the rank wrapper's STARTED or SCRIPT_FINISHED
    time: float

    def to_line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def status_events(text: str) -> Iterator[StatusEvent]:
    """A line that was cut off, or that is news of another kind, is passed over."""
    for line in text.splitlines():
        with suppress(ValueError, LookupError, TypeError):
            event = json.loads(line)
            rank = None if event["rank"] is None else int(event["rank"])
            yield StatusEvent(rank, int(event.get("pid", 0)), event["status"], float(event["time"]))
