"""Which samples share a row."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from msctx.huggingface.data.store import Array
from msctx.job.prepared import MOST_SAMPLES_IN_A_ROW


@dataclass(frozen=True)
class Rows:
    samples: Array  # of one row after another
    ends: Array  # of each row, in `samples`

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> Array:
        return self.samples[self.ends[row - 1] if row else 0 : self.ends[row]]


class _Pool:
    """The samples that have no row yet, both in a random order and by their lengths."""

    def __init__(self, lengths: Array) -> None:
        shuffled = np.random.default_rng(0).permutation(len(lengths)).astype(np.int32)
        counts = np.bincount(lengths)
        self.length_of = memoryview(lengths)
        self.shuffled = memoryview(shuffled)
        self.by_length = memoryview(shuffled[np.argsort(lengths[shuffled], kind="stable")])
        self.group_ends = np.cumsum(counts).tolist()
        self.counts = counts.tolist()
        self.lengths = np.flatnonzero(counts).tolist()  # that some sample still has
        self.is_taken = bytearray(len(lengths))
        self.position = 0

    def next_length(self) -> int:
        while self.is_taken[self.shuffled[self.position]]:
            self.position += 1
        return self.length_of[self.shuffled[self.position]]

    def longest_within(self, room: int) -> int | None:
        index = bisect_right(self.lengths, room)
        return self.lengths[index - 1] if index else None

    def take(self, length: int) -> int:
        sample: int = self.by_length[self.group_ends[length] - self.counts[length]]
        self.is_taken[sample] = True
        self.counts[length] -= 1
        if not self.counts[length]:
            self.lengths.remove(length)
        return sample


def packed(lengths: Array, row_length: int) -> Rows:
    """A row begins with the longest sample, goes on with random ones, and ends with the one that fits best.

    Sorting alone would fill the rows as well, but put the shortest samples together, past the most that a row takes.
    """
    pool = _Pool(lengths)
    samples = array("i")
    ends = array("i")
    while pool.lengths:
        room = row_length
        length: int | None = pool.lengths[-1]
        most = len(samples) + MOST_SAMPLES_IN_A_ROW
        while length and len(samples) < most:
            samples.append(pool.take(length))
            room -= length
            length = _next_for(room, pool)
        ends.append(len(samples))
    return Rows(np.frombuffer(samples, np.int32), np.frombuffer(ends, np.int32))


def _next_for(room: int, pool: _Pool) -> int | None:
    """A random sample must leave room for another."""
    if pool.lengths and pool.next_length() + pool.lengths[0] <= room:
        return pool.next_length()
    return pool.longest_within(room)


def one_a_row(count: int) -> Rows:
    return Rows(np.arange(count, dtype=np.int32), np.arange(1, count + 1, dtype=np.int32))
