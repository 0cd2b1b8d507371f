"""Linux's two notations for a set of CPUs."""

from collections.abc import Collection, Iterable
from itertools import groupby


def parse_list(text: str) -> list[int]:
    """`0-2,8` is [0, 1, 2, 8]."""
    spans = [part.partition("-") for part in text.replace("\0", "").split(",") if part.strip()]
    return sorted({cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)})


def format_list(cpus: Iterable[int]) -> str:
    by_gap = groupby(enumerate(sorted(cpus)), key=lambda pair: pair[1] - pair[0])
    runs = [[cpu for _, cpu in run] for _, run in by_gap]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def parse_mask(text: str) -> list[int]:
    """`00000001,00000002` is [1, 32]."""
    mask = int(text.replace(",", "").strip() or "0", 16)
    return [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1]


def named_ranks(ranks: Collection[int]) -> str:
    """Returns `rank 3`, or `ranks 0-2,5`."""
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {format_list(ranks)}"
