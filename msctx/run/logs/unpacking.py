"""Makes plain copies of logs as they are collected: compressed, in UTF-16, or with many ranks in one file."""

import bz2
import gzip
import io
import lzma
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from msctx.diagnostics import SetupError
from msctx.run.logs.prefixes import source_of
from msctx.run.logs.reader import Log, decoded
from msctx.system.decoding import decode

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_SAMPLE_BYTES = 2**16
_LINES_AT_ONCE = 2**14


def plain(path: Path, scratch: Path) -> Path:
    """The file itself, if it needs no copy."""
    try:
        with OPENERS.get(path.suffix, open)(path, "rb") as file:
            head = file.read1(1024)
            reading = decode(head) if b"\0" in head else None
            wide = reading.encoding if reading and reading.encoding.startswith(("utf_16", "utf_32")) else None
            if not wide and path.suffix not in OPENERS:
                return path
            file.seek(0)
            copy = Path(mkdtemp(dir=scratch), path.name)
            with copy.open("wb") as out, suppress(EOFError):  # an archive that was cut is read as far as it goes
                out.writelines(map(str.encode, io.TextIOWrapper(file, wide, "replace")) if wide else _pieces(file))
            return copy
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def by_source(path: Path, scratch: Path) -> dict[int | str | None, Path]:
    """A file for each process that a launcher's tags name. Under None are the lines with no tag."""
    with Log(path) as log:
        sample = log.read(0, _SAMPLE_BYTES) + log.read(log.size() - _SAMPLE_BYTES, -1)
    lines = [decoded(line) for line in sample.splitlines() if line.strip()]
    tagged = [line for line in lines if source_of(line) is not None]
    # A script may print a numbered list, but it does not tag a traceback.
    if 2 * len(tagged) <= len(lines) and not any("Traceback" in line for line in tagged):
        return {None: path}
    folder = Path(mkdtemp(dir=scratch))
    parts = dict[int | str | None, Path]()
    with path.open("rb") as file:
        while batch := list(islice(file, _LINES_AT_ONCE)):
            sorted_out = defaultdict(list)
            for line in batch:
                sorted_out[source_of(line[:300].decode(errors="replace"))].append(line)
            for source, its_lines in sorted_out.items():
                with parts.setdefault(source, folder / str(len(parts))).open("ab") as part:
                    part.writelines(its_lines)
    return parts


def _pieces(file: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read1(_SAMPLE_BYTES), b"")
