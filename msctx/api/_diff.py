from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msctx import rules
from msctx.api._common import Overrides, as_json, require_counts
from msctx.config import Source, UnknownValue, read_config
from msctx.diagnostics import MsctxError
from msctx.dialects.facts import Fact, facts_of
from msctx.job import Job
from msctx.rules.engine import raise_reading_errors
from msctx.sizing.estimate import estimate


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any  # None: it is not set, or not known
    after: Any


@dataclass(frozen=True)
class Diffed:
    changes: tuple[Difference, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json({"changes": list(map(vars, self.changes))})


def diff(first: Source, second: Source, *, overrides: Overrides = None, world_size: int | None = None) -> Diffed:
    """Compare two jobs as they would run, with what follows from their settings. `overrides` go on top of both."""
    require_counts(world_size=world_size)
    before, after = (rules.whole_job(read_config(each, overrides), world_size) for each in (first, second))
    for job in (before, after):
        raise_reading_errors(job)
    return Diffed(differences(before, after))


def differences(before: Job, after: Job, *, of_both: bool = False) -> tuple[Difference, ...]:
    """With `of_both`, only what both jobs have."""
    old, new = (facts_of(job) | _what_follows(job) for job in (before, after))
    found = []
    for name in dict.fromkeys([*old, *new]):
        one, other = (facts.get(name, Fact(None, False)) for facts in (old, new))
        is_of_both = name in old and name in new
        is_shown = is_of_both or (not of_both and (one.is_stated or other.is_stated))
        if is_shown and _unless_empty(one.value) != _unless_empty(other.value):
            found.append(Difference(name, one.value, other.value))
    return tuple(found)


def _unless_empty(value: object) -> object:
    return None if value is False or value in ("", []) else value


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
