"""Options and output that the commands share."""

import json
import sys
from collections.abc import Callable, Iterable
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

import click

from msctx.cli.progress import styled
from msctx.config.document import parse_value
from msctx.config.schema.kinds import MAX_RANKS
from msctx.config.schema.options import DEVICE_NAMES
from msctx.diagnostics import ConfigError, Diagnostic, printable
from msctx.system.tables import format_table

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Unlisted(click.ParamType):  # type: ignore[type-arg]
    """A range of numbers whose bounds stay out of the help."""

    name = "number"

    def __init__(self, numbers: click.IntRange | click.FloatRange) -> None:
        self._numbers = numbers

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._numbers.convert(value, param, ctx)


def whole(least: int, most: int | None = None) -> _Unlisted:
    return _Unlisted(click.IntRange(least, most))


SECONDS = _Unlisted(click.FloatRange(0, min_open=True))


class CommandWithScript(click.Command):
    """Everything after `--` is the user's own command, and arrives as `script`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if self.name not in ("launch", "rehearse") and not any(word.endswith(".py") for word in args[split:]):
            split = len(args)  # as usual, `--` then only ends the options
        rest = super().parse_args(ctx, args[:split])
        ctx.params["script"] = tuple(args[split + 1 :])
        return rest


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or "" in key.strip().split(".") or key.count(".") > 32:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as parallel_config.model_parallel=4")
        try:
            overrides[key.strip()] = parse_value(text)
        except ConfigError as error:
            raise click.BadParameter(f"{pair!r}: {error.diagnostics[0].message}") from error
    return overrides


def _remember_format(context: click.Context, _option: click.Parameter, name: str) -> str:
    context.meta["format"] = name
    return name


def format_option(*more: str) -> Decorator:
    choice = click.Choice(["text", "json", *more])
    return click.option("--format", type=choice, default="text", callback=_remember_format, help="Output format.")


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _option, pairs: parse_overrides(pairs),
    help="Override a dotted key of the config; repeatable.",
)


def config_options(*more_formats: str, world_size_aliases: tuple[str, ...] = ()) -> Decorator:
    """`--set`, `--world-size` and `--format`."""
    world_size = click.option(
        "--world-size",
        *world_size_aliases,
        "world_size",
        type=whole(1, MAX_RANKS),
        metavar="N",
        help="Ranks in the job.  [default: the product of the parallel degrees]",
    )
    return lambda command: set_option(world_size(format_option(*more_formats)(command)))


def complete_path(_context: click.Context, _parameter: click.Parameter, begun: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="file")]


file_or_script = click.argument(
    "file", required=False, shell_complete=complete_path, metavar="FILE | -- run_mindformer.py ARG..."
)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICE_NAMES, case_sensitive=False),
    metavar="NAME",
    help=f"The Ascend chip: {', '.join(DEVICE_NAMES)}.",
)
force_option = click.option("--force", is_flag=True, help="Replace an existing file that a flag names.")
ignore_option = click.option("--ignore", multiple=True, metavar="RULE", help="Skip a rule; repeatable.")
resume_option = click.option(
    "--resume", is_flag=True, help="Go on from the last save that every rank finished, if there is one."
)
keep_builder_option = click.option(
    "--keep-builder", is_flag=True, help="Leave MindFormers' build_context in place; by default a script gets msctx's."
)
register_option = click.option(
    "--register-path",
    "register_paths",
    multiple=True,
    type=click.Path(exists=True),
    metavar="DIR",
    help="Where your own classes are registered; repeatable.",
)


def echo_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def echo_diagnostics(diagnostics: Iterable[Diagnostic], *, err: bool = False) -> None:
    for diagnostic in diagnostics:
        click.echo(styled(diagnostic), err=err)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Folded to fit a terminal, but not a pipe."""
    heading, _, body = format_table(
        headers, rows, get_terminal_size().columns if sys.stdout.isatty() else 1000
    ).partition("\n")
    click.echo(f"{click.style(heading, bold=True)}\n{body}")
