"""Writing files so that a reader sees the old one or the new one, never a part."""

import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from msctx.diagnostics import SetupError

Pathlike = str | os.PathLike[str]


@contextmanager
def replacing(target: Pathlike, *, copy_of: Sequence[Pathlike] = ()) -> Iterator[Path]:
    """Yield a path to write a file or a folder to. It becomes `target` if the block ends well.

    A file that holds the content of others is no more readable than they are.
    """
    final = Path(os.path.realpath(target))
    try:
        _refuse_to_replace(target, final)
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.parent / f".{uuid4().hex[:8]}-{final.name[-50:]}"  # beside it, and with the same suffix
        try:
            if copy_of:
                draft.touch()
                keep_private(draft, copy_of)
            yield draft
            if final.is_file():
                keep_private(final, copy_of)
            if final.is_file() and not _takes_over(draft, final):
                _overwrite(final, draft.read_bytes())
            else:
                draft.replace(final)
        finally:
            _remove(draft)
    except OSError as error:
        raise SetupError(f"cannot write {target}: {error.strerror}; choose another path") from error


def keep_private(copy: Path, sources: Sequence[Pathlike]) -> None:
    """Take all access to a file or a folder from whoever may not read each of the sources."""
    status = copy.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in filter(os.path.exists, sources):
        original = os.stat(source)
        group_may_read = stat.S_IRGRP if original.st_gid == status.st_gid else stat.S_IROTH
        if not original.st_mode & group_may_read:
            mode &= ~stat.S_IRWXG
        if not original.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
    if mode != stat.S_IMODE(status.st_mode):
        with suppress(PermissionError):  # some shared file systems have one mode for all files
            copy.chmod(mode)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _takes_over(draft: Path, final: Path) -> bool:
    """Whether the draft can stand for the old file in all but its content: its owner, its mode and its other names."""
    status = final.stat()
    try:
        os.chown(draft, status.st_uid, status.st_gid)
        shutil.copystat(final, draft)
    except OSError:
        return False
    draft.touch()
    return status.st_nlink == 1


def _overwrite(file: Path, data: bytes) -> None:
    """The end goes first, so that a full disk is met before any old byte is lost."""
    with file.open("r+b") as stream:
        size = stream.seek(0, os.SEEK_END)
        try:
            stream.write(data[size:])
            stream.flush()
        except OSError:
            os.truncate(file, size)
            raise
        stream.seek(0)
        stream.write(data)
        stream.truncate()


def _refuse_to_replace(target: Pathlike, final: Path) -> None:
    """Only a file that may be written, or an empty folder that nobody here works in, gives way."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        reason = "it is not a regular file"
    elif not mode & 0o222 or not os.access(final, os.W_OK):
        reason = "it is read-only"
    elif os.path.samefile(final, os.curdir):
        reason = "it is the working folder"
    else:
        return
    raise SetupError(f"cannot write {target}: {reason}; choose another path")


def write_text(target: Pathlike, text: str, *, copy_of: Sequence[Pathlike] = ()) -> None:
    write_bytes(target, text.encode(), copy_of=copy_of)


def write_bytes(target: Pathlike, data: bytes, *, copy_of: Sequence[Pathlike] = ()) -> None:
    with replacing(target, copy_of=copy_of) as draft:
        draft.write_bytes(data)


def write_json(target: Pathlike, value: object, *, copy_of: Sequence[Pathlike] = ()) -> None:
    write_text(target, json_text(value), copy_of=copy_of)


def json_text(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "msctx")


def run_folder(parent: Path, suffix: str = "", *, create: bool = True) -> Path:
    """A folder named after this moment, which no other run has or will get."""
    stamp = time.strftime("%Y%m%d-%H%M%S") + suffix
    attempts = count(2)
    folder = parent / stamp
    try:
        if create:
            parent.mkdir(parents=True, exist_ok=True)
        while create:
            with suppress(FileExistsError):
                folder.mkdir()
                break
            folder = parent / f"{stamp}-{next(attempts)}"
    except OSError as error:
        raise SetupError(f"cannot write logs to {parent}: {error.strerror}; choose another folder") from error
    return folder


def claim(paths: Sequence[Path]) -> bool:
    """Create all of these files, or none if one exists. Of two processes that want one file, only one succeeds."""
    created: list[Path] = []
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            created.append(path)
    except OSError as error:
        for path in created:
            path.unlink()
        if not isinstance(error, FileExistsError) or not paths[0].parent.is_dir():
            raise SetupError(
                f"cannot write logs to {paths[0].parent}: {error.strerror}; choose another folder"
            ) from error
    return len(created) == len(paths)


def as_json(value: Mapping[str, object]) -> dict[str, Any]:
    """Returns plain data, as a reader of the JSON gets it. JSON has no NaN, so that becomes text."""
    text = json.dumps(value, default=lambda odd: dict(odd) if isinstance(odd, Mapping) else str(odd))
    return dict(json.loads(text, parse_constant=str))
