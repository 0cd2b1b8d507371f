"""The known failures, which signatures.yaml lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from msctx.config.document import Loader
from msctx.run.logs.cann import FAMILIES

# An echo only waited for another rank. A wrapper says nothing by itself.
Role = Literal["first", "echo", "wrapper"]
# Whether `--max-restarts` starts the job again. `once`: unless it has failed so before, with no progress between.
Retry = Literal["always", "once", "never"]
RETRY_TEXTS = {
    "always": "It can pass, so `--max-restarts` starts the job again.",
    "once": "`--max-restarts` starts the job again, unless it has failed so before with no progress between.",
    "never": "It would happen again, so `--max-restarts` does not restart.",
}
_ROLE_NAMES = {"first": "a cause", "echo": "a result of another failure", "wrapper": "hides its cause"}


@dataclass(frozen=True)
class FailureSignature:
    code: str
    role: Role
    retry: Retry
    meaning: str
    help: str
    phrases: Sequence[str] = ()  # any one of them; none where the verdict comes from other evidence
    sample: str = ""
    may_follow_another: bool = False  # another cause in the same lines beats it
    setting: str | None = None  # the one to change, as an attribute of a Job


OTHER_JOB_WARNINGS = ("may be other processes occupying this card", "less than half of total memory size")

_TABLE = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), Loader)
SIGNATURES = {code: FailureSignature(code, **fields) for code, fields in _TABLE.items()}


def explanation(code: str) -> str:
    signature = SIGNATURES[code]
    parts = [
        f"### {code} ({_ROLE_NAMES[signature.role]})",
        f"{signature.meaning} What to do: {signature.help}. {RETRY_TEXTS[signature.retry]}",
    ]
    if signature.sample:
        parts.append(f"```text\n{signature.sample}\n```")
    return "\n\n".join(parts) + "\n"


def reference() -> str:
    families: dict[str, list[str]] = {}
    for letter, meaning in FAMILIES.items():
        families.setdefault(meaning, []).append(f"E{letter}")
    parts = ["The samples are made up, in the form of real lines.\n", *map(explanation, SIGNATURES)]
    parts += ["## CANN's other codes\n", "| a code that starts with | means |", "| --- | --- |"]
    return "\n".join(parts + [f"| {', '.join(starts)} | {meaning} |" for meaning, starts in families.items()]) + "\n"
