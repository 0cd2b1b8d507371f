import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from msctx import rules
from msctx.cli import common
from msctx.cli.progress import working
from msctx.diagnostics import ConfigError, Diagnostic, Severity, printable
from msctx.schema.options import RELEASES
from msctx.schema.releases import MINDFORMERS_RELEASES

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


@click.command(cls=common.CommandWithScript)
@click.argument(
    "files", nargs=-1, shell_complete=common.complete_path, metavar="FILES... | -- run_mindformer.py ARG..."
)
@common.config_options("github")
@common.device_option
@click.option("--mindspore", type=click.Choice(list(RELEASES)), help="The release that will run the job.")
@common.ignore_option
@click.option(
    "--mindformers",
    type=click.Choice(MINDFORMERS_RELEASES),
    help="The release that will run the job.  [default: the installed one, else those that suit the file]",
)
@common.register_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--fix", is_flag=True, help="Apply the safe fixes to the files.")
@click.option("--unsafe-fixes", is_flag=True, help="Like --fix, but also apply the fixes that may change the training.")
@click.option("--diff", is_flag=True, help="Show what --fix would change, and change nothing.")
def check(
    files: tuple[str, ...],
    script: tuple[str, ...],
    format: str,
    ignore: tuple[str, ...],
    strict: bool,
    fix: bool,
    unsafe_fixes: bool,
    diff: bool,
    **facts: Any,
) -> None:
    """Find the mistakes in configs, without MindSpore.

    FILES are YAML or JSON files, or folders to search for YAML files.
    """
    if len(files) > 1 if script else not files:
        raise click.UsageError("name FILES, or write `-- run_mindformer.py --config FILE ...`")
    if script and (fix or diff or unsafe_fixes):
        raise click.UsageError("--fix and --diff edit files as they are: name the FILE instead of the script")
    paths = [path for name in files for path in _expand(name)]
    facts["ignore"] = common.rule_names(ignore)
    if fix or diff or unsafe_fixes:
        from msctx.cli.fix import fix_files

        would_change = fix_files(paths, write=not diff, unsafe=unsafe_fixes, **facts)
        if diff:
            raise SystemExit(1 if would_change else 0)
    with working(f"checking {common.plural(len(paths), 'file')}"):
        reports = [_check_script(files, script, facts)] if script else [rules.check(path, **facts) for path in paths]
    counts = Counter(diagnostic.severity for report in reports for diagnostic in report.diagnostics)
    _echo_reports(reports, format, counts)
    raise SystemExit(1 if counts["error"] or (strict and counts["warning"]) else 0)


def _echo_reports(reports: list[rules.Report], format: str, counts: Counter[Severity]) -> None:
    if format == "json":
        common.echo_json({"files": [_as_json(report) for report in reports]})
    elif format == "github":
        for report in reports:
            for diagnostic in report.diagnostics:
                click.echo(_annotation(diagnostic, str(report.path)))
    else:
        for report in reports:
            _echo_report(report, named=len(reports) > 1)
        for line in (*_remarks(reports), _summary(reports, counts)):
            click.echo(line)


def _check_script(files: tuple[str, ...], script: tuple[str, ...], facts: dict[str, Any]) -> rules.Report:
    from msctx.cli.target import read_target

    try:
        target = read_target(next(iter(files), None), script, {})
    except ConfigError as error:
        return rules.Report(error.diagnostics[0].origin.path or script[0], error.diagnostics)
    facts["register_paths"] += target.facts["sources"]
    return rules.check(target.config, **facts)


def _remarks(reports: list[rules.Report]) -> Iterator[str]:
    guesses = Counter(report.suited for report in reports if report.suited)
    for suited, count in guesses.items():
        files = "this file suits" if len(reports) == 1 else f"{common.plural(count, 'file')} checked for"
        yield f"{files} MindFormers {suited}; give --mindformers to check for one release"
    fixes: Counter[str | None] = Counter(
        each.applicability for report in reports for each in report.diagnostics if each.severity != "note"
    )
    flags = {"safe": "--fix", "unsafe": "--unsafe-fixes"}
    if offers := [f"{fixes[kind]} with {flag}" for kind, flag in flags.items() if fixes[kind]]:
        yield f"can be fixed: {', '.join(offers)}"


def _summary(reports: list[rules.Report], counts: Counter[Severity]) -> str:
    """It says "no mistakes found" only where every rule has run."""
    parts = [common.plural(count, severity) for severity, count in counts.items()]
    if skipped := sum(len(report.not_checked) for report in reports):
        parts.append(f"{common.plural(skipped, 'rule')} not checked")
    if unread := sum(any(each.code == "no-known-key" for each in report.diagnostics) for report in reports):
        parts.append(f"no known key in {common.plural(unread, 'file')}")
    return f"{common.plural(len(reports), 'file')} checked: {', '.join(parts) or 'no mistakes found'}"


def _expand(name: str) -> list[str]:
    """A folder that cannot be listed stays in the result, so that it is reported as unreadable."""
    if not os.path.isdir(name):
        return [name]
    found: list[str] = []
    for folder, _, files in os.walk(name, onerror=lambda error: found.append(error.filename)):
        found.extend(str(Path(folder, file)) for file in files if file.lower().endswith((".yaml", ".yml")))
    if not found:
        raise click.UsageError(f"{name} holds no YAML file")
    return sorted(found)


def _as_json(report: rules.Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "mindformers": report.mindformers,
        "suited": report.suited,
        "diagnostics": [diagnostic.to_json() for diagnostic in report.diagnostics],
        "not_checked": [vars(skipped) for skipped in report.not_checked],
    }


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
    place |= {"line": str(diagnostic.line), "col": str(diagnostic.origin.column)} if diagnostic.line else {}
    properties = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in place.items())
    text = escaped(f"{diagnostic.message}\nhelp: {diagnostic.help}", "%\r\n")
    return f"::{_GITHUB_LEVELS[diagnostic.severity]} {properties}::{text}"
