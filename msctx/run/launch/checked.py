"""From the flags of `launch` to a job that has passed the rules, and the command that runs it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import msctx.runtime
from msctx.config import UnknownValue
from msctx.config.schema.options import OWN_SECTIONS
from msctx.config.schema.releases import RELEASES
from msctx.diagnostics import ConfigError, Diagnostic, SetupError, UsageError
from msctx.dialects.script import script_command
from msctx.host.fault_tolerance import FaultTolerance
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rules.target import Target, checked, read_target
from msctx.run.folder import JobFolder
from msctx.run.launch.options import JobOptions
from msctx.run.resume.choice import StartMode, choose, is_training, mode_of
from msctx.run.resume.preview import as_if_resumed
from msctx.system.messages import Messenger
from msctx.system.processes import user_command

TRAINER_SCRIPT = str(Path(msctx.runtime.__file__).with_name("trainer.py"))
USAGE = "write it as: msctx launch FILE -- SCRIPT [ARG]..."

Prove = Callable[[Job | None, Target], None]


@dataclass(frozen=True)
class CheckedJob:
    target: Target
    written: Job  # as its config is, before a resume changes it
    as_started: Job | None  # None: only MindFormers takes its config, so msctx leaves that to the script
    mode: StartMode


def has_config(options: JobOptions) -> bool:
    return options.file is not None or bool(script_command(options.script))


def target_of(options: JobOptions, messenger: Messenger) -> Target:
    target = read_target(options.file, options.script, options.overrides, messenger, runs=True)
    registered = own_sources([options.register_path]) if options.register_path else ()
    uses_every_section = target.uses_every_section or not options.script
    return replace(target, sources=(*registered, *target.sources), uses_every_section=uses_every_section)


def check(written: Job, target: Target, options: JobOptions, prove: Prove | None, messenger: Messenger) -> CheckedJob:
    """Raises for whatever would stop the job, and writes nothing."""
    if not options.script and not written.task.is_whole:
        raise UsageError(f"this config has no MindFormers trainer, so it needs a script; {USAGE}")
    mode = mode_of(written, resume=options.resume, start_over=options.start_over)
    is_the_scripts_own = options.file is None and not options.overrides
    may_go_unchecked = (
        is_the_scripts_own and bool(options.world_size) and mode is StartMode.FRESH and not options.resume
    )
    with as_if_resumed(written, messenger, resume=mode is StartMode.RESUME) as as_resumed:
        job = _checked(as_resumed, messenger, may_go_unchecked=may_go_unchecked)
        if options.keeps_a_record and mode is not StartMode.RESUME and has_folder(written):
            choose(written, mode, JobFolder.of(written).resume)
        if prove:
            prove(job, target)
    if reason := _why_no_save_on_a_signal(written, options):
        messenger.warn(f"{reason}, so after a signal only the periodic saves survive")
    return CheckedJob(target, written, job, mode)


def has_folder(job: Job) -> bool:
    """A config that only MindFormers takes may lack a usable `output_dir`."""
    try:
        return bool(JobFolder.of(job))
    except UnknownValue:
        return False


def command_for(options: JobOptions, target: Target | None, config: Path, *, is_changed: bool) -> tuple[str, ...]:
    """`config` will hold the resolved config. run_mindformer.py keeps its own file, unless that lacks something."""
    path = str(config.absolute())
    if not options.script:
        return TRAINER_SCRIPT, path
    if target and target.command and (is_changed or options.file is not None or options.overrides):
        return tuple(user_command(target.command.with_config(path)))
    return tuple(user_command(options.script))


def refuse_without_trainer(job: Job) -> None:
    if not find_spec("mindformers"):
        raise SetupError("without a script, `launch` needs MindFormers: pip install 'mindformers==1.9.*'")
    release = installed_release()
    if job.config.is_pynative_file and release and not RELEASES[release].since("2.0"):
        raise SetupError(f"this PyNative file needs MindFormers 2, and {release} is installed")


def _checked(job: Job, messenger: Messenger, *, may_go_unchecked: bool) -> Job | None:
    try:
        return checked(job, messenger)
    except ConfigError as error:
        if not may_go_unchecked or not all(map(_only_we_refuse, error.diagnostics)):
            raise
        for diagnostic in error.diagnostics:
            messenger.warn(replace(diagnostic, severity="warning"))
        messenger.warn("MindFormers takes this config, so the job starts with its own build_context")
        return None


def _only_we_refuse(error: Diagnostic) -> bool:
    section = error.key.partition(".")[0]
    if error.code == "unknown-key":
        return section not in ("parallel", "parallel_config")
    return error.code == "duplicate-key" or (error.code == "bad-value" and section not in OWN_SECTIONS)


def _why_no_save_on_a_signal(job: Job, options: JobOptions) -> str | None:
    saving = job.checkpoints.saving
    if not (is_training(job) and saving.saves):
        return None
    if FaultTolerance.of(os.environ).is_on:
        return "MS_ENABLE_TFT leaves it to MindCluster to stop the ranks"
    if options.script and not user_command(options.script)[0].endswith(".py"):
        return "the command is no Python script"
    if not saving.interval.is_known:
        return "the job saves with a callback of its own"
    return None
