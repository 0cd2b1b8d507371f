"""`--resume`, for each command that takes it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.diagnostics import raise_errors
from msctx.job import Job
from msctx.rules import check_job
from msctx.run.resume.choice import Resume, choose, own_folder, prepare
from msctx.system.messages import Messenger


@dataclass(frozen=True)
class Resumed:
    checkpoint: str
    step: int
    set: Mapping[str, Any]  # by dotted key


def resumed(job: Job, messenger: Messenger, *, starts: bool) -> tuple[Job, Resumed | None]:
    """The job that goes on from its last whole save. Only one that `starts` has anything written for it."""
    resume = _chosen(job, own_folder(job), messenger)
    if starts:
        prepare(resume, own_folder(job))
    values = job.edits(resume.changes)
    return job.with_values(values), Resumed(str(resume.checkpoint), resume.step, values) if resume.checkpoint else None


@contextmanager
def as_if_resumed(job: Job, messenger: Messenger, *, resume: bool) -> Iterator[Job]:
    """For a look at the job. What `launch` would make in the output folder stands in a temporary one."""
    if not resume:
        yield job
        return
    with tempfile.TemporaryDirectory(prefix="msctx-") as folder:
        chosen = _chosen(job, Path(folder), messenger)
        prepare(chosen, Path(folder))
        yield job.changed(chosen.changes)


def _chosen(job: Job, folder: Path, messenger: Messenger) -> Resume:
    if not job.task.is_whole:
        messenger.note("this config has no MindFormers trainer, so it is for the script to load its last save")
        return Resume()
    checkpoints = job.checkpoints
    replaced = {
        each.key for each in (checkpoints.load, checkpoints.resume, checkpoints.reshard, checkpoints.source_strategy)
    }
    raise_errors([each for each in check_job(job).diagnostics if each.key not in replaced - {""}])
    resume = choose(job, folder) if job.task.trains else Resume()
    for warning in resume.warnings:
        messenger.warn(warning)
    for note in resume.notes:
        messenger.note(note)
    return resume
