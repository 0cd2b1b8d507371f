"""Each pipeline stage's layers, and how many of them are recomputed."""

from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from msctx.job.stages import Chunks, count_for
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
        # With swapped activations, graph mode lists layers by number too.
        if isinstance(recompute, frozenset) or (shape.training.swaps_activations and isinstance(recompute, tuple)):
            whole = sum(layer in recompute for layer in layers)
        else:
            whole = min(count_for(recompute, index), len(layers))
        partly = [max(min(count_for(setting, index), len(layers)) - whole, 0) for setting in (select, gathers)]
        stages.append(Stage(index, len(layers) - with_experts, with_experts, whole, *partly))
    return stages
