"""The tokens of all samples, in a file, so that memory does not grow with the data."""

import os
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import IO, Any

import numpy as np

from msctx.huggingface.data.samples import Tokens

Array = Any

_TOKEN_BYTES = 4


class TokenStore:
    """A token that the model learns is kept as it is, and any other as `~token`, which is negative."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.largest_token = 0
        self._lengths = array("i")
        self._is_text = bytearray()

    @property
    def lengths(self) -> Array:
        return np.array(self._lengths, np.int32)

    @property
    def is_text(self) -> Array:
        return np.array(self._is_text, bool)

    def add(self, samples: Sequence[Tokens], is_text: Sequence[bool]) -> None:
        tokens = ~np.fromiter(chain.from_iterable(sample.ids for sample in samples), np.int32)
        self.largest_token = max(self.largest_token, int(~tokens.min()))
        position = 0
        for sample in samples:
            for start, end in sample.learnt:
                tokens[position + start : position + end] ^= -1
            position += len(sample.ids)
            self._lengths.append(len(sample.ids))
        self._is_text.extend(is_text)
        self.file.write(tokens.tobytes())
        self.file.flush()

    def read(self, starts: Sequence[int], lengths: Sequence[int]) -> Array:
        """Returns these stretches, one after another."""
        descriptor = self.file.fileno()
        places = zip(starts, lengths, strict=True)
        data = b"".join(os.pread(descriptor, length * _TOKEN_BYTES, start * _TOKEN_BYTES) for start, length in places)
        return np.frombuffer(data, np.int32)
