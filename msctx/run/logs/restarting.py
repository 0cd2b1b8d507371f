"""A launch that may start its job again holds a lock among the logs, so that a failed attempt is not its end."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def may_restart(folder: Path, node: int) -> Iterator[None]:
    """Where the file system has no locks, a report ends with the attempt."""
    path = folder / f"restarts_{node}.lock"
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
            stack.callback(path.unlink, missing_ok=True)
        yield


def is_restarting(folders: Iterable[Path]) -> bool:
    return any(_is_held(path) for folder in folders if folder.is_dir() for path in folder.glob("restarts_*.lock"))


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
