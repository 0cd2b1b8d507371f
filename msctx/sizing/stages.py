"""Each pipeline stage's layers, and how many of them are recomputed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from msctx.layout.stages import Chunks
from msctx.sizing.shape import Shape


@dataclass(frozen=True)
class Stage:
    """A stage's layers. Recomputation takes the first ones, which are the dense ones."""

    index: int
    dense: int
    with_experts: int
    recomputed: int = 0
    select_recomputed: int = 0  # further layers that recompute their activation function alone
    regathered: int = 0  # further layers that gather their inputs again

    @property
    def layers(self) -> int:
        return self.dense + self.with_experts


def stages_of(
    shape: Shape, chunks: Chunks, recompute: Any = False, select: Any = False, gathers: Any = False
) -> list[Stage]:
    """The last three are `recompute`, `select_recompute` and `select_comm_recompute`."""
    starts = list(accumulate((count for row in chunks for count in row), initial=0))
    count = len(chunks[0])
    stages = []
    for index in range(count):
        spans = (range(starts[chunk], starts[chunk + 1]) for chunk in range(index, len(starts) - 1, count))
        layers = list(chain.from_iterable(spans))
        with_experts = sum(map(shape.has_experts, layers)) if shape.experts else 0
        whole = min(_count_for(recompute, index), len(layers))
        if shape.training.swaps_activations and isinstance(recompute, tuple):  # it then lists layers by number
            whole = sum(layer in recompute for layer in layers)
        partly = [max(min(_count_for(setting, index), len(layers)) - whole, 0) for setting in (select, gathers)]
        stages.append(Stage(index, len(layers) - with_experts, with_experts, whole, *partly))
    return stages


def _count_for(setting: Any, stage: int) -> int:
    every = 10**6
    if setting is False:
        return 0
    if isinstance(setting, Mapping):
        return max((_count_for(counts, stage) for counts in setting.values()), default=0)
    if isinstance(setting, bool) or any(isinstance(entry, str) for entry in setting):
        return every if setting else 0
    if any(isinstance(entry, list | tuple) for entry in setting):  # a row for each chunk
        return sum(_count_for(row if isinstance(row, list | tuple) else bool(row), stage) for row in setting)
    entry = setting[stage] if stage < len(setting) else 0
    return every if entry is True else int(entry)
