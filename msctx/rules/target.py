"""The job that a command is about: FILE, or the config of the run_mindformer.py command after `--`."""

import ast
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msctx.config import Config, Source, read_config
from msctx.config.loading import with_own_settings
from msctx.config.schema.options import Release
from msctx.diagnostics import UsageError, raise_errors
from msctx.dialects import make_job
from msctx.dialects.script import SCRIPT_NAME, ScriptCommand, script_command
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rules import check_job
from msctx.system.messages import Messenger


@dataclass(frozen=True)
class Target:
    config: Config
    sources: tuple[str, ...] = field(default_factory=own_sources)
    uses_every_section: bool = False
    command: ScriptCommand | None = None


def read_target(
    file: Source | None,
    script: Sequence[str],
    overrides: Mapping[str, Any] | None,
    messenger: Messenger,
    *,
    runs: bool = False,
) -> Target:
    """`overrides` go on top of the script's own. `runs` says whether the script will be run."""
    command = script_command(script)
    if command is None:
        if file is None or (script and not runs):
            raise UsageError(f"name a FILE, or write `-- {SCRIPT_NAME} --config FILE ...`")
        target = Target(read_config(file, overrides), own_sources(word for word in script[:2] if word.endswith(".py")))
        if script and not any(map(_takes_launched_config, script[:2])):
            name = next((word for word in script if word.endswith(".py")), script[0])
            reason = "only `msctx.build_context()` with no argument gets that one"
            messenger.warn(
                f"msctx cannot make sure that {name} runs the config that was checked, or its `--set`: {reason}"
            )
        return target
    name = "" if file is None else str(file)
    is_file = name == command.flags.config and not os.path.exists(command.config_path)
    if name and not is_file and os.path.realpath(name) != os.path.realpath(command.config_path):
        messenger.warn(f"{SCRIPT_NAME} reads {command.config_path}, so that is the job, and {name} is not used")
    for surprise in command.surprises():
        messenger.warn(surprise)
    config = read_config(command.config(name if is_file else None), overrides)
    return Target(config, own_sources(command.register_paths), uses_every_section=True, command=command)


def checked_job(target: Target, world_size: int | None, ignore: Iterable[str], messenger: Messenger) -> Job:
    return checked(job_of(target, world_size, ignore), messenger)


def job_of(
    target: Target,
    world_size: int | None,
    ignore: Iterable[str],
    *,
    mindspore: Release | None = None,
    on_its_host: bool = False,
) -> Job:
    return make_job(
        with_own_settings(target.config, ignore=list(ignore)),
        world_size,
        mindspore=mindspore,
        mindformers=installed_release(),
        sources=target.sources,
        on_its_host=on_its_host,
        uses_every_section=target.uses_every_section,
    )


def checked(job: Job, messenger: Messenger) -> Job:
    """The job, once it has passed the rules."""
    diagnostics = check_job(job).diagnostics
    raise_errors(diagnostics)
    for warning in diagnostics:
        if warning.severity == "warning":
            messenger.warn(warning)
    return job


def require_ranks(job: Job, ranks: Iterable[int]) -> None:
    for rank in ranks:
        if rank not in range(job.world_size):
            raise UsageError(f"--rank is {rank!r}, but the job has ranks 0 to {job.world_size - 1}")


def _takes_launched_config(script: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        text = Path(script).read_text() if script.endswith(".py") and os.path.isfile(script) else ""
        calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        builds = (call for call in calls if ast.unparse(call.func).endswith("build_context"))
        return "MSCTX_CONFIG" in text or any(
            not call.args and all(w.arg != "cfg" for w in call.keywords) for call in builds
        )
    return False
