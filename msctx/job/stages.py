"""Layers per pipeline stage. A stage holds one chunk of layers, or several when it is interleaved."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

from msctx.diagnostics import plural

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
    flat = [share + 1 if chunk in favoured else share for chunk in range(chunks)]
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


def layer_range(text: object) -> range:
    """Reads `5` or `0-19`. Raises ValueError for anything else."""
    if not (match := re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", str(text))) or int(match[2] or match[1]) < int(
        match[1]
    ):
        raise ValueError(f"{text} is neither a layer nor a rising range of layers, such as 0-3")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def chunks_of_ranges(texts: Any, layers: int, stages: int, interleave: int) -> Chunks:
    """Reads one text for each stage, such as "0-1,4-5". Raises ValueError unless each layer comes once, in order."""
    if not isinstance(texts, list | tuple) or len(texts) != stages or not all(isinstance(each, str) for each in texts):
        raise ValueError(f"this needs one text for each of the {stages} stages")
    by_stage = [list(map(layer_range, text.split(","))) for text in texts]
    if any(len(ranges) != interleave for ranges in by_stage):
        raise ValueError(f"each stage needs {plural(interleave, 'range')}, one for each chunk")
    rows = list(zip(*by_stage, strict=True))
    listed = [layer for row in rows for span in row for layer in span]
    if lacking := sorted(set(range(layers)) - set(listed)):
        raise ValueError(f"no stage holds layer {lacking[0]}")
    if listed != list(range(layers)):
        raise ValueError(f"the ranges must hold the layers 0 to {layers - 1} once each, in the order of the stages")
    return [[len(span) for span in row] for row in rows]


def layers_of_each_stage(counts: Chunks) -> list[list[int]]:
    stages = stage_of_each_layer(counts)
    return [[layer for layer, its in enumerate(stages) if its == stage] for stage in range(len(counts[0]))]


def ranges_for(counts: Chunks) -> list[str]:
    starts = accumulate((count for row in counts for count in row), initial=0)
    spans = [f"{start}-{end - 1}" for start, end in pairwise(starts)]
    stages = len(counts[0])
    return [",".join(spans[stage::stages]) for stage in range(stages)]


def as_ranges(layers: Iterable[int]) -> list[str]:
    runs = (list(run) for _, run in groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0]))
    return [f"{run[0][1]}-{run[-1][1]}" for run in runs]


def count_for(setting: Any, stage: int) -> int:
    """The layers of a stage that a setting such as `recompute` names. It may be more than the stage has."""
    every = 10**6
    if setting is False:
        return 0
    if isinstance(setting, Mapping):
        return max((count_for(counts, stage) for counts in setting.values()), default=0)
    if isinstance(setting, bool) or any(isinstance(entry, str) for entry in setting):
        return every if setting else 0
    if any(isinstance(entry, list | tuple) for entry in setting):  # a row for each chunk
        return sum(count_for(row if isinstance(row, list | tuple) else bool(row), stage) for row in setting)
    entry = setting[stage] if stage < len(setting) else 0
    return every if entry is True else int(entry)
