"""What a rank holds of a set of weights, once the mesh and the parallel optimizer have split them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from msctx.job.layout import Layout
from msctx.sizing.shape import Shape, Weight


@dataclass(frozen=True)
class WeightShare:
    """Bytes, or numbers of values where the name says so. "Local" is before the optimizer's sharding."""

    values: float = 0
    bytes: float = 0
    local_bytes: float = 0
    gathered_values: float = 0  # local values of the matrices that are sharded
    cast_values: float = 0  # and of those that are not
    expert_values: float = 0  # local values of routed experts, which are among the two above
    shared_bytes: float = 0  # local bytes whose gradients are reduced with other ranks'
    largest_values: float = 0
    largest_local_values: float = 0


def total(parts: Iterable[tuple[WeightShare, float]]) -> WeightShare:
    """The sum of each part, taken so many times."""
    values = size = local = gathered = cast = expert = shared = largest = largest_local = 0.0
    for part, times in parts:
        if times:
            values += times * part.values
            size += times * part.bytes
            local += times * part.local_bytes
            gathered += times * part.gathered_values
            cast += times * part.cast_values
            expert += times * part.expert_values
            shared += times * part.shared_bytes
            largest = max(largest, part.largest_values)
            largest_local = max(largest_local, part.largest_local_values)
    return WeightShare(values, size, local, gathered, cast, expert, shared, largest, largest_local)


class Shares(NamedTuple):
    """The first two have one share for a dense layer, and one for a layer with experts."""

    layers: list[WeightShare]
    adapters: list[WeightShare]
    embedding: WeightShare
    head: WeightShare
    mtp: WeightShare


def shares_of(shape: Shape, layout: Layout) -> Shares:
    """Many layouts of a search differ only in what does not move a weight."""
    sharding = (min(layout.optimizer_level, 1), layout.shard_size, layout.shard_threshold_kb)
    return _shares(
        shape,
        Layout(
            layout.mesh, 1, 1, 1, False, *sharding, layout.whole_vocabulary, dense_shard_size=layout.dense_shard_size
        ),
    )


@lru_cache(maxsize=16)
def _shares(shape: Shape, layout: Layout) -> Shares:
    kinds = (False, shape.experts is not None)
    return Shares(
        [_share(shape.layer_weights(kind), shape, layout) for kind in kinds],
        [_share(shape.adapter_weights(kind), shape, layout) for kind in kinds],
        _embedding_share(shape, layout),
        _head_share(shape, layout),
        _share(shape.mtp_weights(), shape, layout),
    )


def _share(weights: Iterable[Weight], shape: Shape, layout: Layout) -> WeightShare:
    mesh = layout.mesh
    parts = {"rows": mesh.mp, "columns": mesh.mp, "experts": mesh.ep, "experts and width": mesh.ep * mesh.mp, "none": 1}
    return total((_one(weight, parts[weight.split], shape.parameter_bytes, layout), 1) for weight in weights)


def _embedding_share(shape: Shape, layout: Layout) -> WeightShare:
    parts = _vocabulary_parts(shape, layout, layout.mesh.mp * (1 if shape.mcore else layout.mesh.cp))
    table = Weight(shape.vocab, shape.hidden, "rows")
    return _one(table, parts, shape.embedding_bytes, layout, may_shard=shape.embedding_is_sharded)


def _head_share(shape: Shape, layout: Layout) -> WeightShare:
    parts = _vocabulary_parts(shape, layout, layout.mesh.mp)
    return _one(Weight(shape.vocab, shape.hidden, "rows"), parts, shape.parameter_bytes, layout)


def _vocabulary_parts(shape: Shape, layout: Layout, parts: int) -> int:
    return 1 if layout.whole_vocabulary or shape.vocab % parts else parts


def _one(weight: Weight, parts: int, size: int, layout: Layout, *, may_shard: bool = True) -> WeightShare:
    local = weight.count / parts
    holders = max(layout.mesh.size // layout.mesh.pp // parts, 1)
    is_dense = not weight.split.startswith("experts")
    shard_size = layout.dense_shard_size if is_dense and layout.dense_shard_size else layout.shard_size
    group = shard_size if shard_size > 0 and holders % shard_size == 0 else holders
    rows = weight.rows // {"columns": 1, "experts and width": layout.mesh.ep}.get(weight.split, parts)
    is_large = local * size >= layout.shard_threshold_kb * 1024
    if not (may_shard and layout.optimizer_level and is_large and rows % group == 0):
        group = 1
    matrix = local if weight.columns > 1 else 0
    return WeightShare(
        values=local / group,
        bytes=local * size / group,
        local_bytes=local * size,
        gathered_values=matrix if group > 1 else 0,
        cast_values=matrix if group == 1 else 0,
        expert_values=matrix if weight.split.startswith("experts") else 0,
        shared_bytes=local * size if holders > 1 else 0,
        largest_values=local / group,
        largest_local_values=local,
    )
