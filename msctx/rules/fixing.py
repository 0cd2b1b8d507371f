"""Applies the fixes that the rules offer to a config's text."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from msctx.config.writing import fixed_text
from msctx.diagnostics import ConfigError, Diagnostic, Fix
from msctx.layout.job import Job
from msctx.rules.engine import Report, check_job

_MOST_FIXES = 500
_UNCOVERING = ("bad-value", "wrong-value", "unknown-class", "section-form")


@dataclass(frozen=True)
class Mended:
    job: Job
    fixed: tuple[Diagnostic, ...]
    text: str  # of the job's own file; its bases are never edited


def mend(job: Job, *, unsafe: bool = False) -> Mended | None:
    """Fix in rounds, since each fix changes what is found next. None where there is nothing to fix."""
    fixed: list[Diagnostic] = []
    report = check_job(job)
    while len(fixed) < _MOST_FIXES and (step := next(_improvements(job, report, unsafe), None)):
        diagnostics, job, report = step
        fixed += diagnostics
    return Mended(job, tuple(fixed), fixed_text(Path(str(job.config.path)), _together(fixed))) if fixed else None


def _improvements(job: Job, report: Report, unsafe: bool) -> Iterator[tuple[list[Diagnostic], Job, Report]]:
    """Fixes that clear their findings and bring no new error: all that change one key each, or else one alone."""
    offered = [
        each for each in report.diagnostics if each.fix and each.severity != "note" and (unsafe or each.fix.safe)
    ]
    respellings = list({each.key: each for each in offered if each.fix.safe and [*each.fix] == [each.key]}.values())
    for diagnostics in ([respellings] if len(respellings) > 1 else []) + [[each] for each in offered]:
        with suppress(ConfigError):
            after = job.with_values(_together(diagnostics))
            if _is_better(report, found := check_job(after), diagnostics):
                yield diagnostics, after, found


def _is_better(before: Report, after: Report, fixed: list[Diagnostic]) -> bool:
    def identities(diagnostics: Iterable[Diagnostic]) -> set[tuple[str, str]]:
        return {(each.code, each.key) for each in diagnostics}

    # Mending a name or a value lets rules run that could not, and what they find is not new.
    uncovers = any(each.fix.renames or each.code in _UNCOVERING for each in fixed)
    new = {code for code, _ in identities(after.errors) - identities(before.errors)}
    is_cleared = identities(fixed).isdisjoint(identities(after.diagnostics))
    return is_cleared and (uncovers or new <= {each.code for each in before.not_checked})


def _together(diagnostics: list[Diagnostic]) -> Fix:
    return reduce(Fix.followed_by, (each.fix for each in diagnostics))
