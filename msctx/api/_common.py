"""What the functions share: results as JSON, and the checks of their arguments."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msctx.config.schema.kinds import MAX_RANKS
from msctx.diagnostics import UsageError
from msctx.system.files import Pathlike

Overrides = Mapping[str, Any] | None


def as_json(value: Mapping[str, object]) -> dict[str, Any]:
    """Plain data, as a reader of the JSON gets it. JSON has no NaN, so that becomes text."""
    text = json.dumps(value, default=lambda odd: dict(odd) if isinstance(odd, Mapping) else str(odd))
    return dict(json.loads(text, parse_constant=str))


def listed(items: Pathlike | Iterable[Pathlike]) -> list[str]:
    """One, or several."""
    return [os.fspath(each) for each in ([items] if isinstance(items, str | os.PathLike) else items)]


def rule_names(ignore: str | Iterable[str]) -> list[str]:
    return [name.strip() for names in listed(ignore) for name in names.split(",")]


def require_counts(least: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or not least <= count <= 16 * MAX_RANKS):
            raise UsageError(f"{name} is {count!r}; expected a whole number of at least {least}")


def require_choice(name: str, value: object, known: Collection[str]) -> None:
    if value is not None and value not in list(known):
        raise UsageError(f"{name} is {value!r}; expected one of {', '.join(known)}")
