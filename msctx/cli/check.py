import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click

from msctx import api, rules
from msctx.cli import common
from msctx.cli.progress import working
from msctx.config.schema.options import RELEASES
from msctx.config.schema.releases import MINDFORMERS_RELEASES
from msctx.diagnostics import Diagnostic, plural, printable, printable_lines
from msctx.rules.checking import CheckResult, FixedFile
from msctx.system.decoding import decode

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


@click.command(cls=common.CommandWithScript)
@click.argument(
    "files", nargs=-1, shell_complete=common.complete_path, metavar="FILES... | -- run_mindformer.py ARG..."
)
@common.config_options("github")
@common.device_option
@click.option("--mindspore", type=click.Choice(list(RELEASES)), help="The release that will run the job.")
@common.ignore_option
@common.resume_option
@click.option(
    "--mindformers",
    type=click.Choice(MINDFORMERS_RELEASES),
    help="The release that will run the job.  [default: the installed one, else those that suit the file]",
)
@common.register_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--fix", is_flag=True, help="Apply the safe fixes to the files.")
@click.option("--unsafe-fixes", is_flag=True, help="Like --fix, but also apply the fixes that may change the job.")
@click.option("--diff", is_flag=True, help="Show what --fix would change, and change nothing.")
def check(format: str, strict: bool, **options: Any) -> None:
    """Find the mistakes in configs, without MindSpore.

    FILES are YAML or JSON files, or folders to search for YAML files.
    """
    with working() as terminal:
        result = api.check(progress=terminal, **options)
    for reason in result.unfixable:
        click.echo(printable_lines(reason), err=True)
    for file in result.fixed:
        if options["diff"]:
            _echo_diff(file)
        else:
            click.echo(printable(f"{file.path}: fixed {plural(file.mistakes, 'mistake')}"), err=True)
    if options["diff"]:
        raise SystemExit(1 if result.fixed or result.unfixable else 0)
    _echo_reports(result, format)
    raise SystemExit(1 if not result.ok or (strict and result.counts["warning"]) else 0)


def _echo_diff(file: FixedFile) -> None:
    before, after = (text.text.splitlines() for text in map(decode, (file.before, file.after)) if text)
    for line in difflib.unified_diff(before, after, file.path, file.path, lineterm=""):
        click.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[:1]))


def _echo_reports(result: CheckResult, format: str) -> None:
    if format == "json":
        common.echo_json(result.to_dict())
    elif format == "github":
        for report in result.reports:
            for diagnostic in report.diagnostics:
                click.echo(_annotation(diagnostic, str(report.path)))
    else:
        for report in result.reports:
            _echo_report(report, named=len(result.reports) > 1)
        for line in (*_remarks(result.reports), _summary(result)):
            click.echo(line)


def _remarks(reports: Sequence[rules.Report]) -> Iterator[str]:
    guesses = Counter(report.suited for report in reports if report.suited)
    for suited, count in guesses.items():
        files = "this file suits" if len(reports) == 1 else f"{plural(count, 'file')} checked for"
        yield f"{files} MindFormers {suited}; give --mindformers to check for one release"
    fixes: Counter[str | None] = Counter(
        each.applicability for report in reports for each in report.diagnostics if each.severity != "note"
    )
    flags = {"safe": "--fix", "unsafe": "--unsafe-fixes"}
    if offers := [f"{fixes[kind]} with {flag}" for kind, flag in flags.items() if fixes[kind]]:
        yield f"can be fixed: {', '.join(offers)}"


def _summary(result: CheckResult) -> str:
    """It says "no mistakes found" only where every rule has run."""
    reports = result.reports
    parts = [plural(count, severity) for severity, count in result.counts.items()]
    if skipped := sum(len(report.not_checked) for report in reports):
        parts.append(f"{plural(skipped, 'rule')} not checked")
    if unread := sum(any(each.code == "no-known-key" for each in report.diagnostics) for report in reports):
        parts.append(f"no known key in {plural(unread, 'file')}")
    return f"{plural(len(reports), 'file')} checked: {', '.join(parts) or 'no mistakes found'}"


def _echo_report(report: rules.Report, *, named: bool) -> None:
    if named and any(diagnostic.origin.path != report.path for diagnostic in report.diagnostics):
        click.echo(printable(f"in {report.path}:"))
    common.echo_diagnostics(report.diagnostics)
    if report.not_checked:
        codes = ", ".join(skipped.code for skipped in report.not_checked)
        needs = ", ".join(dict.fromkeys(skipped.needs for skipped in report.not_checked))
        lines = f"not checked in {report.path}: {codes}", f"  no usable value for: {needs}", ""
        click.secho("\n".join(map(printable, lines)), dim=True)


def _annotation(diagnostic: Diagnostic, path: str) -> str:
    def escaped(text: object, reserved: str) -> str:
        return printable("".join(f"%{ord(char):02X}" if char in reserved else char for char in str(text)))

    place = {"file": diagnostic.origin.path or path, "title": diagnostic.code}
    if diagnostic.line:
        place |= {"line": str(diagnostic.line), "col": str(diagnostic.origin.column)}
    properties = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in place.items())
    text = escaped(f"{diagnostic.message}\nhelp: {diagnostic.help}", "%\r\n")
    return f"::{_GITHUB_LEVELS[diagnostic.severity]} {properties}::{text}"
