"""Applies the fixes that the rules offer to a config's text."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msctx.config.writing import fixed_text
from msctx.diagnostics import ConfigError, Diagnostic, Fix
from msctx.layout.job import Job
from msctx.rules.engine import check_job

_MOST_FIXES = 200


@dataclass(frozen=True)
class Mended:
    job: Job
    fixed: tuple[Diagnostic, ...]
    text: str  # of the job's own file; its bases are never edited


def mend(job: Job, *, unsafe: bool = False) -> Mended | None:
    """Fix one finding at a time, since each fix changes what is found next. None where there is nothing to fix."""
    fixed: list[Diagnostic] = []
    edits = Fix()
    while len(fixed) < _MOST_FIXES and (step := next(_improvements(job, unsafe), None)):
        diagnostic, job = step
        fixed.append(diagnostic)
        edits = edits.followed_by(diagnostic.fix)
    return Mended(job, tuple(fixed), fixed_text(Path(str(job.config.path)), edits)) if fixed else None


def _improvements(job: Job, unsafe: bool) -> Iterator[tuple[Diagnostic, Job]]:
    """Each fix that clears its finding and brings no new error, with the job that it leaves."""
    report = check_job(job)
    errors = {(each.code, each.key) for each in report.errors}
    unchecked = {each.code for each in report.not_checked}
    for diagnostic in report.diagnostics:
        if not diagnostic.fix or diagnostic.severity == "note" or not (unsafe or diagnostic.fix.safe):
            continue
        try:
            after = job.with_values(diagnostic.fix)
        except ConfigError:
            continue
        found = check_job(after).diagnostics
        is_cleared = all((each.code, each.key) != (diagnostic.code, diagnostic.key) for each in found)
        # Mending a name or a value lets rules run that could not, and what they find is not new.
        uncovers = diagnostic.fix.renames or diagnostic.code in ("bad-value", "unknown-class", "section-form")
        new = [each for each in found if each.severity == "error" and (each.code, each.key) not in errors]
        if is_cleared and (uncovers or all(each.code in unchecked for each in new)):
            yield diagnostic, after
