"""Each replica's part of the data, and their results put together."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np

from msctx.diagnostics import SetupError
from msctx.runtime.collectives import gather_bytes
from msctx.runtime.ranks import Ranks
from msctx.sharding.tensor_files import to_array


@dataclass(frozen=True)
class _Part:
    """Of a dataset that is read by index."""

    dataset: Any
    indexes: range

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indexes[index]]

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in self.indexes)


def part_of(data: Any, ranks: Ranks, drop_remainder: bool) -> Any:
    if isinstance(data, dict):
        return {name: part_of(column, ranks, drop_remainder) for name, column in data.items()}
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
        raise SetupError(f"a {type(data).__name__} cannot be read by index; make a dataset with `**ctx.data_shard`")
    length, left_over = divmod(len(data), ranks.replicas)
    if not length or (left_over and not drop_remainder):  # a rank with a step more would wait for ever
        fix = "pad them" + ", or pass drop_remainder=True" * bool(length)
        raise SetupError(f"{len(data)} samples do not divide among {ranks.replicas} data-parallel ranks; {fix}")
    start = ranks.replica * length
    if isinstance(data, list | tuple | range | np.ndarray | ms.Tensor):
        return data[start : start + length]
    return _Part(data, range(start, start + length))


def of_each_replica(value: Any, ranks: Ranks) -> list[Any]:
    """As arrays, through the host: this is for metrics, not for activations."""
    array = to_array(value) if isinstance(value, ms.Tensor) else np.asarray(value)
    if not ranks.has_peers:
        return [array] * ranks.replicas
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    every_ranks = gather_bytes(buffer.getvalue())
    return [np.load(io.BytesIO(every_ranks[rank])) for rank in ranks.leaders]
