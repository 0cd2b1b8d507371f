"""What a rule is made of."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Any

from msctx.diagnostics import Severity, spell
from msctx.layout.job import Job
from msctx.layout.mesh import divisors


@dataclass(frozen=True)
class Finding:
    key: str
    message: str
    fix: Mapping[str, Any] = field(default_factory=dict)
    advice: str = ""  # shown in place of the fix
    label: str = ""
    confirmed: bool = True  # False lowers an error to a warning: this case has not been seen to fail

    @property
    def help(self) -> str:
        def name(key: str) -> str:
            return key.rpartition(".")[2] if key == self.key else key

        return self.advice or ", ".join(f"{name(key)}: {spell(value)}" for key, value in self.fix.items())


Findings = Iterator[Finding]


@dataclass(frozen=True)
class Rule:
    """`bad` holds settings that break the rule in a job of the kind `example`; `good` mends them."""

    code: str
    severity: Severity
    explanation: str
    find: Callable[[Job], Findings]
    bad: Mapping[str, Any]
    good: Mapping[str, Any]
    example: str
    facts: Mapping[str, Any]  # arguments of Job that the example needs

    @property
    def family(self) -> str:
        return self.find.__module__.rpartition(".")[2]


RULES: dict[str, Rule] = {}


def rule(
    severity: Severity,
    *,
    bad: Mapping[str, Any],
    good: Mapping[str, Any],
    example: str = "dense",
    **facts: Any,
) -> Callable[[Callable[[Job], Findings]], Callable[[Job], Findings]]:
    """Register a function as a rule. Its name is the rule's, and its docstring the explanation."""

    def register(find: Callable[[Job], Findings]) -> Callable[[Job], Findings]:
        code = find.__name__.replace("_", "-")
        RULES[code] = Rule(code, severity, cleandoc(find.__doc__ or ""), find, bad, good, example, facts)
        return find

    return register


def nearest_divisors(number: int, wanted: int) -> list[int]:
    """The divisors on either side of `wanted`, the nearer first."""
    below = [divisor for divisor in divisors(number) if divisor < wanted][-1:]
    above = [divisor for divisor in divisors(number) if divisor > wanted][:1]
    return sorted(below + above, key=lambda divisor: abs(divisor - wanted)) or [1]


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step
