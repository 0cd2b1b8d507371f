import shlex
from collections.abc import Sequence
from typing import Any

import click

from msctx import api
from msctx.cli import common
from msctx.cli.hosts import host_options
from msctx.cli.progress import Terminal, headed
from msctx.diagnostics import printable
from msctx.run.launch.ending import Outcome
from msctx.run.launch.restarts import Attempt
from msctx.system.messages import Message


@click.command(cls=common.CommandWithScript, context_settings={"ignore_unknown_options": True})
@click.argument(
    "words",
    nargs=-1,
    shell_complete=common.complete_path,
    type=click.UNPROCESSED,
    metavar="FILE [MSRUN_FLAG]... [-- SCRIPT [ARG]...]",
)
@common.config_options(world_size_aliases=("--workers",))
@common.ignore_option
@host_options
@click.option(
    "--hang-timeout",
    type=common.SECONDS,
    metavar="SECONDS",
    help="Stop and explain a job in which no rank has made progress for so long.",
)
@click.option(
    "--tail", type=common.whole(0), metavar="RANK", help="The rank whose output is shown.  [default: this host's first]"
)
@click.option(
    "--register-path",
    type=click.Path(exists=True, file_okay=False),
    metavar="DIR",
    help="Where your own classes are registered.",
)
@common.keep_builder_option
@click.option("--prove", is_flag=True, help="First run `rehearse --build-only`, and refuse a job that fails it.")
@common.resume_option
@click.option("--start-over", is_flag=True, help="Move the saves in the job's folder aside, and start afresh.")
@click.option(
    "--max-restarts",
    type=common.whole(0),
    default=0,
    metavar="N",
    help="Start again after a cause that can pass, up to N times. Implies --resume, unless --start-over is given.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=25,
    show_default=True,
    metavar="SECONDS",
    help="How long the ranks get to save after SIGTERM, SIGUSR1 or Ctrl-C.",
)
@click.option("--dry-run", is_flag=True, help="Print the msrun command, and start nothing.")
def launch(words: tuple[str, ...], format: str, **options: Any) -> None:
    """Check a config, then run it on its cluster through msrun.

    Without SCRIPT it runs MindFormers' trainer. A script's build_context() gets the config. The hosts come from the
    scheduler, unless flags name them. Flags that are not listed here go to msrun. With run_mindformer.py as SCRIPT,
    leave FILE out. For another script that reads a config of its own, leave FILE out and give --workers.
    """
    file, flags = _file_and_flags(words)
    terminal = Terminal("msctx: ")
    result = api.launch(file, msrun_flags=flags, progress=terminal, **options)
    if result.outcome:
        _echo_ending(result.outcome, result.attempts, terminal)
    elif format == "json":
        common.echo_json(result.to_dict())
    elif result.launch:
        terminal(Message("note", result.launch.cluster.place))
        click.echo(shlex.join(result.command))
    raise SystemExit(result.status)


def _echo_ending(outcome: Outcome, attempts: Sequence[Attempt], terminal: Terminal) -> None:
    if outcome.status:
        details = [*outcome.details, *outcome.stacks]
        if outcome.log:
            details.append(f"log: {outcome.log}")
        indented = (f"  {printable(line.expandtabs())}" for line in details)
        terminal.say("\n".join(["", headed("error", printable(outcome.headline)), *indented]))
    if len(attempts) > 1:
        for number, attempt in enumerate(attempts, 1):
            text = f"attempt {number}: {attempt.outcome.summary}; logs are in {attempt.launch.folder}"
            terminal(Message("note", text))


def _file_and_flags(words: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """Each of msrun's flags takes a value, after `=` or as the next word."""
    files = []
    flags = []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            files.append(word)
        else:
            flags.append(word if "=" in word else f"{word}={next(remaining, '')}")
    if len(files) > 1:
        raise click.UsageError(f"put `--` before the script: msctx launch {files[0]} -- {' '.join(files[1:])}")
    return next(iter(files), None), flags
