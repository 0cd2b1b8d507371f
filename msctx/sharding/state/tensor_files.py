"""Safetensors files, read by slices and written one tensor at a time.

The safetensors package writes only tensors that are all in memory at once, and has no bfloat16 for NumPy.
"""

import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Tensor
from msctx.sharding.placement import Held, overlaps, shape_of
from msctx.system import headers

Array = Any

# By the format's name: MindSpore's type, and the NumPy type of its bytes.
DTYPES = {
    "F64": (ms.float64, "<f8"),
    "F32": (ms.float32, "<f4"),
    "F16": (ms.float16, "<f2"),
    "BF16": (ms.bfloat16, "<u2"),
    "I64": (ms.int64, "<i8"),
    "I32": (ms.int32, "<i4"),
    "I16": (ms.int16, "<i2"),
    "I8": (ms.int8, "i1"),
    "U64": (ms.uint64, "<u8"),
    "U32": (ms.uint32, "<u4"),
    "U16": (ms.uint16, "<u2"),
    "U8": (ms.uint8, "u1"),
    "BOOL": (ms.bool_, "?"),
    "C64": (ms.complex64, "<c8"),
}
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Piece:
    """The elements `held` of some whole tensor, as they lie in a file."""

    path: Path
    header: headers.TensorHeader
    held: Held

    def mapped(self) -> Array:
        """Nothing is read until it is used."""
        dtype = DTYPES[self.header.dtype][1]
        shape = self.header.shape
        if not prod(shape):
            return np.empty(shape, dtype)
        return np.memmap(self.path, dtype, "r", self.header.start, (prod(shape),)).reshape(shape)

    def checksum(self) -> int:
        checksum = 0
        left = self.header.size
        with self.path.open("rb") as file:
            file.seek(self.header.start)
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                checksum = zlib.crc32(chunk, checksum)
                left = left - len(chunk)
        return checksum


def dtype_name(tensor: Tensor) -> str:
    for name, (dtype, _) in DTYPES.items():
        if dtype == tensor.dtype:
            return name
    raise SetupError(f"safetensors cannot hold {getattr(tensor, 'name', 'a tensor')}, which is {tensor.dtype}")


def to_array(tensor: Tensor) -> Array:
    return (tensor.astype(ms.float32) if tensor.dtype == ms.bfloat16 else tensor).asnumpy()


def read(pieces: Iterable[Piece], held: Held, dtype: Any) -> Tensor:
    """The elements `held`, from the pieces that have them."""
    pieces = list(pieces)
    stored = pieces[0].header.dtype
    part = np.empty(shape_of(held), DTYPES[stored][1])
    for piece in pieces:
        for ours, theirs in overlaps(held, piece.held):
            part[ours] = piece.mapped()[theirs]
    if stored == "BF16":  # the upper half of a float32
        part = part.astype(np.uint32)
        part <<= 16
        part = part.view(np.float32)
    tensor = ms.Tensor.from_numpy(part) if part.ndim else ms.Tensor(part)
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def write(path: Path, entries: Mapping[str, headers.TensorHeader], tensors: Iterable[Tensor]) -> list[int]:
    """`tensors` are those that `entries` describe, in their order. Returns the checksum of each."""
    checksums = []
    with path.open("wb") as file:
        file.write(headers.safetensors_header(entries, {"format": "ms"}))
        for tensor in tensors:
            data = np.ascontiguousarray(to_array(tensor)).reshape(-1)
            if tensor.dtype == ms.bfloat16:
                data = data.view(np.uint16)[1::2].copy()
            file.write(data.data)
            checksums.append(zlib.crc32(data.data))
        file.flush()
        os.fsync(file.fileno())
    return checksums
