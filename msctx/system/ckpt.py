"""MindSpore's .ckpt files, which are protobuf: where their tensors are, and what a strategy file says of them."""

from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_int64
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from msctx.system.headers import TensorHeader

_NUMBER = 0
_BYTES = 2  # protobuf's wire types
_CHECKSUM = b"crc_num"
_CHECKSUM_BYTES = 17
# The fields of a strategy file, and of each layout in it.
_LAYOUT_ITEMS = 3
_DEVICE_MATRIX = 1
_TENSOR_MAPS = 2
_SHARD_STEP = 6
_SHARD_SIZE = 7


Extent = tuple[int, int]  # the start and the size of some bytes in a file


@dataclass(frozen=True)
class SliceLayout:
    """How a strategy file splits one parameter over the ranks of its pipeline stage."""

    device_matrix: tuple[int, ...]
    tensor_map: tuple[tuple[int, ...], ...]  # for each dim, the axes that split it, counted from the last; or -1
    optimizer_shards: int  # 0: none; -1: as many as there are copies


def ckpt(path: Path) -> dict[str, TensorHeader]:
    """Raises ValueError with what is wrong. A large tensor is stored in pieces, of which the first is given."""
    tensors: dict[str, TensorHeader] = {}
    for name, header, _ in _pieces(path):
        tensors.setdefault(name, header)
    if not tensors:
        raise ValueError("is empty")
    return tensors


def extents(path: Path) -> dict[str, list[Extent]]:
    found: dict[str, list[Extent]] = {}
    for name, header, size in _pieces(path):
        found.setdefault(name, []).append((header.start, size))
    return found


def _pieces(path: Path) -> Iterator[tuple[str, TensorHeader, int]]:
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
                    yield name, *_tensor(file, size)


def _tensor(file: BinaryIO, size: int) -> tuple[TensorHeader, int]:
    shape = []
    dtype = ""
    start = 0
    content_bytes = 0
    for field, number in _fields(file, file.tell() + size):
        if field == 1:
            shape.append(number)
        elif field == 2:
            dtype = file.read(number).decode(errors="replace")
        else:
            start = file.tell()
            content_bytes = number
    return TensorHeader(dtype, tuple(shape), start), content_bytes


def slice_layouts(strategy: bytes) -> dict[str, SliceLayout]:
    """Reads a strategy file. Raises ValueError with what is wrong."""
    layouts = {}
    for item in map(_message, _message(strategy)[_LAYOUT_ITEMS]):
        (name,) = item[1]
        (layout,) = map(_message, item[2])
        (devices,) = map(_numbers, layout[_DEVICE_MATRIX])
        maps = [_numbers(each) for each in layout[_TENSOR_MAPS]]
        tensor_map = [(axis,) for axis in maps[0]] if len(maps) == 1 else filter(None, maps)
        shards = layout[_SHARD_SIZE][0] if any(layout[_SHARD_STEP]) else 0
        layouts[name.decode()] = SliceLayout(devices, tuple(tensor_map), shards)
    return layouts


def _message(data: bytes) -> dict[int, list[Any]]:
    """Returns the values of each field: numbers, or bytes."""
    file = BytesIO(data)
    values: dict[int, list[Any]] = defaultdict(list)
    while file.tell() < len(data):
        field, wire_type = divmod(_varint(file), 8)
        number = _varint(file)
        if wire_type not in (_NUMBER, _BYTES) or (wire_type == _BYTES and file.tell() + number > len(data)):
            raise ValueError("is truncated, or is no strategy file")
        values[field].append(file.read(number) if wire_type == _BYTES else c_int64(number).value)
    return values


def _numbers(data: bytes) -> tuple[int, ...]:
    return tuple(_message(data)[1])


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
