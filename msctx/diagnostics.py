"""What msctx tells its user: diagnostics, where a value came from, and the errors that carry them."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]

_QUOTE_WIDTH = 160


@dataclass(frozen=True)
class Origin:
    """Where a value came from. Lines and columns count from 1."""

    kind: Literal["file", "dict", "override", "default"]
    path: str | None = None
    line: int | None = None
    column: int = 1
    source_line: str = field(default="", repr=False)

    @classmethod
    def of_config(cls, path: str | None) -> "Origin":
        """The config as a whole. One without a path was given as a dict."""
        return cls("file", path) if path else cls("dict")

    def __str__(self) -> str:
        if self.path is None:
            return self.kind
        return f"{self.path}:{self.line}" if self.line else self.path


DEFAULT = Origin("default")


class Fix(dict[str, Any]):
    """Edits to a config: the new value of each dotted key, where None deletes.

    A key in `renames` is deleted here and set under its new name, but keeps its line when a file is edited.
    A fix is safe if the file cannot run as it is, and the fix is its one possible reading.
    """

    def __init__(self, values: Any = (), *, safe: bool = False, renames: Mapping[str, str] | None = None) -> None:
        super().__init__(values)
        self.safe = safe
        self.renames = dict(renames or {})

    @classmethod
    def renaming(cls, old: str, new: str, value: Any, *, safe: bool) -> "Fix":
        return cls({old: None, new: value}, safe=safe, renames={old: new})

    def followed_by(self, other: "Fix") -> "Fix":
        return Fix({**self, **other}, safe=self.safe and other.safe, renames=self.renames | other.renames)

    def describe(self, subject: str) -> str:
        """The key that the message is about needs only its last name."""
        names = {key: key.rpartition(".")[2] if key == subject else key for key in self}
        return ", ".join(f"{names[key]}: {to_yaml(value)}" for key, value in self.items())


@dataclass(frozen=True)
class Diagnostic:
    """One finding. `fix` holds the dotted keys and values that clear it, where those are known."""

    code: str
    severity: Severity
    key: str
    message: str
    help: str
    origin: Origin = DEFAULT
    label: str = ""
    fix: Fix = field(default_factory=Fix)

    @property
    def line(self) -> int | None:
        return self.origin.line

    @property
    def applicability(self) -> Literal["safe", "unsafe"] | None:
        """`check --fix` applies a safe fix, and `--unsafe-fixes` the others."""
        return None if not self.fix else "safe" if getattr(self.fix, "safe", False) else "unsafe"

    def to_json(self) -> dict[str, Any]:
        names = ("code", "severity", "key", "line", "message", "help", "applicability")
        place = {"file": self.origin.path, "column": self.origin.column if self.line else None}
        return {name: getattr(self, name) for name in names} | place | {"fix": dict(self.fix)}

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        if self.origin.path:
            lines.append(f"  --> {self.origin}")
        elif self.key:
            lines.append(f"  --> {self.key} ({self.origin})")
        source = self.origin.source_line.replace("\t", " ")
        if source and self.origin.column < _QUOTE_WIDTH:
            gutter = " " * len(str(self.line))
            indent = " " * _display_width(source[: self.origin.column - 1])
            lines += [f"{self.line} | {source[:_QUOTE_WIDTH]}", f"{gutter} | {indent}^ {self.label}".rstrip()]
        elif self.label:
            lines.append(f"  note: {self.label}")
        return "\n".join(map(printable, [*lines, f"  help: {self.help}"]))


class MsctxError(Exception):
    """The config, the host or the job is at fault. The message names the cause and the fix."""


class ConfigError(MsctxError, ValueError):
    """Every error of a config, at once."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class UsageError(MsctxError, ValueError):
    """The arguments of a command do not go together. On the command line the exit status is 2."""


class SetupError(MsctxError, RuntimeError):
    """The config is sound, but this process or host cannot carry it out."""


def raise_errors(diagnostics: Iterable[Diagnostic]) -> None:
    if errors := [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]:
        raise ConfigError(errors)


def to_yaml(value: object) -> str:
    """A value as one would type it in YAML."""
    if isinstance(value, str) and value.isidentifier():
        return value
    if isinstance(value, float) and "e" in repr(value) and "." not in repr(value):
        return repr(value).replace("e", ".0e")  # without the point, YAML reads text
    try:
        return json.dumps(value, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):
        return f"<{type(value).__name__}>"


def nearest(word: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    return _nearest(word, tuple(known), cutoff)


@lru_cache(maxsize=1024)  # a config is read again for each fix and each layout that is tried
def _nearest(word: str, known: tuple[str, ...], cutoff: float) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def only_slip_of(word: str, known: Iterable[str]) -> str | None:
    """The known name that is one keystroke away, if there is just one. A short name or a digit may mean anything."""

    def is_slip(typed: str, name: str) -> bool:
        typed = re.sub("[-_ ]", "", typed.lower())
        name = re.sub("[-_ ]", "", name.lower())
        same = sum(1 for _ in takewhile(bool, map(str.__eq__, typed, name)))
        typed = typed[same:]
        name = name[same:]
        is_swap = typed[:2] == name[1::-1] and typed[2:] == name[2:]
        return is_swap or typed == name[1:] or typed[1:] in (name, name[1:])

    candidates = (name for name in known if len(name) > 3 and re.findall(r"\d", name) == re.findall(r"\d", word))
    slips = {name for name in candidates if is_slip(word, name)}
    return slips.pop() if len(slips) == 1 else None


def printable(text: str) -> str:
    """Keep users' text from steering a terminal."""
    return "".join("\ufffd" if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char for char in text)


def printable_lines(text: str) -> str:
    """The same for a message of several lines. GitHub Actions obeys a line that starts with `::`."""
    return "\n".join(re.sub(r"^(\s*)::", "\\1\ufffd::", printable(line.expandtabs())) for line in text.split("\n"))


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def some_of(names: Sequence[str], shown: int = 3) -> str:
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest} more" if rest > 0 else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
