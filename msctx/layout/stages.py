"""Layers per pipeline stage. A stage holds one chunk of layers, or several when it is interleaved."""

from collections.abc import Sequence
from typing import Any

Chunks = list[list[int]]  # [chunk][stage]


def layers_per_chunk(layers: int, stages: int, interleave: int = 1, offset: Any = 0) -> Chunks:
    """An even share for each chunk, plus its offset. Raises ValueError where MindFormers' layout is wrong.

    5 layers on 2 stages with offset [1, 0] give [[3, 2]].
    """
    chunks = stages * interleave
    if chunks == 1:
        return [[layers]]
    share, spare = divmod(layers, chunks)
    rows, written_sum = _broadcast(offset, stages, interleave)
    counts = [[share + extra for extra in row] for row in rows]
    flat = [count for row in counts for count in row]
    if written_sum != spare:
        raise ValueError(f"the offsets must add up to {spare}")
    if sum(flat) != layers:
        raise ValueError(f"repeated for every chunk, this plans {sum(flat)} layers")
    if min(flat) < 0:
        raise ValueError("this gives a stage a negative number of layers")
    if 0 in flat[1:-1]:
        raise ValueError("only the first and the last stage may be empty")
    return counts


def balanced_chunks(layers: int, stages: int, interleave: int = 1) -> Chunks:
    """Spare layers go to the middle first: the ends hold the embedding and the head too."""
    chunks = stages * interleave
    share, spare = divmod(layers, chunks)
    favoured = set([*range(1, chunks - 1), 0][:spare])
    flat = [share + (chunk in favoured) for chunk in range(chunks)]
    return [flat[start : start + stages] for start in range(0, chunks, stages)]


def offset_for(counts: Chunks) -> Any:
    """The shortest `offset` that gives these counts."""
    share = sum(map(sum, counts)) // (len(counts) * len(counts[0]))
    rows = [[count - share for count in row] for row in counts]
    if not any(map(any, rows)):
        return 0
    return rows if len(rows) > 1 else rows[0]


def stage_of_each_layer(counts: Chunks) -> list[int]:
    return [stage for row in counts for stage, count in enumerate(row) for _ in range(count)]


def _broadcast(offset: Any, stages: int, interleave: int) -> tuple[Sequence[Sequence[int]], int]:
    """The offset of each chunk, and the sum of the offsets as written, which is what MindFormers checks."""

    def is_row(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) == stages and all(type(n) is int for n in value)

    if type(offset) is int:
        return [[offset] * stages] * interleave, offset
    if is_row(offset):
        return [offset] * interleave, sum(offset)
    if isinstance(offset, list | tuple) and len(offset) == interleave and all(map(is_row, offset)):
        return offset, sum(map(sum, offset))
    rows = f", in {interleave} rows" if interleave > 1 else ""
    raise ValueError(f"this needs one whole number for each of the {stages} stages{rows}")
