"""The `msctx` command. Each file is one subcommand: it parses, calls `msctx.api`, and prints."""

from importlib import import_module
from typing import Any

import click

from msctx.api import COMMANDS, STEPS
from msctx.cli.common import echo_diagnostics, echo_json
from msctx.cli.progress import headed
from msctx.diagnostics import ConfigError, MsctxError, UsageError, printable
from msctx.system.files import as_json


class _Commands(click.Group):
    """Loads only the command that is asked for, and turns msctx's errors into exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"msctx.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for step, names in STEPS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(step.capitalize()):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(80)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            vars(error).update(message=printable(error.message))
            raise
        except UsageError as error:
            name = str(ctx.invoked_subcommand)
            usage = click.Context(self.get_command(ctx, name) or self, ctx, name)
            raise click.UsageError(printable(str(error)), usage) from error
        except KeyboardInterrupt as stop:
            ctx.exit(128 + getattr(stop, "signal", 2))
        except BrokenPipeError:  # click ends quietly
            raise
        except (MsctxError, OSError) as error:
            diagnostics = error.diagnostics if isinstance(error, ConfigError) else ()
            if diagnostics:
                echo_diagnostics(diagnostics, err=True)
            else:
                click.echo(headed("error", str(error)), err=True)
            if ctx.meta.get("format") == "json":
                found = [each.to_json() for each in diagnostics]
                echo_json(as_json({"error": str(error), "diagnostics": found, **ctx.meta.get("json", {})}))
            ctx.exit(1)


def _echo_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from msctx.host.versions import own_version

        click.echo(f"msctx, version {own_version()}")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_echo_version, help="Show the version."
)
def main() -> None:
    """Set up MindSpore jobs on Ascend from one config, and find their mistakes before they are submitted."""
