"""Reads the first batches that the trainer would get."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from msctx.huggingface.data.marking import Decode, marked_sample
from msctx.rehearsal.evidence import DataEvidence

Array = Any

_BATCHES = 4
_ROWS_FOR_AN_END_TOKEN = 1000
_IGNORED_LABEL = -100
_FIRST_TOKENS = 64
_LEAST_PADDING = 2  # one token that does not count may be the sample's last


@dataclass(frozen=True)
class Reading:
    """How the model takes a batch."""

    inputs: Sequence[str]  # to which the columns go, where the config says so
    shifts_labels: bool
    pad_id: int | None
    decode: Decode
    end_tokens: Collection[int]
    must_learn_to_stop: bool
    may_cut: bool  # False for a corpus, which has no samples


@dataclass(frozen=True)
class _Row:
    tokens: Array
    labels: Array  # for each input; `tokens` may have one more
    counts: Array

    def labels_ahead(self, distance: int) -> Array:
        """Says for each label whether it counts, and is the token so far after its input."""
        later = self.tokens[distance:]
        found = np.zeros_like(self.counts)
        found[: len(later)] = self.labels[: len(later)] == later
        return found & self.counts

    @property
    def padding(self) -> int:
        """Returns the length of the last run of one token, of which nothing counts."""
        is_real = self.counts | (self.tokens[: len(self.counts)] != self.tokens[-1])
        length = len(is_real) - 1 - int(np.flatnonzero(is_real).max(initial=-1))
        return length if length >= _LEAST_PADDING else 0

    def is_cut(self, end_tokens: Collection[int]) -> bool:
        return not self.padding and not np.isin(self.labels[self.counts][-1:], list(end_tokens)).any()

    def has_label(self, tokens: Collection[int]) -> bool:
        return bool(np.isin(self.labels[self.counts], list(tokens)).any())


def with_first_batches(data: DataEvidence, dataset: Any, reading: Reading) -> DataEvidence:
    with closing(_batches(dataset, reading.inputs)) as batches:
        first = list(islice(batches, _BATCHES))
        if not first or any(np.ndim(batch.get("input_ids")) != 2 for batch in first):  # no language model
            return data
        columns = [batch[name] for batch in first for name in ("input_ids", "labels") if name in batch]
        data = replace(data, largest_id=max(int(column.max()) for column in columns))
        if any(batch.get("labels", batch["input_ids"]).shape != batch["input_ids"].shape for batch in first):
            return data  # a class for each sample
        rows = [row for batch in first for row in _rows(batch, reading)]
        data = _with_rows(replace(data, batches_read=len(first)), rows, reading)
        if not reading.must_learn_to_stop or not reading.end_tokens:
            return data
        later = islice((row for batch in batches for row in _rows(batch, reading)), _ROWS_FOR_AN_END_TOKEN)
        stops = any(row.has_label(reading.end_tokens) for row in chain(rows, later))
        return replace(data, end_tokens=sorted(reading.end_tokens), learns_to_stop=stops)


def _batches(dataset: Any, inputs: Sequence[str]) -> Any:
    names = inputs or dataset.get_col_names()
    iterator = dataset.create_tuple_iterator(output_numpy=True, num_epochs=1)
    try:
        for columns in iterator:
            yield {name: column for name, column in zip(names, columns, strict=False) if name != "attention_mask"}
    finally:
        iterator.stop()


def _rows(batch: dict[str, Array], reading: Reading) -> Iterator[_Row]:
    tokens = batch["input_ids"]
    inputs = tokens
    labels: Array = batch.get("labels", tokens)
    if reading.shifts_labels:
        inputs = tokens[:, :-1]
        labels = labels[:, 1:]
    mask = batch.get("loss_mask")
    mask = inputs != reading.pad_id if mask is None or mask.shape != inputs.shape else mask != 0
    return map(_Row, tokens, labels, mask & (labels != _IGNORED_LABEL))


def _with_rows(data: DataEvidence, rows: list[_Row], reading: Reading) -> DataEvidence:
    tokens = sum(len(row.counts) for row in rows)
    is_learnt = [False, *rows[0].counts.tolist()]  # the loss at one position is that of the token at the next
    return replace(
        data,
        sample=marked_sample(rows[0].tokens.tolist(), is_learnt, reading.decode),
        first_tokens=rows[0].tokens[:_FIRST_TOKENS].tolist(),
        tokens=tokens,
        counted_tokens=sum(int(row.counts.sum()) for row in rows),
        next_token_labels=sum(int(row.labels_ahead(1).sum()) for row in rows),
        labels_two_ahead=sum(int((row.labels_ahead(2) & ~row.labels_ahead(1)).sum()) for row in rows),
        padding=sum(row.padding for row in rows) / tokens,
        cut=sum(row.is_cut(reading.end_tokens) for row in rows) / len(rows) if reading.may_cut else None,
    )
