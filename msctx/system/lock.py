"""One process at a time holds a folder, and a dead one never blocks the next.

The kernel's own locks do not reach across hosts on every shared file system. So the lock is a file that names its
holder, who rewrites it every few seconds. On the same host, the holder is alive if its process is. From another host,
it is alive if the file changes.
"""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from msctx.diagnostics import SetupError

NAME = ".msctx.lock"
BEAT_SECONDS = 2.0
_MISSED_BEATS = 6


class FolderInUse(SetupError):
    """A living process holds the folder."""


class FolderLock:
    """Making one takes the lock. `advice` is for whoever finds the folder in use."""

    def __init__(self, folder: Path, advice: str) -> None:
        self._path = folder / NAME
        self._pid = os.getpid()
        self._released = threading.Event()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _alone_on_this_host(folder):
                self._file = self._create(advice)
                self._write(beat=0)
        except OSError as error:
            raise SetupError(f"cannot write to {folder}: {error.strerror}; choose another folder") from error
        self._beating = threading.Thread(target=self._beat, name="msctx lock", daemon=True)
        self._beating.start()

    def close(self) -> None:
        if self._released.is_set() or os.getpid() != self._pid:  # a forked child runs its parent's exit handlers
            return
        self._released.set()
        self._beating.join()
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._file), self._path.stat()):
                self._path.unlink()
        os.close(self._file)

    def _create(self, advice: str) -> int:
        while True:
            with suppress(FileExistsError):
                return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            if holder := _living_holder(self._path):
                raise FolderInUse(f"{self._path.parent} is in use by {holder}; {advice}")
            self._path.unlink(missing_ok=True)

    def _write(self, beat: int) -> None:
        holder = {
            "version": 1,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": self._pid,
            "started": _start_of(self._pid),
            "inode": os.fstat(self._file).st_ino,
            "beat": beat,
        }
        os.pwrite(self._file, json.dumps(holder).encode(), 0)
        os.fsync(self._file)

    def _beat(self) -> None:
        beats = count(1)
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                self._write(next(beats))


@contextmanager
def _alone_on_this_host(folder: Path) -> Iterator[None]:
    """Two processes must not both remove a dead holder's file, since the second would remove the first one's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _living_holder(path: Path) -> str | None:
    holder = _read(path)
    if holder.get("machine") == _machine():
        is_a_copy = holder.get("inode") != _inode(path)
        is_alive = not is_a_copy and holder.get("started") == _start_of(holder["pid"])
        return _name_of(holder) if is_alive else None
    deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
    while time.monotonic() < deadline and path.exists():
        time.sleep(BEAT_SECONDS / 10)
        if (later := _read(path)) and later != holder:
            return _name_of(later)
    return None


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, LookupError):
        holder = dict(json.loads(path.read_bytes()))
        return holder | {"pid": abs(int(holder["pid"]))}
    return {}


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None


def _name_of(holder: dict[str, Any]) -> str:
    return f"process {holder['pid']} on {holder.get('host')}"


def _machine() -> str:
    """The same for all processes that can see one another's ids. Containers on one host cannot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def _start_of(pid: int) -> float | None:
    """The seconds from the boot to the start of a living process. They tell it from a later one with its id."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
