from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msctx import rules
from msctx.api._common import Overrides, as_json, require_counts
from msctx.authoring.facts import Difference, Fact, compare, facts_of
from msctx.config import Source, UnknownValue, read_config
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.estimate import estimate


@dataclass(frozen=True)
class Diffed:
    changes: tuple[Difference, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json({"changes": list(map(vars, self.changes))})


def diff(first: Source, second: Source, *, overrides: Overrides = None, world_size: int | None = None) -> Diffed:
    """Compare two jobs as they would run, with what follows from their settings. `overrides` go on top of both."""
    require_counts(world_size=world_size)
    before = rules.whole_job(read_config(first, overrides), world_size)
    after = rules.whole_job(read_config(second, overrides), world_size)
    for job in (before, after):
        raise_reading_errors(job)
    return Diffed(differences(before, after))


def differences(before: Job, after: Job, *, of_both: bool = False) -> tuple[Difference, ...]:
    """With `of_both`, only what both jobs have."""
    old, new = (facts_of(job) | _what_follows(job) for job in (before, after))
    return compare(old, new, of_both=of_both)


def _what_follows(job: Job) -> dict[str, Fact]:
    with suppress(MsctxError, UnknownValue):
        sized = estimate(job)
        figures = {
            "parameters": sized.shape.parameters,
            "needed_mib": round(sized.needed_mib),
            "verdict": sized.verdict,
        }
        return {
            name: Fact(value) for name, value in (figures | {"step_seconds": float(f"{sized.time.total:.4g}")}).items()
        }
    return {}
