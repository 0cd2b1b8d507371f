"""Carries a choice out, and notes the start and its end in the record. Whoever calls these holds the folder."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msctx.config import UnknownValue
from msctx.diagnostics import SetupError
from msctx.job import Job
from msctx.run.folder import TRACKER, JobFolder
from msctx.run.identity import JobIdentity
from msctx.run.record import Ending, Record, read_record, write_record
from msctx.run.resume.choice import Choice
from msctx.run.resume.lineage import with_owners, without_deleted
from msctx.run.resume.loading import copy_strategy
from msctx.run.resume.saves import IterationSave, saves_in
from msctx.run.resume.shapes import layout_of
from msctx.system.files import write_text
from msctx.system.messages import Messenger


def make_room(job: Job, choice: Choice, messenger: Messenger) -> None:
    folder = JobFolder.of(job)
    if not choice.in_the_way:
        return
    tracker = folder.saves / TRACKER
    paths = dict.fromkeys([*choice.in_the_way, *filter(Path.exists, [tracker])])
    aside = folder.move_aside(paths)
    messenger.note(f"what this start could overwrite is now in {aside}")
    if isinstance(choice.save, IterationSave) and choice.save.path.parent == folder.saves:
        write_text(tracker, str(choice.save.step))


def begin(job: Job, choice: Choice, logs: Path) -> None:
    """`job` is as its config is written."""
    folder = JobFolder.of(job)
    layout = _layout_of(job)
    record = without_deleted(choice.record, saves_in(folder.saves))
    record = _with_strategy_kept(record, folder, layout if choice.start.trains else None)
    if choice.start.trains:
        record = replace(record, job=_identity(job.changed(choice.loading.batch_changes), record.job))
    if choice.start.trains and job.checkpoints.saving.saves:
        _make_save_folder(folder)
    start = replace(choice.start, time=time.time(), logs=str(logs.absolute()), layout=layout)
    write_record(folder, replace(record, starts=[*record.starts, start]), job.config.files)


def end(job: Job, ending: Ending, messenger: Messenger) -> None:
    """A record that cannot be written changes nothing of how the job has ended."""
    folder = JobFolder.of(job)
    try:
        record = read_record(folder)
        if not record.starts:  # the folder was deleted
            return
        if record.starts[-1].trains:
            record = _with_own_saves(record, folder)
        write_record(folder, record.with_start(-1, ending=ending), job.config.files)
    except (SetupError, OSError) as error:
        messenger.warn(f"the end of this start is not recorded: {error}")


def _with_own_saves(record: Record, folder: JobFolder) -> Record:
    prefix = record.job and record.job.prefix
    saves = [save for save in saves_in(folder.saves) if None in (prefix, save.prefix) or save.prefix == prefix]
    return with_owners(record, saves)


def _identity(job: Job, earlier: JobIdentity | None) -> JobIdentity:
    """A config that now names a save no longer says which weights the job began from."""
    identity = JobIdentity.of(job)
    if earlier and identity.base_weights is None and job.checkpoints.resumes:
        return replace(identity, base_weights=earlier.base_weights, base_fingerprint=earlier.base_fingerprint)
    return identity


def _layout_of(job: Job) -> dict[str, Any]:
    with suppress(UnknownValue, ValueError):  # a rule that would refuse this has been turned off
        return layout_of(job)
    return {"ranks": job.world_size}


def _with_strategy_kept(record: Record, folder: JobFolder, layout: dict[str, Any] | None) -> Record:
    """A start with another layout replaces the strategy files, which resharding the earlier saves needs."""
    at_risk = [index for index, start in enumerate(record.starts) if start.saves and not start.strategy]
    if not at_risk:
        return record
    old_layout = record.starts[at_risk[-1]].layout
    if old_layout is not None and old_layout == layout:
        return record
    name = copy_strategy(folder, old_layout["ranks"] if old_layout else None)
    for index in at_risk:
        if record.starts[index].layout == old_layout:
            record = record.with_start(index, strategy=name)
    return record


def _make_save_folder(folder: JobFolder) -> None:
    """If it is gone at the next start, its storage is not mounted."""
    try:
        folder.saves.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot save into {folder.saves}: {error.strerror}; choose another folder") from error
