"""What the first bytes of a data or weight file say. Each reader raises ValueError with what is wrong."""

import json
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path

STATE_INDEX = "msctx_state.json"  # marks the folder of a state that `ctx.save` wrote

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PARQUET_MAGIC = b"PAR1"
_MEGATRON_MAGIC = b"MMIDIDX\x00\x00"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents
_MEGATRON_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}
_MINDRECORD = re.compile(r"\.mindrecord\d*$")
_GIT_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TensorHeader:
    dtype: str
    shape: tuple[int, ...]
    start: int = field(default=0, compare=False)  # of its bytes in the file

    @property
    def size(self) -> int:
        """A type's name holds its number of bits, as BF16 and F8_E4M3 do. BOOL takes a byte."""
        bits = re.search(r"\d+", self.dtype)
        return prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def weight_files(path: Path, format: str) -> list[Path]:
    """The file itself, the files of a folder, or else those of its `rank_*` folders."""
    if not path.is_dir():
        return [path] if path.name.endswith(f".{format}") else []
    return sorted(path.glob(f"*.{format}")) or sorted(path.glob(f"rank_*/*.{format}"))


def whole_files(path: Path) -> list[Path]:
    return [file for file in weight_files(path, "safetensors") if not file.parent.name.startswith("rank_")]


def tensors_in(path: Path) -> dict[str, TensorHeader]:
    return tensors_of(whole_files(path))


def tensors_of(files: list[Path]) -> dict[str, TensorHeader]:
    """The result is empty if any file is damaged."""
    with suppress(ValueError, OSError):
        return {name: tensor for file in files for name, tensor in safetensors(file).items()}
    return {}


def safetensors(path: Path) -> dict[str, TensorHeader]:
    status = path.stat()
    return dict(_safetensors(path.absolute(), status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=512)
def _safetensors(path: Path, *_version: int) -> dict[str, TensorHeader]:
    size = path.stat().st_size
    length = int.from_bytes(_start(path, 8), "little")
    if not 2 <= length <= min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("is not a safetensors file, or is truncated")
    try:
        entries = json.loads(_start(path, 8 + length)[8:])
        entries.pop("__metadata__", None)
        end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        tensors = {
            name: TensorHeader(str(entry["dtype"]), tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
            for name, entry in entries.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("is not a safetensors file") from None
    _refuse_if_short(size, end)
    return tensors


def safetensors_header(tensors: Mapping[str, TensorHeader], metadata: Mapping[str, str] | None = None) -> bytes:
    """Returns the start of a file in which the bytes of these tensors follow, in their order."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.size
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def megatron_corpus(index: Path) -> int:
    """Returns its number of tokens. Its index must be whole, and the .bin beside it as long as the index says."""
    header = _start(index, _MEGATRON_HEADER.size)
    if len(header) < _MEGATRON_HEADER.size or not header.startswith(_MEGATRON_MAGIC):
        raise ValueError("is not a Megatron index")
    token_type: int
    _, _, token_type, sequences, documents = _MEGATRON_HEADER.unpack(header)
    _refuse_if_short(index.stat().st_size, len(header) + 12 * sequences + 8 * documents)
    if not sequences:
        raise ValueError("holds no text")
    token_bytes = _MEGATRON_TOKEN_BYTES.get(token_type, 1)
    with index.open("rb") as file:  # all the lengths come first, and then all the offsets
        file.seek(len(header) + 4 * (sequences - 1))
        length = int.from_bytes(file.read(4), "little")
        file.seek(len(header) + 12 * sequences - 8)
        end = int.from_bytes(file.read(8), "little") + length * token_bytes
    if (size := index.with_suffix(".bin").stat().st_size) < end:
        raise ValueError(f"describes {end:,} bytes, but its .bin has {size:,}")
    return end // token_bytes


def mindrecord(path: Path) -> tuple[str, ...]:
    """Returns its columns, where its header names them."""
    start = _start(path, 10)
    if start[8:] != b'{"':  # a length, and then JSON
        raise ValueError("is not a MindRecord file")
    if not Path(f"{path}.db").exists():
        raise ValueError(f"lacks its index, {path.name}.db")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        length = min(int.from_bytes(start[:8], "little"), _MOST_HEADER_BYTES)
        return tuple(json.loads(_start(path, 8 + length)[8:])["schema"][0]["schema"])
    return ()


def mindrecord_files(path: Path) -> list[Path]:
    """A writer with several shards numbers them after the ending."""
    return (
        sorted(file for file in path.rglob("*.mindrecord*") if _MINDRECORD.search(file.name))
        if path.is_dir()
        else [path]
    )


def parquet_footer(path: Path) -> bytes:
    """Returns the file's metadata, in which each text stands as it is."""
    if _start(path, len(_PARQUET_MAGIC)) != _PARQUET_MAGIC:
        raise ValueError("is not a Parquet file")
    with path.open("rb") as file:
        end = file.seek(max(path.stat().st_size - 8, 0))
        length = int.from_bytes(file.read(4), "little")
        if file.read() != _PARQUET_MAGIC or length > end:
            raise ValueError("is truncated: it lacks the footer of a Parquet file")
        file.seek(end - length)
        return file.read(length)


def json_data(path: Path) -> None:
    if not _start(path, 4096).removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"[")):
        raise ValueError("is not JSON")


def reason(error: ValueError | OSError) -> str:
    """What is wrong with a file, to follow its name."""
    return f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)


def _start(path: Path, count: int) -> bytes:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("is not a file")
    with path.open("rb") as file:
        start = file.read(max(count, len(_GIT_LFS_POINTER)))
    if start.startswith(_GIT_LFS_POINTER):
        raise ValueError("is only a Git LFS pointer")
    return start[:count]


def _refuse_if_short(size: int, expected: int) -> None:
    if size < expected:
        raise ValueError(f"is truncated: it has {size:,} of {expected:,} bytes")
