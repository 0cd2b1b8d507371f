"""Tells `msctx launch` what only a rank can know. Without a launch, it tells nobody."""

import json
import os
from contextlib import suppress
from functools import cache

from msctx.host.process import CHANNEL_VARIABLE

# The kinds of news.
ENTERED = "entered"  # so many barriers
LEFT_AFTER = "left_after"  # so many barriers
SIGNALLED = "signalled"  # by this signal, after which the rank will save and end
COMPLETED = "completed"  # the trainer has taken its last step


def tell_launch(kind: str, value: int, rank: int | None = None) -> None:
    with suppress(KeyError, OSError):
        os.write(_channel(), json.dumps({"rank": rank, kind: value}).encode() + b"\n")


@cache
def _channel() -> int:
    return os.open(os.environ[CHANNEL_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
