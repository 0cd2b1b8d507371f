"""Which elements of a whole parameter this rank holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, Protocol

import mindspore as ms
from mindspore import ops

Tensor = Any
Parameter = Any
Ranges = tuple[tuple[int, int], ...]  # of one dim: each start and stop
Held = tuple[Ranges, ...]

_ATTRIBUTE = "msctx_placement"


class RankGroup(Protocol):
    """The ranks that share a dim, such as an `Axis`."""

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int: ...

    def join(self, tensor: Tensor, dim: int) -> Tensor: ...


@dataclass(frozen=True)
class Cut:
    """How one dim is dealt out. Each of `sections` is dealt by itself, and `copies` neighbours get the same part."""

    dim: int
    sections: tuple[int, ...] = ()
    copies: int = 1
    is_of_state: bool = False  # ZeRO's, which the layer's code never sees

    def ranges(self, length: int, axis: RankGroup) -> Ranges:
        sections = self.sections or (length,)
        parts = axis.size // self.copies
        part = axis.index // self.copies
        starts = accumulate(sections, initial=0)
        return tuple(
            (start + size * part // parts, start + size * (part + 1) // parts)
            for start, size in zip(starts, sections, strict=False)
        )

    def in_order(self, joined: Tensor, axis: RankGroup, dim: int) -> Tensor:
        """The whole, from every rank's part laid end to end along `dim`."""
        if not self.sections and self.copies == 1:
            return joined
        length = joined.shape[dim] // axis.size
        sizes = [size // axis.size for size in self.sections] or [length]
        pieces = [
            joined.narrow(dim, rank * length + start, size)
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
            for rank in range(0, axis.size, self.copies)
        ]
        return ops.cat(pieces, dim)


@dataclass(frozen=True)
class Placement:
    """`shape` is that of the whole, and `cuts` lead from there to what this rank holds."""

    shape: tuple[int, ...]
    held: Held
    cuts: tuple[tuple[RankGroup, Cut], ...] = ()
    is_first_copy: bool = True
    summed_ranks: int = 1  # how many ranks each see a part of its gradient, as in a split sequence

    @classmethod
    def whole(cls, shape: Iterable[int]) -> "Placement":
        return cls(tuple(shape), tuple(((0, length),) for length in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return shape_of(self.held)

    def cut(self, axis: RankGroup, cut: Cut) -> "Placement":
        """What is left to this rank when its part is dealt out over another axis."""
        mine = self.held[cut.dim]
        left = tuple(
            (start + max(low - offset, 0), start + min(high - offset, stop - start))
            for low, high in cut.ranges(self.local_shape[cut.dim], axis)
            for (start, stop), offset in _with_offsets(mine)
            if low < offset + stop - start and high > offset
        )
        held = (*self.held[: cut.dim], left, *self.held[cut.dim + 1 :])
        return replace(self, held=held, cuts=(*self.cuts, (axis, cut)))

    def without_state_sharding(self) -> "Placement":
        placement = Placement.whole(self.shape)
        for axis, cut in self.cuts:
            placement = placement if cut.is_of_state else placement.cut(axis, cut)
        return placement

    def joined(self, part: Tensor) -> Tensor:
        """The whole tensor. Every rank must call this."""
        for axis, cut in reversed(self.cuts):
            part = cut.in_order(axis.join(part, cut.dim), axis, cut.dim)
        return part

    def parameter(self, part: Tensor, like: Parameter) -> Parameter:
        return self.mark(ms.Parameter(part, like.name, like.requires_grad))

    def mark(self, parameter: Parameter) -> Parameter:
        setattr(parameter, _ATTRIBUTE, self)
        return parameter


def is_placed(parameter: Parameter) -> bool:
    return hasattr(parameter, _ATTRIBUTE)


def placement_of(parameter: Parameter) -> Placement:
    placement: Placement | None = getattr(parameter, _ATTRIBUTE, None)
    return placement or Placement.whole(parameter.shape)


def is_counted_here(placement: Placement, rank: int) -> bool:
    """Of the ranks that hold the same elements, one writes them and counts them in a norm."""
    return placement.is_first_copy if placement.cuts else rank == 0


def shape_of(held: Held) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in held)


def overlaps(ours: Held, theirs: Held) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yields each block that two parts of one tensor have in common: where it lies in ours, and in theirs."""
    for block in product(*map(_overlaps_in_one_dim, ours, theirs)):
        yield tuple(pair[0] for pair in block), tuple(pair[1] for pair in block)


def _overlaps_in_one_dim(ours: Ranges, theirs: Ranges) -> Iterator[tuple[slice, slice]]:
    for ((start, stop), at), ((their_start, their_stop), their_at) in product(*map(_with_offsets, (ours, theirs))):
        low = max(start, their_start)
        high = min(stop, their_stop)
        if low < high:
            here = at + low - start
            there = their_at + low - their_start
            yield slice(here, here + high - low), slice(there, there + high - low)


def _with_offsets(ranges: Ranges) -> list[tuple[tuple[int, int], int]]:
    """Lists each range, and where it begins in the part that holds them all."""
    return list(zip(ranges, accumulate((stop - start for start, stop in ranges), initial=0), strict=False))
