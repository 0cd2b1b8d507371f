"""Remembers that the scheduler, or `msctx launch`, has asked this process to stop."""

import signal
import threading
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """Until one is made, these signals end the process at once."""

    def __init__(self) -> None:
        self.was_made = False
        self._earlier = {}
        if threading.current_thread() is threading.main_thread():
            self._earlier = {each: signal.signal(each, self._note) for each in _SIGNALS}

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.was_made = True
        if callable(earlier := self._earlier.get(signal.Signals(number))):
            earlier(number, frame)
