"""The tensors of safetensors files as NumPy arrays, read one at a time. NumPy itself has no bfloat16."""

from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from msctx.diagnostics import MsctxError
from msctx.system import headers
from msctx.system.headers import TensorHeader

Array = Any

# By the format's name: the NumPy type that holds its bytes.
STORAGE_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# NaN and infinity have all these bits. NumPy's own test is slow for float16.
_EXPONENTS = {np.dtype(np.uint16): 0x7F80, np.dtype(np.float16): 0x7C00}


class TensorFiles:
    def __init__(self, files: Iterable[Path]) -> None:
        self.headers: dict[str, TensorHeader] = {}
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                found = headers.safetensors(file)
            except (ValueError, OSError) as error:
                raise MsctxError(f"{file} {headers.reason(error)}") from error
            self.headers |= found
            self._files |= dict.fromkeys(found, file)

    @classmethod
    def of_folder(cls, folder: Path) -> "TensorFiles":
        return cls(headers.whole_files(folder))

    def stored(self, name: str, rows: Sequence[int] | None = None) -> Array:
        """Returns the tensor, or some of its rows, in its storage type."""
        header = self.headers[name]
        if header.dtype not in STORAGE_TYPES:
            raise MsctxError(f"{name} in {self._files[name]} has the type {header.dtype}; only floats can be read")
        dtype = STORAGE_TYPES[header.dtype]
        if rows is None:
            return np.fromfile(self._files[name], dtype, prod(header.shape), offset=header.start).reshape(header.shape)
        return np.array(np.memmap(self._files[name], dtype, "r", header.start, header.shape)[list(rows)])

    def values(self, name: str, rows: Sequence[int] | None = None) -> Array:
        return as_float32(self.stored(name, rows))


def as_float32(stored: Array) -> Array:
    if stored.dtype != np.uint16:
        return stored.astype(np.float32, copy=False)
    widened = stored.astype(np.uint32)
    widened <<= 16  # a bfloat16 is the upper half of a float32
    return widened.view(np.float32)


def store_rounded(values: Array, target: Array) -> None:
    """Rounds float32 values to the nearest of the target's storage type, and ties to even. They must be finite."""
    if target.dtype != np.uint16:
        with np.errstate(over="ignore"):
            target[...] = values
        return
    bits = values.view(np.uint32)
    upper = bits >> 16
    upper &= 1
    upper += 0x7FFF
    upper += bits
    upper >>= 16
    target[...] = upper


def rounded(stored: Array, dtype: str) -> Array:
    if stored.dtype == STORAGE_TYPES[dtype]:
        return stored
    result = np.empty(stored.shape, STORAGE_TYPES[dtype])
    store_rounded(as_float32(stored), result)
    return result


def is_finite(stored: Array) -> bool:
    if stored.dtype not in _EXPONENTS:
        return bool(np.isfinite(stored).all())
    return bool((stored.view(np.uint16) & 0x7FFF).max() < _EXPONENTS[stored.dtype])
