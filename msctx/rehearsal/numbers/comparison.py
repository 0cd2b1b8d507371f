"""Whether two forward passes differ by more than rounding, and where that begins."""

from dataclasses import dataclass

import numpy as np

from msctx.huggingface.reference import Trace
from msctx.huggingface.tensors import Array

# As a share of the largest value. `python -m benchmarks numbers` measures how far right and wrong jobs are from it.
TOLERANCE = 3e-5


@dataclass(frozen=True)
class Comparison:
    agrees: bool
    largest_difference: float
    largest_logit: float
    begins: str | None  # the first part of the model whose output differs


def compare(ours: Trace, reference: Trace, tokens: int) -> Comparison:
    """Only the first `tokens` count."""
    expected = reference.logits[:tokens]
    difference = float(np.abs(ours.logits[:tokens] - expected).max())
    largest = float(np.abs(expected).max())
    if _agree(ours.logits[:tokens], expected):
        return Comparison(True, difference, largest, None)
    return Comparison(False, difference, largest, _first_difference(ours, reference, tokens))


def _agree(values: Array, expected: Array) -> bool:
    """NaN agrees with nothing."""
    return values.shape == expected.shape and bool(
        np.abs(values - expected).max() <= TOLERANCE * np.abs(expected).max()
    )


def _first_difference(ours: Trace, reference: Trace, tokens: int) -> str | None:
    if len(ours.states) != len(reference.states):  # a model of the user's own may have other cells
        return None
    for number, (state, expected) in enumerate(zip(ours.states, reference.states, strict=True)):
        if not _agree(state[:tokens], expected[:tokens]):
            return _part_before(number)
    return "the final norm or the output layer"


def _part_before(state: int) -> str:
    if state == 0:
        return "the embedding"
    layer, is_mlp = divmod(state - 1, 2)
    return f"the MLP of layer {layer}" if is_mlp else f"the attention of layer {layer}"
