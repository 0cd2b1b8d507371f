"""Reads logs as they are collected: compressed, rotated, in UTF-16, or with many ranks in one file."""

import bz2
import gzip
import io
import lzma
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msctx.diagnostics import SetupError
from msctx.run.logs.prefixes import source_of
from msctx.run.logs.reader import Log, decoded
from msctx.run.logs.texts import Scratch, Text, Unpacked
from msctx.system.decoding import decode

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_SAMPLE_BYTES = 2**16


def plain(parts: Sequence[Path], scratch: Scratch) -> Text:
    """Joins the parts of a rotated log, the oldest first. A single plain file is read as it is."""
    with _opened(parts[0]) as file:
        if len(parts) == 1 and parts[0].suffix not in OPENERS and not _wide_encoding(file):
            return parts[0]
    text = Unpacked(parts[-1], scratch)
    for part in parts:
        with _opened(part) as file, suppress(EOFError):  # an archive that was cut is read as far as it goes
            for piece in _pieces(file):
                text.append(piece)
    return text


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with OPENERS.get(path.suffix, open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _wide_encoding(file: io.BufferedIOBase) -> str | None:
    head = file.read1(1024)
    file.seek(0)
    reading = decode(head) if b"\0" in head else None
    return reading.encoding if reading and reading.encoding.startswith(("utf_16", "utf_32")) else None


def _pieces(file: Any) -> Iterator[bytes]:
    if wide := _wide_encoding(file):
        return map(str.encode, io.TextIOWrapper(file, wide, "replace"))
    return iter(lambda: file.read1(_SAMPLE_BYTES), b"")


def by_source(text: Text, scratch: Scratch) -> dict[int | str | None, Text]:
    """A text for each process that a launcher's tags name. Under None are the lines with no tag."""
    with Log(text) as log:
        sample = log.read(0, _SAMPLE_BYTES) + log.read(log.size() - _SAMPLE_BYTES, -1)
        lines = [decoded(line) for line in sample.splitlines() if line.strip()]
        tagged = [line for line in lines if source_of(line) is not None]
        # A script may print a numbered list, but it does not tag a traceback.
        if 2 * len(tagged) <= len(lines) and not any("Traceback" in line for line in tagged):
            return {None: text}
        parts: dict[int | str | None, Unpacked] = defaultdict(lambda: Unpacked(log.path, scratch))
        for _, block in log.blocks():
            for line in io.BytesIO(block):
                parts[source_of(line[:300].decode(errors="replace"))].append(line)
    return dict(parts)
