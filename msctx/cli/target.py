"""The job that a command is about: FILE, or the config of the run_mindformer.py command after `--`."""

import ast
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from msctx.config import Config, read_config
from msctx.diagnostics import printable
from msctx.dialects.script import SCRIPT_NAME, ScriptCommand, script_command
from msctx.layout.registry import own_sources


@dataclass(frozen=True)
class Target:
    config: Config
    facts: dict[str, Any]  # arguments of Job
    command: ScriptCommand | None


def read_target(file: str | None, script: tuple[str, ...], overrides: dict[str, Any], *, runs: bool = False) -> Target:
    """`--set` goes on top of the script's own overrides. `runs` says whether the script will be run."""
    command = script_command(script)
    if command is None:
        if not file or (script and not runs):
            raise click.UsageError(f"name a FILE, or write `-- {SCRIPT_NAME} --config FILE ...`")
        sources = [word for word in script[:2] if word.endswith(".py")]
        return Target(read_config(file, overrides), {"sources": own_sources(sources)}, None)
    is_file = file == command.flags.config and not os.path.exists(command.config_path)
    if file and not is_file and os.path.realpath(file) != os.path.realpath(command.config_path):
        warn(f"{SCRIPT_NAME} reads {command.config_path}, so that is the job, and {file} is not used")
    for surprise in command.surprises():
        warn(surprise)
    config = read_config(command.config(file if is_file else None), overrides)
    return Target(config, {"uses_every_section": True, "sources": own_sources(command.register_paths)}, command)


def warn(text: str) -> None:
    click.echo(f"{click.style('warning', fg='yellow', bold=True)}: {printable(text)}", err=True)


def warn_unless_it_gets_the_config(target: Target, script: tuple[str, ...]) -> None:
    if script and not target.command and not any(map(_takes_launched_config, script[:2])):
        warn(
            f"msctx cannot make sure that {next((w for w in script if w.endswith('.py')), script[0])} runs the config "
            "that was checked, or its `--set`: only `msctx.build_context()` with no argument gets that one"
        )


def _takes_launched_config(script: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        text = Path(script).read_text() if script.endswith(".py") and os.path.isfile(script) else ""
        calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
        builds = (call for call in calls if ast.unparse(call.func).endswith("build_context"))
        return "MSCTX_CONFIG" in text or any(
            not call.args and all(w.arg != "cfg" for w in call.keywords) for call in builds
        )
    return False
