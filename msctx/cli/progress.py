"""A line that shows that a command is still at work. It appears only on a terminal, and only after a while."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

import click

_QUIET_SECONDS = 2


@contextmanager
def working(label: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    done = Event()
    ticker = Thread(target=_tick, args=(label, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _tick(label: str, done: Event) -> None:
    started = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    while not done.is_set():
        click.secho(f"\r{label}: {time.monotonic() - started:.0f} s", dim=True, err=True, nl=False)
        done.wait(1)
    click.echo("\r\x1b[K", err=True, nl=False)
