"""Writes the Parquet file that MindFormers' HFDataLoader reads with no handler."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from msctx.huggingface.data.packing import Rows, one_a_row, packed
from msctx.huggingface.data.samples import IGNORED_LABEL
from msctx.huggingface.data.store import Array, TokenStore
from msctx.job.prepared import RECORD_KEY, PreparedData

_TOKENS_OF_A_GROUP = 2**20


@dataclass(frozen=True)
class RowPlan:
    """Where the samples are in the store, and which of them each row gets."""

    length: int
    is_packed: bool
    starts: Array
    lengths: Array
    rows: Rows
    too_long: Array  # the lengths of the samples that are left out
    split_texts: int

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    def padding(self) -> float:
        return 1 - self.tokens / (len(self.rows) * self.length)


def plan_rows(store: TokenStore, length: int, *, pack: bool) -> RowPlan:
    """A text that is too long goes on in another row, which repeats one token, so that each is learnt once."""
    lengths = store.lengths
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    fits = lengths <= length
    is_split = ~fits & store.is_text
    pieces = [
        (start + offset, min(length, whole - offset))
        for start, whole in zip(starts[is_split].tolist(), lengths[is_split].tolist(), strict=True)
        for offset in range(0, whole - 1, length - 1)
    ]
    piece_starts, piece_lengths = np.array(pieces, np.int64).reshape(-1, 2).T
    kept = np.concatenate([lengths[fits], piece_lengths.astype(np.int32)])
    return RowPlan(
        length=length,
        is_packed=pack,
        starts=np.concatenate([starts[fits], piece_starts]),
        lengths=kept,
        rows=packed(kept, length) if pack else one_a_row(len(kept)),
        too_long=lengths[~fits & ~is_split],
        split_texts=int(is_split.sum()),
    )


class RowWriter:
    """Counts the labels as it writes them."""

    def __init__(self, store: TokenStore, plan: RowPlan, pad_token: int, end_tokens: Collection[int]) -> None:
        self.store = store
        self.plan = plan
        self.pad_token = pad_token
        self.end_tokens = list(end_tokens)
        self.counted_tokens = 0
        self.counted_ends = 0

    def write(self, path: Path, record: Callable[[], PreparedData], progress: Callable[[int], None]) -> None:
        """The rows are shuffled, since the first ones have the longest samples. `record` is asked at the end."""
        names = ["input_ids", "labels", "actual_seq_len"] if self.plan.is_packed else ["input_ids", "labels"]
        schema = pyarrow.schema([(name, pyarrow.list_(pyarrow.int32())) for name in names])
        order = np.random.default_rng(0).permutation(len(self.plan.rows))
        step = max(1, _TOKENS_OF_A_GROUP // self.plan.length)
        with pyarrow.parquet.ParquetWriter(path, schema, write_statistics=False) as file:
            for done in range(0, len(order), step):
                progress(done)
                columns = self._columns(order[done : done + step].tolist())
                file.write_table(pyarrow.table(columns[: len(names)], schema=schema))
            file.add_key_value_metadata({RECORD_KEY: record().to_json()})

    def _columns(self, rows: list[int]) -> list[Array]:
        plan = self.plan
        marked = np.full((len(rows), plan.length), ~self.pad_token, np.int32)
        labels = np.full_like(marked, IGNORED_LABEL)
        all_ends = []
        for index, row in enumerate(rows):
            samples = plan.rows[row]
            ends = np.cumsum(plan.lengths[samples], dtype=np.int32)
            tokens = self.store.read(plan.starts[samples].tolist(), plan.lengths[samples].tolist())
            marked[index, : len(tokens)] = tokens
            labels[index, : len(tokens) - 1] = np.where(tokens[1:] >= 0, tokens[1:], IGNORED_LABEL)
            labels[index, ends - 1] = IGNORED_LABEL  # no sample predicts the next one
            all_ends.append(ends)
        self.counted_tokens += int((labels != IGNORED_LABEL).sum())
        self.counted_ends += int(np.isin(labels, self.end_tokens).sum())
        return [_lists(np.maximum(marked, ~marked)), _lists(labels), pyarrow.array(all_ends)]


def _lists(matrix: Array) -> Array:
    offsets = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
    return pyarrow.ListArray.from_arrays(offsets, matrix.ravel())
