"""Whether the hosts share the job's folders. MindFormers goes by the type of the file system, and knows only three."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from msctx.diagnostics import SetupError
from msctx.job import Job
from msctx.run.folder import JobFolder

SHARED_VARIABLE = "SHARED_PATHS"

_PATIENCE_SECONDS = 5  # for a new file to be seen on another host


def folders_of(job: Job) -> list[Path]:
    folder = JobFolder.of(job)
    saves = job.task.is_whole and job.task.trains and job.checkpoints.saving.saves
    return list(dict.fromkeys([folder.path, folder.saves] if saves else [folder.path]))


@contextmanager
def marking(folders: Iterable[Path]) -> Iterator[str]:
    """Put an empty file into each folder for a while, and yield its name."""
    name = f".msctx-probe-{uuid4().hex}"
    marks = [folder / name for folder in folders]
    try:
        for mark in marks:
            with suppress(OSError):  # then the folder does not count as shared
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        yield name
    finally:
        for mark in marks:
            with suppress(OSError):
                mark.unlink()


def sees_mark(folders: list[Path], name: str) -> list[bool]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        seen = [os.path.exists(folder / name) for folder in folders]
        if all(seen) or time.monotonic() >= deadline:
            return seen
        paths = [parent for folder in folders for parent in (folder, *folder.parents[:3])]
        for path in paths:
            with suppress(OSError):  # NFS remembers that a name was missing, until its folder is opened again
                os.close(os.open(path, os.O_RDONLY))
        time.sleep(0.2)


def refuse_if_needed(job: Job, folder: Path, blind_nodes: str, *, resumes: bool) -> None:
    """`blind_nodes` do not see node 0's folder. A user who lists it in SHARED_PATHS knows better."""
    if not job.task.is_whole or is_listed(folder, job.environ):
        return
    saving = job.checkpoints.saving
    holds_saves = job.task.trains and saving.saves and folder == JobFolder.of(job).saves
    reason = None
    if holds_saves and not saving.in_rank_folders:
        reason = "MindFormers would save nothing"
    elif holds_saves and resumes:
        reason = "the job could not resume"
    elif job.checkpoints.reshard.if_known() and folder == JobFolder.of(job).output:
        reason = f"`{job.checkpoints.reshard.key}` would fail"
    if reason:
        raise SetupError(
            f"{folder} is not shared: {blind_nodes} cannot see node 0's files there, so {reason}. "
            f"Choose a folder that every host mounts; if this one is only slow, list it in {SHARED_VARIABLE}"
        )


def is_listed(folder: Path, environ: Mapping[str, str]) -> bool:
    listed = filter(None, environ.get(SHARED_VARIABLE, "").split(","))
    return any(Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(each)) for each in listed)


def with_shared(listed: str, folders: Iterable[Path]) -> str:
    """MindFormers splits the variable at commas, and takes each part for the start of a path."""
    starts = (os.path.realpath(folder).partition(",")[0] for folder in folders)
    return ",".join(dict.fromkeys(filter(None, [*listed.split(","), *starts])))
