"""Prints what a command says while it works. A terminal that has gone, or a closed pipe, must not end a job."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import TextIO

import click

from msctx.diagnostics import Diagnostic, printable, printable_lines
from msctx.system.messages import Message

_QUIET_SECONDS = 2
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


def styled(diagnostic: Diagnostic) -> str:
    heading, _, rest = str(diagnostic).partition(": ")
    return f"{click.style(heading, fg=_COLOURS[diagnostic.severity], bold=True)}: {rest}\n"


def headed(severity: str, text: str) -> str:
    return f"{click.style(severity, fg=_COLOURS[severity], bold=True)}: {printable_lines(text)}"


class Terminal:
    """The status is one line that redraws itself. In a pipe each new one gets a line, once the wait has become long."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._started = time.monotonic()
        self._status = ""
        self._logged = set[str]()
        self._status_is_drawn = self._bar_is_open = False

    def __call__(self, message: Message) -> None:
        if message.kind == "status":
            self._status = message.text
        elif message.kind == "output":
            self._output(message.text)
        elif message.kind == "warning":
            self.say(styled(message.diagnostic) if message.diagnostic else headed("warning", message.text))
        else:
            self.say(click.style(printable_lines(self._prefix + message.text), dim=True))

    def say(self, text: str) -> None:
        self.clear()
        _write(sys.stderr, text + "\n")

    def tick(self) -> None:
        line = printable(f"{time.monotonic() - self._started:4.0f} s  {self._status}")
        if self._status and sys.stderr.isatty():
            self._status_is_drawn = True
            _write(sys.stderr, "\r\x1b[K" + click.style(line, dim=True))
        elif self._status and self._status not in self._logged:
            self._logged.add(self._status)
            self.say(line)

    def clear(self) -> None:
        if self._status_is_drawn:
            _write(sys.stderr, "\r\x1b[K")
        if self._bar_is_open:
            _write(sys.stdout, "\n")
        self._status_is_drawn = self._bar_is_open = False

    def _output(self, line: str) -> None:
        """A line that starts with a carriage return redraws a progress bar; in a pipe, each state gets a line."""
        if line.startswith("\r") and sys.stdout.isatty():
            self._bar_is_open = True
            _write(sys.stdout, line)
        else:
            self.clear()
            _write(sys.stdout, line.lstrip("\r") + "\n")


@contextmanager
def working(prefix: str = "") -> Iterator[Terminal]:
    terminal = Terminal(prefix)
    done = Event()

    def keep_ticking() -> None:
        done.wait(_QUIET_SECONDS)
        while not done.wait(0.2):
            terminal.tick()

    ticker = Thread(target=keep_ticking, daemon=True)
    ticker.start()
    try:
        yield terminal
    finally:
        done.set()
        ticker.join()
        terminal.clear()


def _write(stream: TextIO, text: str) -> None:
    try:
        click.echo(text, stream, nl=False)
    except OSError:  # Python would try again when it exits, and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
