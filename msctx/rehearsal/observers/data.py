"""Reads the first batches that the trainer would get."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from msctx.rehearsal.evidence import DataEvidence

_BATCHES = 4
_IGNORED_LABEL = -100
_MOST_TOKENS_SHOWN = 48  # of each stretch that counts, or does not
_MOST_STRETCHES = 6
_FIRST_TOKENS = 64


@dataclass(frozen=True)
class Reading:
    """How the model takes a batch."""

    inputs: Sequence[str]  # to which the columns go, where the config says so
    shifts_labels: bool
    pad_id: int | None
    decode: Callable[[list[int]], str]


def with_first_batches(data: DataEvidence, dataset: Any, reading: Reading) -> DataEvidence:
    with closing(_batches(dataset, reading.inputs)) as batches:
        for batch in islice(batches, _BATCHES):
            tokens = batch.get("input_ids")
            if tokens is None or tokens.ndim != 2:  # no language model
                return data
            data = _with_batch(data, batch, reading)
    return data


def _batches(dataset: Any, inputs: Sequence[str]) -> Any:
    names = inputs or dataset.get_col_names()
    iterator = dataset.create_tuple_iterator(output_numpy=True, num_epochs=1)
    try:
        yield from (dict(zip(names, columns, strict=False)) for columns in iterator)
    finally:
        iterator.stop()


def _with_batch(data: DataEvidence, batch: dict[str, Any], reading: Reading) -> DataEvidence:
    tokens = batch["input_ids"]
    inputs = tokens
    labels = batch.get("labels", tokens)
    largest = max(int(tokens.max()), int(labels.max()), data.largest_id or 0)
    if labels.shape != tokens.shape:  # a class for each sample
        return replace(data, largest_id=largest)
    if reading.shifts_labels:
        inputs = tokens[:, :-1]
        labels = labels[:, 1:]
    mask = batch.get("loss_mask")
    mask = inputs != reading.pad_id if mask is None or mask.shape != inputs.shape else mask != 0
    counts = mask & (labels != _IGNORED_LABEL)
    following = tokens[:, 1:]
    width = following.shape[1]
    return replace(
        data,
        sample=data.sample or _marked(tokens[0], counts[0], reading.decode),
        first_tokens=data.first_tokens or tokens[0, :_FIRST_TOKENS].tolist(),
        batches_read=data.batches_read + 1,
        tokens=data.tokens + counts.size,
        counted_tokens=data.counted_tokens + int(counts.sum()),
        next_token_labels=data.next_token_labels + int((counts[:, :width] & (labels[:, :width] == following)).sum()),
        largest_id=largest,
    )


def _marked(tokens: Any, counts: Any, decode: Callable[[list[int]], str]) -> str:
    """The loss at one position is that of the token at the next."""
    is_learnt = np.concatenate([[False], counts]).tolist()
    stretches = groupby(zip(tokens.tolist(), is_learnt, strict=False), key=lambda pair: pair[1])
    texts = []
    for is_counted, pairs in stretches:
        text = _shortened([token for token, _ in pairs], decode)
        texts.append(f"[[{text}]]" if is_counted else text)
    if len(texts) > _MOST_STRETCHES:
        texts = [*texts[:_MOST_STRETCHES], "..."]
    return " ".join(texts)


def _shortened(tokens: list[int], decode: Callable[[list[int]], str]) -> str:
    if len(tokens) > 3 and len(set(tokens[1:])) == 1:  # padding
        repeats = len(tokens) if tokens[0] == tokens[1] else len(tokens) - 1
        return f"{decode(tokens[:2])} (x {repeats})"
    if len(tokens) <= _MOST_TOKENS_SHOWN:
        return decode(tokens)
    half = _MOST_TOKENS_SHOWN // 2
    return f"{decode(tokens[:half])} ... {decode(tokens[-half:])}"
