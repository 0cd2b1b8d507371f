"""`check --fix` and `check --diff`."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from msctx.cli import common
from msctx.config import read_config
from msctx.config.document import read_text
from msctx.config.loading import with_own_settings
from msctx.diagnostics import ConfigError, SetupError, printable, printable_lines
from msctx.files import write_text
from msctx.rules import whole_job
from msctx.rules.fixing import mend


def fix_files(
    paths: Iterable[str],
    *,
    write: bool,
    unsafe: bool,
    overrides: dict[str, Any],
    ignore: list[str],
    device: str | None,
    **facts: Any,
) -> bool:
    """Returns whether any file has something to fix."""
    if overrides:
        raise click.UsageError("--fix and --diff edit the files as they are, so they take no --set")
    has_fixes = False
    for path in paths:
        try:
            config = with_own_settings(read_config(path), ignore=ignore, device=device)
            if not (mended := mend(whole_job(config, **facts), unsafe=unsafe)):
                continue
            has_fixes = True
            if write:
                write_text(path, mended.text)
                click.echo(printable(f"{path}: fixed {common.plural(len(mended.fixed), 'mistake')}"), err=True)
            else:
                _echo_diff(path, mended.text)
        except (ConfigError, SetupError) as error:
            has_fixes = True
            if isinstance(error, SetupError) or not write:  # `check` itself goes on to report an unreadable file
                click.echo(printable_lines(str(error)), err=True)
    return has_fixes


def _echo_diff(path: str, text: str) -> None:
    colours = {"+": "green", "-": "red"}
    for line in difflib.unified_diff(read_text(Path(path)).splitlines(), text.splitlines(), path, path, lineterm=""):
        click.secho(printable(line), fg=colours.get(line[:1]))
