"""The work of `msctx rehearse`, of `launch --prove` and of `search --verify`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from msctx.authoring.stand_ins import EVALUATION
from msctx.config.loading import with_own_settings
from msctx.diagnostics import SetupError, UsageError
from msctx.host.versions import mindspore_release
from msctx.job import Job
from msctx.rehearsal import runner
from msctx.rehearsal.options import Rehearsal, RehearsalOptions
from msctx.rehearsal.quick import cut
from msctx.rehearsal.result import RankResult
from msctx.rules import RULES, check_job
from msctx.rules.target import Target, checked, job_of, require_ranks
from msctx.run.launch.options import JobOptions
from msctx.run.resume.preview import as_if_resumed
from msctx.system.files import as_json, cache_folder, keep_private, run_folder
from msctx.system.messages import Messenger
from msctx.system.processes import Interrupted


@dataclass(frozen=True)
class JobChoice:
    """Which job is rehearsed, beside what its config says."""

    world_size: int | None = None
    device: str | None = None
    ignore: Sequence[str] = ()
    no_check: bool = False
    register_paths: Sequence[str] = ()
    resume: bool = False
    quick: bool = False


@dataclass(frozen=True)
class RehearseResult:
    """What each rehearsed rank has shown."""

    job: Job
    ranks: tuple[RankResult, ...]
    build_only: bool = False

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.ranks)

    @property
    def unproven(self) -> list[str]:
        """These parts of the job were not seen to work."""
        parts = dict.fromkeys(part for result in self.ranks for part in result.made_up if part != "script")
        if any(EVALUATION in result.real for result in self.ranks):
            parts["the evaluation's steps"] = None  # it is built, and never run
        return [*parts, "compile"] if self.build_only else list(parts)

    def to_dict(self) -> dict[str, Any]:
        return as_json({"ranks": [asdict(result) for result in self.ranks], "unproven": self.unproven})


def rehearse_target(
    target: Target, choice: JobChoice, options: RehearsalOptions, messenger: Messenger
) -> RehearseResult:
    target = replace(
        target,
        config=with_own_settings(target.config, device=choice.device),
        sources=(*choice.register_paths, *target.sources),
        uses_every_section=target.uses_every_section or not options.script,
    )
    unchecked = ("unknown-key", *RULES) if choice.no_check else ("missing-path",)
    job = job_of(target, choice.world_size, [*choice.ignore, *unchecked], mindspore=mindspore_release())
    # `no_check` leaves the evidence in force.
    options = replace(options, command=target.command, ignored=(*target.config.ignored, *choice.ignore))
    with as_if_resumed(job, messenger, resume=choice.resume) as job:
        require_ranks(checked(job, messenger), options.ranks)
        is_quick = choice.quick and not options.build_only and not job.config.is_pynative_file
        results = run_rehearsal(job, options, messenger, quick=is_quick)
    return RehearseResult(job, tuple(results), options.build_only)


def run_rehearsal(
    job: Job, options: RehearsalOptions, messenger: Messenger, *, quick: bool = False
) -> list[RankResult]:
    cuts: dict[str, Any] = {}
    if quick:
        cuts, remark = cut(job)
        messenger.note(remark)
    for missing in check_job(job).diagnostics:
        if missing.code == "missing-file":
            messenger.note(f"rehearsing without `{missing.key}`")
            job = job.with_values(missing.fix)
    parent = options.output or cache_folder() / "rehearsals"
    folder = run_folder(Path(os.path.realpath(parent)))  # MindSpore refuses `..` in a path
    keep_private(folder, job.config.files)  # it gets copies of the config
    rehearsal = Rehearsal(job.with_values(cuts), folder, options, whole_job=job if cuts else None)
    ranks = list(dict.fromkeys(options.ranks)) or runner.default_ranks(job, build_only=options.build_only)
    try:
        return runner.rehearse(rehearsal, ranks, messenger.status)
    except Interrupted as stop:
        messenger.note(f"{stop.signal.name} stopped the rehearsal; its logs are in {rehearsal.folder}")
        raise


def why_it_fails(job: Job, messenger: Messenger) -> str | None:
    results = run_rehearsal(job, RehearsalOptions(memory=job.task.trains), messenger)
    return next((f"{result.error}\nlog: {result.log}" for result in results if not result.passed), None)


def prove_launch(job: Job | None, target: Target, options: JobOptions, messenger: Messenger) -> None:
    """Only run_mindformer.py is run in the rehearsal. Another script may do anything before it builds its trainer."""
    if not job or not job.task.is_whole:
        raise UsageError("--prove needs a whole MindFormers config; for a script of your own, use `msctx rehearse`")
    rehearsal = RehearsalOptions(
        script=options.script if target.command else (),
        command=target.command,
        build_only=True,
        ignored=(*job.config.ignored, *options.ignore),
    )
    (result,) = run_rehearsal(job, rehearsal, messenger)
    if not result.passed:
        lines = [
            "the job fails in a rehearsal, so it was not started:",
            result.error,
            result.help,
            f"log: {result.log}",
        ]
        raise SetupError("\n".join(filter(None, lines)))
    for warning in result.warnings:
        messenger.warn(warning)
    unproven = f"; unproven: {', '.join(result.made_up)}" if result.made_up else ""
    messenger.note(f"the trainer builds this job{unproven}")
