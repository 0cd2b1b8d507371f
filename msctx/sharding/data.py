"""Each replica's part of the data, and their results put together."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.common.api import _pynative_executor

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.cells import is_float, tensors_in
from msctx.sharding.ranks import Ranks
from msctx.sharding.state.tensor_files import to_array


@dataclass(frozen=True)
class _Part:
    """One replica's part of a dataset that is read by index."""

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
        fix = "pad them, or pass drop_remainder=True" if length else "pad them"
        raise SetupError(f"{len(data)} samples do not divide among {ranks.replicas} data-parallel ranks; {fix}")
    start = ranks.replica * length
    if isinstance(data, list | tuple | range | np.ndarray | ms.Tensor):
        return data[start : start + length]
    return _Part(data, range(start, start + length))


def gathered(value: Any, ranks: Ranks, axis: Callable[[], Axis], total: int | None) -> Any:
    return _by_member(lambda parts: _as_given(_joined(parts, total)), _of_each_replica(value, ranks, axis))


def mean_of(value: Any, ranks: Ranks, axis: Callable[[], Axis], total: int | None) -> Any:
    def mean(parts: list[Any]) -> Any:
        samples = _regular(parts if total is None else _joined(parts, total))
        if samples is None:
            raise SetupError(
                "`mean` needs numbers of one shape on every rank; for one value a sample, give `total=`, "
                "and for anything else use `gather`"
            )
        return samples.mean(0) if isinstance(samples, ms.Tensor) else ms.Tensor(np.mean(samples, 0))

    return _by_member(mean, _of_each_replica(value, ranks, axis))


def _of_each_replica(value: Any, ranks: Ranks, axis: Callable[[], Axis]) -> list[Any]:
    """Values go through the host. Only a tensor that may be differentiated stays on the device."""
    recorded: list[Tensor] = []
    packed = _packed(value, recorded)
    every_ranks = ranks.share([packed, [each.shape for each in recorded]])
    values, shapes = zip(*(every_ranks[rank if ranks.has_peers else 0] for rank in ranks.leaders), strict=True)
    if len(set(map(len, shapes))) > 1:
        raise SetupError("inside a function that is differentiated, each rank must give the same number of tensors")
    copies = [_of_all_ranks(each, [theirs[at] for theirs in shapes], axis()) for at, each in enumerate(recorded)]
    return [_unpacked(each, [tensors[replica] for tensors in copies]) for replica, each in enumerate(values)]


def _of_all_ranks(tensor: Tensor, shapes: list[list[int]], axis: Axis) -> list[Tensor]:
    """Each rank's loss may use each rank's tensor, so a tensor's gradient is the sum over the ranks."""
    if axis.size == 1:
        return [tensor]
    padding = max(map(prod, shapes)) - tensor.size
    row = tensor.reshape(-1)
    if padding:
        row = ops.cat([row, ops.zeros(padding, row.dtype)])
    rows = axis.enter(axis.gather(row.reshape(1, -1), 0))
    return [rows[rank, : prod(shape)].reshape(tuple(shape)) for rank, shape in enumerate(shapes)]


def _by_member(combine: Callable[[list[Any]], Any], parts: list[Any]) -> Any:
    first = parts[0]
    if not any(isinstance(each, dict | tuple) for each in parts):
        return combine(parts)
    members = [_members_of(each) for each in parts]
    if any(each != members[0] for each in members):
        raise SetupError(f"the ranks' values have different members: {', '.join(map(str, members))}")
    if isinstance(first, dict):
        return {key: _by_member(combine, [each[key] for each in parts]) for key in first}
    return tuple(_by_member(combine, list(each)) for each in zip(*parts, strict=True))


def _members_of(value: Any) -> object:
    if isinstance(value, dict):
        return set(value)
    return len(value) if isinstance(value, tuple) else None


def _joined(parts: list[Any], total: int | None) -> Any:
    """The samples of all ranks: one array if they have one shape, and else a list."""
    are_batches = all(isinstance(each, ms.Tensor) and each.ndim for each in parts)
    if total is None and are_batches and len({each.shape[1:] for each in parts}) == 1:
        return ops.cat(parts)  # one operator, and not one for each sample
    parts = [each if isinstance(each, list) or len(getattr(each, "shape", ())) else [each] for each in parts]
    samples = [sample for part in parts for sample in part]
    if total is not None:
        if not 0 <= len(samples) - total < len(parts):
            raise SetupError(
                f"`total` is {total}, but the ranks hold {len(samples)} samples; gather once, after the last batch"
            )
        # `data_shard` deals the samples out in turn, and pads with the first ones.
        samples = [part[turn] for turn in range(max(map(len, parts))) for part in parts if turn < len(part)][:total]
    if not samples:
        return np.asarray(parts[0])
    regular = _regular(samples)
    return samples if regular is None else regular


def _regular(samples: Any) -> Any:
    if isinstance(samples, ms.Tensor):
        return samples
    if tensors_in(samples):
        shapes = {each.shape if isinstance(each, ms.Tensor) else None for each in samples}
        return ops.stack(list(samples)) if len(shapes) == 1 and None not in shapes else None
    with suppress(ValueError):  # they differ in shape
        array = np.array(samples)
        if array.dtype.kind in "biufc":
            return array
    return None


def _as_given(value: Any) -> Any:
    if isinstance(value, ms.Tensor):
        return value
    if isinstance(value, np.ndarray):
        return ms.Tensor(value)
    return [ms.Tensor(each) if isinstance(each, np.ndarray) else each for each in value]


def _packed(value: Any, recorded: list[Tensor]) -> Any:
    """Returns data that JSON can hold, with each container and array tagged. It fills `recorded`."""
    if is_float(value) and _pynative_executor.grad_flag() and _pynative_executor.enable_grad():
        recorded.append(value)
        return {"recorded": len(recorded) - 1}
    if isinstance(value, ms.Tensor | np.ndarray | np.generic):
        array = to_array(value) if isinstance(value, ms.Tensor) else np.asarray(value)
        if array.dtype.kind not in "biufc":
            return _packed(array.tolist(), recorded)
        return {"array": [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}
    if isinstance(value, Mapping):
        return {"dict": [[_packed(key, recorded), _packed(item, recorded)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_packed(item, recorded) for item in value]}
    if isinstance(value, list | range):
        return [_packed(item, recorded) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise SetupError(
        f"a {type(value).__name__} cannot be sent to other ranks; use numbers, text, arrays and containers"
    )


def _unpacked(value: Any, recorded: list[Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpacked(item, recorded) for item in value]
    if not isinstance(value, dict):
        return value
    if "recorded" in value:
        return recorded[value["recorded"]]
    if "array" in value:
        dtype, shape, text = value["array"]
        return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
    if "dict" in value:
        return {_unpacked(key, recorded): _unpacked(item, recorded) for key, item in value["dict"]}
    return tuple(_unpacked(item, recorded) for item in value["tuple"])
