"""The work of `msctx diff`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msctx import rules
from msctx.authoring.facts import Difference, Fact, compare, facts_of
from msctx.config import Config, UnknownValue
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.estimate import estimate
from msctx.system.files import as_json


@dataclass(frozen=True)
class DiffResult:
    """What differs between two jobs."""

    changes: tuple[Difference, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json({"changes": list(map(vars, self.changes))})


def diff_configs(first: Config, second: Config, world_size: int | None) -> DiffResult:
    before = rules.whole_job(first, world_size)
    after = rules.whole_job(second, world_size)
    raise_reading_errors(before)
    raise_reading_errors(after)
    return DiffResult(differences(before, after))


def differences(before: Job, after: Job, *, of_both: bool = False) -> tuple[Difference, ...]:
    """`of_both` leaves out what only one of the jobs has."""
    old, new = (facts_of(job) | _what_follows(job) for job in (before, after))
    return compare(old, new, of_both=of_both)


def _what_follows(job: Job) -> dict[str, Fact]:
    with suppress(MsctxError, UnknownValue):
        sized = estimate(job)
        figures = {
            "parameters": sized.shape.parameters,
            "needed_mib": round(sized.needed_mib),
            "verdict": sized.verdict,
            "step_seconds": float(f"{sized.time.total:.4g}"),
        }
        return {name: Fact(value) for name, value in figures.items()}
    return {}
