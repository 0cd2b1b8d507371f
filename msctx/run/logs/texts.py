"""A log's text where no plain file holds it. It stays compressed, in blocks that can each be read alone."""

import os
import tempfile
import zlib
from bisect import bisect_right
from pathlib import Path
from typing import BinaryIO

_BLOCK_BYTES = 2**16


class Scratch:
    """One file without a name, so that nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def store(self, data: bytes) -> tuple[int, int]:
        """Returns its place and its size."""
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  `close` closes it
        packed = zlib.compress(data, 1)
        place = self._file.tell()
        self._file.write(packed)
        return place, len(packed)

    def load(self, place: int, size: int) -> bytes:
        assert self._file
        return zlib.decompress(os.pread(self._file.fileno(), size, place))

    def close(self) -> None:
        if self._file:
            self._file.close()


class Unpacked:
    def __init__(self, path: Path, scratch: Scratch) -> None:
        self.path = path  # of the user's file
        self._scratch = scratch
        self._blocks: list[tuple[int, int]] = []
        self._starts = [0]  # of each block in the text, and of the end that is not stored yet
        self._end = bytearray()

    @property
    def size(self) -> int:
        return self._starts[-1] + len(self._end)

    def append(self, data: bytes) -> None:
        self._end += data
        if len(self._end) >= _BLOCK_BYTES:
            self._blocks.append(self._scratch.store(bytes(self._end)))
            self._starts.append(self.size)
            self._end.clear()

    def read(self, offset: int, size: int) -> bytes:
        end = self.size if size < 0 else min(offset + size, self.size)
        pieces = []
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            block = self._scratch.load(*self._blocks[index]) if index < len(self._blocks) else self._end
            pieces.append(block[offset - self._starts[index] : end - self._starts[index]])
            offset += len(pieces[-1])
        return b"".join(pieces)


Text = Path | Unpacked
