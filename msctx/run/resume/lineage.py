"""Which start wrote each save, and which saves lie on the job's latest line of starts.

A save belongs to the start after whose beginning it first appeared. That goes by names and never by clocks, so a
folder may be copied.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from math import inf
from pathlib import Path

from msctx.run.folder import TRACKER
from msctx.run.record import Record, Start
from msctx.run.resume.saves import RankSave, Save


def with_owners(record: Record, saves: Sequence[Save]) -> Record:
    """The record in which each of these saves has a start. Saves that no launch wrote get starts of their own."""
    listed = {name for start in record.starts for name in start.saves}
    runs = _runs_of([save for save in saves if save.name not in listed])
    if runs and record.starts and record.starts[-1].is_open:
        record = record.with_start(-1, saves=[*record.starts[-1].saves, *_names(runs.pop(0))])
    forerunners = [start for start in record.starts if start.logs is None and not start.saves]
    for run in runs:
        record = replace(record, starts=[*record.starts, _unseen_start(record, run, forerunners)])
    return record


def starts_of_latest_line(record: Record) -> list[Start]:
    """The last start that trained, the one whose save it loaded, and so on."""
    line = []
    index = record.last_training
    while index is not None:
        line.append(record.starts[index])
        index = line[-1].parent
    return line


def latest_line(record: Record, saves: Sequence[Save]) -> list[Save]:
    """The saves that the last start wrote or descends from, the latest first."""
    line: list[Save] = []
    last_step = inf
    for start in starts_of_latest_line(record):
        line += [save for save in saves if save.name in start.saves and save.step <= last_step]
        if start.step is not None:
            last_step = min(last_step, start.step)
    return line


def owner_of(record: Record, save: Save) -> int:
    return next(index for index, start in enumerate(record.starts) if save.name in start.saves)


def without_deleted(record: Record, saves: Sequence[Save]) -> Record:
    """A later start may use the name of a deleted save again."""
    names = set(_names(saves))
    starts = [replace(start, saves=[name for name in start.saves if name in names]) for start in record.starts]
    return replace(record, starts=starts)


def _names(saves: Sequence[Save]) -> list[str]:
    return list(dict.fromkeys(save.name for save in reversed(saves)))


def _runs_of(saves: list[Save]) -> list[list[Save]]:
    """The saves of each run of the trainer, the earliest run first."""
    return [list(run) for _, run in groupby(sorted(saves, key=_run_of), key=_run_of)]


def _run_of(save: Save) -> int:
    """MindSpore numbers the runs that write `rank_N` folders. Of the others, an abandoned one counts as -1."""
    if isinstance(save, RankSave):
        return save.run
    return -1 if _was_left_behind(save.path, save.step) else 0


def _was_left_behind(iteration: Path, step: int) -> bool:
    """Whether a run has finished an earlier step after this one was written."""
    tracker = iteration.parent / TRACKER
    with suppress(OSError, ValueError):
        return int(tracker.read_bytes()) < step and iteration.stat().st_mtime < tracker.stat().st_mtime
    return False


def _unseen_start(record: Record, run: list[Save], forerunners: list[Start]) -> Start:
    """The run began below its first save, perhaps from a save of the run before it.

    The history that came before the record may know its layout.
    """
    stated = [save.step for save in run if not isinstance(save, RankSave) or save.number("step_num")]
    first_step = min(stated or [save.step for save in run])
    earlier = [start for start in forerunners if (start.step or 0) < first_step]
    like = earlier[-1] if earlier and not any(start.logs for start in record.starts) else Start()
    return Start(
        step=first_step - 1 if stated else None,
        parent=record.last_training,
        time=like.time,
        layout=like.layout,
        saves=_names(run),
        strategy=like.strategy,
    )
