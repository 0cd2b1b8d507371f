"""How to read the user's data. This file needs none of the libraries that the reading does."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from msctx.diagnostics import UsageError

# What a column can hold, and the names under which it is known. Of two that a record has, the first is taken.
COLUMN_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "query", "question", "problem"),
    "input": ("input", "context"),
    "answer": ("output", "response", "completion", "answer"),
    "reasoning": ("reasoning_content", "reasoning"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
}
INSTALL_ADVICE = "install them with `pip install jinja2 pyarrow transformers`, or with msctx's extra `data`"

_LIBRARIES = ("jinja2", "numpy", "pyarrow", "transformers")


@dataclass(frozen=True)
class DataOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # the user's name, and what that column holds
    drop: Collection[str] = ()
    skip_bad: bool = False
    skip_long: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for name, role in self.columns.items():
            if not any(role in (known, *names) for known, names in COLUMN_NAMES.items()):
                raise UsageError(f"--map {name}={role}: after `=`, expected one of {', '.join(COLUMN_NAMES)}")

    def as_flags(self) -> list[str]:
        flags = [word for name, role in self.columns.items() for word in ("--map", f"{name}={role}")]
        flags += [word for name in self.drop for word in ("--drop", name)]
        switches = {"--skip-bad": self.skip_bad, "--skip-long": self.skip_long}
        switches["--trust-remote-code"] = self.trust_remote_code
        return flags + [flag for flag, is_on in switches.items() if is_on]


def missing_libraries() -> list[str]:
    return [name for name in _LIBRARIES if not find_spec(name)]
