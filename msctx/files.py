"""Writing files so that a reader sees the old one or the new one, never a part."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from msctx.diagnostics import SetupError


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write a file or a folder to. It becomes `target` if the block ends well."""
    final = Path(target).resolve()
    draft = final.with_name(f".{uuid4().hex[:8]}-{final.name}")  # beside it, and with the same suffix
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if final.is_file():
                shutil.copymode(final, draft)
            draft.replace(final)
        finally:
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {target}: {error.strerror}; choose another path") from error


def write_text(target: str | os.PathLike[str], text: str) -> None:
    with replacing(target) as draft:
        draft.write_bytes(text.encode())


def write_json(target: str | os.PathLike[str], value: object) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")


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
