"""Child processes: what to run, and leaving none behind."""

import ctypes
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import current_thread, main_thread

import psutil

from msctx.diagnostics import SetupError

_PR_SET_CHILD_SUBREAPER = 36


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def user_command(words: Sequence[str]) -> list[str]:
    """`train.py ARGS`, or a program. `python` always means the Python that runs msctx."""
    first, *rest = words
    if first in ("python", "python3", sys.executable):
        return user_command(rest) if rest and rest[0].endswith(".py") else [sys.executable, *rest]
    if os.path.isfile(first):
        return list(words) if first.endswith(".py") or shutil.which(first) else [sys.executable, *words]
    if first.endswith(".py") or not shutil.which(first):
        raise SetupError(f"there is no script {first} in {os.getcwd()}; correct its path after `--`, or copy it there")
    return list(words)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (", as when the host runs out of memory" if name == "SIGKILL" else "")


@contextmanager
def owning_descendants(grace_seconds: float = 2) -> Iterator[None]:
    """Works as `ending_descendants`, and a signal raises Interrupted."""
    is_ending = False

    def interrupt(number: signal.Signals) -> None:
        if not is_ending:
            raise Interrupted(number)

    with on_stop_signal(interrupt), ending_descendants(grace_seconds):
        try:
            yield
        finally:
            is_ending = True


def interruptible() -> AbstractContextManager[None]:
    """A signal raises Interrupted, so that what is half written is removed."""

    def interrupt(number: signal.Signals) -> None:
        raise Interrupted(number)

    return on_stop_signal(interrupt)


@contextmanager
def on_stop_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Python gives signals only to the main thread."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *hangup) if current_thread() is main_thread() else ()
    handlers = {number: signal.signal(number, lambda each, _: handle(signal.Signals(each))) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def ending_descendants(grace_seconds: float) -> Iterator[None]:
    """End every process that is started within the block, however it ends."""
    if sys.platform == "linux":  # orphans then become our children instead of init's, so none can hide
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    earlier = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        for stop, patience in ((signal.SIGTERM, grace_seconds), *[(signal.SIGKILL, 1)] * 3):
            survivors = set(psutil.Process().children(recursive=True)) - earlier
            send(stop, survivors)
            psutil.wait_procs(list(survivors), timeout=patience)


def send(number: signal.Signals, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def scripts_under(pid: int) -> list[psutil.Process]:
    """Lists the descendants down to the first Python. That one's children are helpers, such as dataset workers."""
    found = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            found.append(child)
            if not os.path.basename(child.exe()).startswith("python"):
                found += scripts_under(child.pid)
    return found


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
