"""The work of `msctx check`: which configs are meant, their fixes, and their reports."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msctx.config import Source
from msctx.diagnostics import ConfigError, SetupError, Severity, UsageError
from msctx.job import Job
from msctx.rules import CheckOptions, report_on
from msctx.rules.engine import Report
from msctx.system.files import as_json, write_bytes
from msctx.system.messages import Messenger

Judge = Callable[[Job], Report]


@dataclass(frozen=True)
class FixOptions:
    unsafe: bool
    writes: bool  # False: the fixes are only shown


@dataclass(frozen=True)
class FixedFile:
    path: str
    mistakes: int
    before: bytes
    after: bytes


@dataclass(frozen=True)
class CheckResult:
    """What `check` has found in each file, and what it has fixed."""

    reports: tuple[Report, ...]  # after the fixes
    fixed: tuple[FixedFile, ...] = ()  # with `diff`, those that would be
    unfixable: tuple[str, ...] = ()  # why a file, or one fix in it, was left alone

    @property
    def counts(self) -> Counter[Severity]:
        return Counter(diagnostic.severity for report in self.reports for diagnostic in report.diagnostics)

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.reports)

    def to_dict(self) -> dict[str, Any]:
        return as_json({"files": [_entry(report) for report in self.reports]})


def check_script(
    script: Sequence[str], file: str | None, options: CheckOptions, judge: Judge, messenger: Messenger
) -> CheckResult:
    from msctx.rules.target import read_target

    try:
        target = read_target(file, script, {}, messenger)
    except ConfigError as error:
        return CheckResult((Report(error.diagnostics[0].origin.path or script[0], error.diagnostics),))
    options = replace(options, register_paths=(*options.register_paths, *target.sources))
    return check_config(target.config, options, judge)


def check_config(source: Source, options: CheckOptions, judge: Judge) -> CheckResult:
    return CheckResult((report_on(source, options, judge),))


def check_files(names: Sequence[str], options: CheckOptions, judge: Judge, fixing: FixOptions | None) -> CheckResult:
    paths = [path for name in names for path in _expand(name)]
    outcomes = list(_fix(paths, options, fixing)) if fixing else []
    return CheckResult(
        reports=tuple(report_on(path, options, judge) for path in paths),
        fixed=tuple(each for each in outcomes if isinstance(each, FixedFile)),
        unfixable=tuple(each for each in outcomes if isinstance(each, str)),
    )


def _fix(paths: list[str], options: CheckOptions, fixing: FixOptions) -> Iterator[FixedFile | str]:
    """Yields each file that is fixed, and each reason why something is not."""
    from msctx.rules.fixing import apply_fixes, bases_among

    bases = bases_among(paths)
    for path in paths:
        try:
            result = apply_fixes(options.job_of(path), unsafe=fixing.unsafe)
            yield from result.refusals
            if result.data and path in bases:
                yield f"{path} is left as it is, because {bases[path]} is built on it"
            elif result.data:
                before = Path(path).read_bytes()
                if fixing.writes:
                    write_bytes(path, result.data)
                yield FixedFile(path, len(result.fixed), before, result.data)
        except SetupError as error:
            yield str(error)
        except ConfigError as error:
            if not fixing.writes:  # otherwise the report says why the file cannot be read
                yield str(error)


def _expand(name: str) -> list[str]:
    """A folder that cannot be listed stays in the result, so that it is reported as unreadable."""
    if not os.path.isdir(name):
        return [name]
    found: list[str] = []
    for folder, _, files in os.walk(name, onerror=lambda error: found.append(error.filename)):
        found.extend(str(Path(folder, file)) for file in files if file.lower().endswith((".yaml", ".yml")))
    if not found:
        raise UsageError(f"{name} holds no YAML file")
    return sorted(found)


def _entry(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "mindformers": report.mindformers,
        "suited": report.suited,
        "diagnostics": [diagnostic.to_json() for diagnostic in report.diagnostics],
        "not_checked": [vars(skipped) for skipped in report.not_checked],
    }
