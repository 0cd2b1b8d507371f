import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from msctx.api._common import Overrides, as_json, listed, require_counts, rule_names
from msctx.config import Source
from msctx.config.loading import with_own_settings
from msctx.diagnostics import UsageError
from msctx.host.versions import mindspore_release
from msctx.job import Job
from msctx.rehearsal import runner
from msctx.rehearsal.quick import cut
from msctx.rehearsal.runner import Rehearsal, Result
from msctx.rules import RULES, check_job
from msctx.rules.target import checked, job_of, read_target, require_ranks
from msctx.run.resume.preview import as_if_resumed
from msctx.system.files import Pathlike, cache_folder, keep_private, run_folder
from msctx.system.messages import Messenger, Progress
from msctx.system.processes import Interrupted


@dataclass(frozen=True)
class Rehearsed:
    job: Job
    ranks: tuple[Result, ...]
    build_only: bool = False

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.ranks)

    @property
    def unproven(self) -> list[str]:
        """The parts of the job that were not seen to work."""
        parts = dict.fromkeys(part for result in self.ranks for part in result.made_up if part != "script")
        return [*parts, *["compile"] * self.build_only]

    def to_dict(self) -> dict[str, Any]:
        return as_json({"ranks": [asdict(result) for result in self.ranks], "unproven": self.unproven})


def rehearse(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    ranks: Sequence[int] = (),
    memory: bool = False,
    quick: bool = False,
    build_only: bool = False,
    overrides: Overrides = None,
    world_size: int | None = None,
    device: str | None = None,
    ignore: Iterable[str] = (),
    no_check: bool = False,
    register_paths: Iterable[Pathlike] = (),
    keep_builder: bool = False,
    steps: int = 2,
    timeout: float = 3600,
    output: Pathlike | None = None,
    resume: bool = False,
    progress: Progress = None,
) -> Rehearsed:
    """Compile ranks of the job in MindSpore's dry run: with `script`, or else with MindFormers' trainer.

    With `build_only` it stops before the compile.
    """
    require_counts(steps=steps, world_size=world_size)
    if build_only and memory:
        raise UsageError("--build-only compiles nothing, so it plans no memory; give only one of the two")
    if quick and memory:
        raise UsageError("--quick removes layers, so the memory would be wrong; give only one of --quick and --memory")
    messenger = Messenger(progress)
    target = read_target(file, script, overrides, messenger, runs=True)
    config = with_own_settings(target.config, device=device)
    sources = (*listed(register_paths), *target.sources)
    target = replace(target, config=config, sources=sources, uses_every_section=target.uses_every_section or not script)
    ignored = [*rule_names(ignore), *(("unknown-key", *RULES) if no_check else ("missing-path",))]
    job = job_of(target, world_size, ignored, mindspore=mindspore_release())
    options: dict[str, Any] = {
        "script": script,
        "command": target.command,
        "memory": memory,
        "steps": steps,
        "time_limit": timeout,
        "keep_builder": keep_builder,
        "build_only": build_only,
    }
    options |= {"ignored": (*target.config.ignored, *rule_names(ignore))}  # `no_check` leaves the evidence in force
    with as_if_resumed(job, messenger, resume=resume) as job:
        require_ranks(checked(job, messenger), ranks)
        cuts: dict[str, Any] = {}
        if quick and not build_only and not job.config.is_pynative_file:
            cuts, remark = cut(job)
            messenger.note(remark)
        options["whole_job"] = job if cuts else None
        results = run_rehearsal(job.with_values(cuts), messenger, ranks, output, **options)
    return Rehearsed(job, tuple(results), build_only)


def run_rehearsal(
    job: Job, messenger: Messenger, ranks: Sequence[int] = (), output: Pathlike | None = None, **options: Any
) -> list[Result]:
    for missing in check_job(job).diagnostics:
        if missing.code != "missing-file":
            continue
        messenger.note(f"rehearsing without `{missing.key}`")
        job = job.with_values(missing.fix)
        if options.get("whole_job"):
            options["whole_job"] = options["whole_job"].with_values(missing.fix)
    parent = Path(os.path.realpath(output or cache_folder() / "rehearsals"))  # MindSpore refuses `..` in a path
    folder = run_folder(parent)
    keep_private(folder, job.config.files)  # it gets copies of the config
    rehearsal = Rehearsal(job, folder, **options)
    ranks = list(dict.fromkeys(ranks)) or runner.default_ranks(job, build_only=rehearsal.build_only)
    try:
        return runner.rehearse(rehearsal, ranks, messenger.status)
    except Interrupted as stop:
        messenger.note(f"{stop.signal.name} stopped the rehearsal; its logs are in {rehearsal.folder}")
        raise
