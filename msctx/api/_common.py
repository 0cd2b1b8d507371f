"""The checks of arguments that the functions share."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from msctx.config import UnknownValue
from msctx.config.schema.kinds import MAX_RANKS
from msctx.diagnostics import MsctxError, SetupError, UsageError
from msctx.system.files import Pathlike

Overrides = Mapping[str, Any] | None


@contextmanager
def own_errors() -> Iterator[None]:
    """A file that cannot be used, or a value that the config lacks, is bad input like any other."""
    try:
        yield
    except UnknownValue as missing:
        raise MsctxError(f"`{missing}` has no usable value; set it, or `pretrained_model_dir`") from missing
    except BrokenPipeError:  # of the caller's own output
        raise
    except OSError as error:
        raise SetupError(str(error)) from error


def listed(items: Pathlike | Iterable[Pathlike]) -> list[str]:
    """A caller may give one item, or several."""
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
