"""A job as `launch` would start it, for the commands that only look at it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msctx.diagnostics import ConfigError, raise_errors
from msctx.job import Job
from msctx.rules import Report, check_job
from msctx.run.resume.choice import Choice, StartMode, choose
from msctx.system.messages import Messenger


@contextmanager
def as_if_resumed(job: Job, messenger: Messenger, *, resume: bool) -> Iterator[Job]:
    """What `launch` would make in the job's folder stands in a temporary one."""
    if not resume:
        yield job
        return
    if not job.task.is_whole:
        messenger.note("this config has no MindFormers trainer, so it is for the script to load its last save")
        yield job
        return
    _refuse_other_mistakes(job)
    with tempfile.TemporaryDirectory(prefix="msctx-") as folder:
        choice = choose(job, StartMode.RESUME, Path(folder))
        say(choice, messenger)
        choice.loading.make_folders()
        yield job.changed(choice.loading.changes | choice.loading.batch_changes)


def check_as_resumed(job: Job, messenger: Messenger) -> Report:
    with suppress(ConfigError), as_if_resumed(job, messenger, resume=True) as resumed:
        return check_job(resumed)
    return check_job(job)  # which names the other mistakes


def say(choice: Choice, messenger: Messenger) -> None:
    for warning in choice.loading.warnings:
        messenger.warn(warning)
    for note in choice.loading.notes:
        messenger.note(note)


def _refuse_other_mistakes(job: Job) -> None:
    """Mistakes in the keys that a resume replaces do not count."""
    checkpoints = job.checkpoints
    settings = (checkpoints.load, checkpoints.resume, checkpoints.reshard, checkpoints.source_strategy)
    replaced = {setting.key for setting in settings if setting.key}
    raise_errors(each for each in check_job(job).diagnostics if each.key not in replaced)
