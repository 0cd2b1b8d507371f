"""Writes a model's tensors as safetensors files with their index."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from msctx.huggingface.tensors import Array
from msctx.system.files import write_json
from msctx.system.headers import TensorHeader, safetensors_header

Headers = Mapping[str, TensorHeader]

_SHARD_BYTES = 4 * 10**9


def write_shards(
    folder: Path, headers: Headers, tensors: Iterator[tuple[str, Array]], progress: Callable[[float], None]
) -> None:
    """`tensors` come in the order of `headers`. `progress` gets the share that is written."""
    shards = _shards(headers)
    total = sum(header.size for header in headers.values())
    written = 0

    def count(size: int) -> None:
        nonlocal written
        written += size
        progress(written / total)

    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / name, shard, tensors, count)
        files |= dict.fromkeys(shard, name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def write_safetensors(
    path: Path, headers: Headers, tensors: Iterator[tuple[str, Array]], count: Callable[[int], object] = int
) -> None:
    with path.open("wb") as file:
        file.write(safetensors_header(headers, {"format": "pt"}))
        for name, header in headers.items():
            given, tensor = next(tensors)
            assert (given, tensor.shape, tensor.nbytes) == (name, header.shape, header.size)
            file.write(np.ascontiguousarray(tensor).data)
            del tensor  # before the next one is read
            count(header.size)


def _shards(headers: Headers) -> list[Headers]:
    shards: list[dict[str, TensorHeader]] = [{}]
    size = 0
    for name, header in headers.items():
        if size and size + header.size > _SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = header
        size += header.size
    return list(shards)
