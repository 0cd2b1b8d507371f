"""Applies the fixes that the rules offer to a config's text."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from msctx.config import read_config
from msctx.config.writing import fixed_bytes
from msctx.diagnostics import ConfigError, Diagnostic, Fix, SetupError
from msctx.job import Job
from msctx.rules.engine import Report, check_job

_MOST_FIXES = 500
_UNCOVERING = ("bad-value", "wrong-value", "unknown-class", "section-form")


@dataclass(frozen=True)
class FixResult:
    job: Job
    fixed: tuple[Diagnostic, ...]
    data: bytes | None  # of the job's own file, where anything was fixed; its bases are never edited
    refusals: tuple[str, ...] = ()  # of fixes that cannot be written into this file


def apply_fixes(job: Job, *, unsafe: bool = False) -> FixResult:
    """Fix in rounds, since each fix changes what is found next."""
    fixed: list[Diagnostic] = []
    refusals: dict[str, None] = {}
    path = Path(str(job.config.path))
    data = None
    report = check_job(job)
    while len(fixed) < _MOST_FIXES and job.config.describes_a_job:
        for diagnostics, after, found in _improvements(job, report, unsafe):
            try:
                data = fixed_bytes(path, _together(fixed + diagnostics))
            except SetupError as error:
                if len(diagnostics) == 1:
                    refusals[str(error)] = None
                continue
            fixed = fixed + diagnostics
            job = after
            report = found
            break
        else:
            break
    return FixResult(job, tuple(fixed), data, tuple(refusals))


def bases_among(paths: list[str]) -> dict[str, str]:
    """Maps each of these files that is the base of a config beside them to that config."""
    folders = {os.path.dirname(path) or os.curdir for path in paths}
    others = {*paths, *(str(file) for folder in folders for file in Path(folder).glob("*.y*ml"))}
    users: dict[str, str] = {}
    for other in sorted(others):
        with suppress(ConfigError, OSError):
            if os.path.isfile(other):
                users |= dict.fromkeys(map(os.path.realpath, read_config(other).files[1:]), other)
    return {path: users[os.path.realpath(path)] for path in paths if os.path.realpath(path) in users}


def _improvements(job: Job, report: Report, unsafe: bool) -> Iterator[tuple[list[Diagnostic], Job, Report]]:
    """Fixes that clear their findings and bring no new error: all that change one key each, or else one alone."""
    offered = [
        each for each in report.diagnostics if each.fix and each.severity != "note" and (unsafe or each.fix.safe)
    ]
    respellings = list({each.key: each for each in offered if each.fix.safe and [*each.fix] == [each.key]}.values())
    batches = [[each] for each in offered]
    if len(respellings) > 1:
        batches.insert(0, respellings)
    for diagnostics in batches:
        with suppress(ConfigError):
            after = job.with_values(_together(diagnostics))
            found = check_job(after)
            if _is_better(report, found, diagnostics):
                yield diagnostics, after, found


def _is_better(before: Report, after: Report, fixed: list[Diagnostic]) -> bool:
    def identities(diagnostics: Iterable[Diagnostic]) -> set[tuple[str, str]]:
        return {(each.code, each.key) for each in diagnostics}

    # Fixing a name or a value lets rules run that could not, and what they find is not new.
    uncovers = any(each.fix.renames or each.code in _UNCOVERING for each in fixed)
    new = {code for code, _ in identities(after.errors) - identities(before.errors)}
    is_cleared = identities(fixed).isdisjoint(identities(after.diagnostics))
    return is_cleared and (uncovers or new <= {each.code for each in before.not_checked})


def _together(diagnostics: list[Diagnostic]) -> Fix:
    return reduce(Fix.followed_by, (each.fix for each in diagnostics))
