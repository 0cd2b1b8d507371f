"""A job as `launch` would start it, for the commands that only look at it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msctx.diagnostics import ConfigError, Diagnostic, Origin, SetupError, raise_errors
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
    try:
        with as_if_resumed(job, messenger, resume=True) as resumed:
            return check_job(resumed)
    except ConfigError:
        return check_job(job)  # which names the other mistakes
    except SetupError as refusal:
        return _with_refusal(check_job(job), refusal)


def say(choice: Choice, messenger: Messenger) -> None:
    for warning in choice.loading.warnings:
        messenger.warn(warning)
    for note in choice.loading.notes:
        messenger.note(note)


def _with_refusal(report: Report, refusal: SetupError) -> Report:
    """The report's own errors are in the keys that a resume replaces, so they do not count."""
    origin = Origin.of_config(report.path)
    advice = "without `--resume`, the config is checked by itself"
    refused = Diagnostic("cannot-resume", "error", "", str(refusal), advice, origin)
    others = [each for each in report.diagnostics if each.severity != "error"]
    return replace(report, diagnostics=(refused, *others))


def _refuse_other_mistakes(job: Job) -> None:
    """Mistakes in the keys that a resume replaces do not count."""
    checkpoints = job.checkpoints
    settings = (checkpoints.load, checkpoints.resume, checkpoints.reshard, checkpoints.source_strategy)
    replaced = {setting.key for setting in settings if setting.key}
    raise_errors(each for each in check_job(job).diagnostics if each.key not in replaced)
