"""Output while a job runs. A terminal that has gone, or a pipe that was closed, must not end the job."""

import os
import sys
from typing import TextIO

import click

from msctx.diagnostics import printable


class Terminal:
    def __init__(self) -> None:
        self._bar_is_open = False

    def say(self, text: str) -> None:
        self._close_bar()
        _write(sys.stderr, click.style(f"msctx: {printable(text)}", dim=True) + "\n")

    def error(self, headline: str, details: list[str]) -> None:
        self._close_bar()
        lines = [f"\n{click.style('error', fg='red', bold=True)}: {printable(headline)}"]
        lines += [f"  {printable(line.expandtabs())}" for line in details]
        _write(sys.stderr, "\n".join(lines) + "\n")

    def output(self, line: str) -> None:
        """A line that starts with a carriage return redraws a progress bar; in a pipe, each state gets a line."""
        if line.startswith("\r") and sys.stdout.isatty():
            self._bar_is_open = True
            _write(sys.stdout, line)
        else:
            self._close_bar()
            _write(sys.stdout, line.lstrip("\r") + "\n")

    def _close_bar(self) -> None:
        if self._bar_is_open:
            self._bar_is_open = False
            _write(sys.stdout, "\n")


def _write(stream: TextIO, text: str) -> None:
    try:
        click.echo(text, stream, nl=False)
    except OSError:  # Python would try again when it exits, and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
