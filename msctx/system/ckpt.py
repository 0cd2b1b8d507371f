"""The tensors in one of MindSpore's .ckpt files, found without reading their values. It is protobuf."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msctx.system.headers import TensorHeader

_NUMBER = 0
_BYTES = 2  # protobuf's wire types
_CHECKSUM = b"crc_num"
_CHECKSUM_BYTES = 17


def ckpt(path: Path) -> dict[str, TensorHeader]:
    """Raises ValueError with what is wrong. A large tensor is stored in pieces, of which the first is given."""
    tensors: dict[str, TensorHeader] = {}
    with path.open("rb") as file:
        end = file.seek(0, 2)
        file.seek(max(end - _CHECKSUM_BYTES, 0))
        end -= _CHECKSUM_BYTES if file.read(len(_CHECKSUM)) == _CHECKSUM else 0
        file.seek(0)
        for _, entry_bytes in _fields(file, end):
            name = ""
            for field, size in _fields(file, file.tell() + entry_bytes):
                if field == 1:
                    name = file.read(size).decode(errors="replace")
                elif field == 2:
                    tensors.setdefault(name, _tensor(file, size))
    if not tensors:
        raise ValueError("is empty")
    return tensors


def _tensor(file: BinaryIO, size: int) -> TensorHeader:
    shape = []
    dtype = ""
    start = 0
    for field, number in _fields(file, file.tell() + size):
        if field == 1:
            shape.append(number)
        elif field == 2:
            dtype = file.read(number).decode(errors="replace")
        else:
            start = file.tell()
    return TensorHeader(dtype, tuple(shape), start)


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yields each field's number, with its value or else its size. The file then stands at the field's bytes."""
    while file.tell() < end:
        field, wire_type = divmod(_varint(file), 8)
        number = _varint(file)
        following = file.tell() + (number if wire_type == _BYTES else 0)
        if not field or wire_type not in (_NUMBER, _BYTES) or following > end:
            raise ValueError("is truncated, or is no .ckpt file")
        yield field, number
        file.seek(following)


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        number |= (ord(byte or b"\x80") & 0x7F) << shift
        if byte and byte < b"\x80":
            return number
    raise ValueError("is truncated, or is no .ckpt file")
