"""What a rule is made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Any

from msctx.config.tree import thaw
from msctx.diagnostics import Fix, Severity, only_slip_of
from msctx.dialects import DIALECTS, Dialect
from msctx.job import Job
from msctx.job.mesh import divisors
from msctx.job.sections import Setting


@dataclass(frozen=True)
class Finding:
    key: Setting[Any]
    message: str
    fix: Mapping[Setting[Any], Any] | Fix = field(default_factory=dict)  # the new value of each setting; None deletes
    advice: str = ""  # shown in place of the fix
    label: str = ""
    confirmed: bool = True  # False lowers an error to a warning: this case has not been seen to fail
    safe: bool = False  # whether the fix is the one possible reading of the file; it counts only for an error

    @property
    def can_be_written(self) -> bool:
        """A dialect may have no key for a setting."""
        return isinstance(self.fix, Fix) or all(each.key or each.if_known() == new for each, new in self.fix.items())

    def edits(self, job: Job) -> Fix:
        if isinstance(self.fix, Fix):
            return self.fix
        return Fix(job.edits(self.fix), safe=self.safe)


Findings = Iterator[Finding]
Find = Callable[[Job], Findings]


@dataclass(frozen=True)
class Rule:
    """`bad` holds settings that break the rule in a job of the kind `example`; `good` fixes them."""

    code: str
    severity: Severity
    explanation: str
    find: Find
    bad: Mapping[str, Any]
    good: Mapping[str, Any]
    example: str
    facts: Mapping[str, Any]  # arguments of `make_job` that the example needs
    dialects: tuple[type[Dialect], ...]
    after_setup: bool  # it fails only after `build_context`, in a step that the job's script may never take
    is_last_resort: bool = False  # it is silent once another rule has found an error in the same key

    @property
    def topic(self) -> str:
        return self.find.__module__.rpartition(".")[2]


RULES: dict[str, Rule] = {}


def rule(
    severity: Severity,
    *,
    bad: Mapping[str, Any],
    good: Mapping[str, Any],
    example: str = "dense",
    dialects: tuple[type[Dialect], ...] = DIALECTS,
    after_setup: bool = False,
    is_last_resort: bool = False,
    **facts: Any,
) -> Callable[[Find], Find]:
    """Register a function as a rule. Its name is the rule's, and its docstring the explanation."""

    def register(find: Find) -> Find:
        code = find.__name__.replace("_", "-")
        RULES[code] = Rule(
            code=code,
            severity=severity,
            explanation=cleandoc(find.__doc__ or ""),
            find=find,
            bad=bad,
            good=good,
            example=example,
            facts=facts,
            dialects=dialects,
            after_setup=after_setup,
            is_last_resort=is_last_resort,
        )
        return find

    return register


def nearest_divisors(number: int, wanted: int) -> list[int]:
    """The divisors on either side of `wanted`, the nearer first."""
    below = [divisor for divisor in divisors(number) if divisor < wanted][-1:]
    above = [divisor for divisor in divisors(number) if divisor > wanted][:1]
    return sorted(below + above, key=lambda divisor: abs(divisor - wanted)) or [1]


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def renaming(
    setting: Setting[Any], name: str, message: str, *, among: Iterable[str] = (), confirmed: bool = True
) -> Finding:
    """The key should be called `name`. That is safe if it is a slip for this one alone `among` the possible names."""
    safe = only_slip_of(setting.name, among) == name
    fix = Fix.renaming(setting.key, setting.key.removesuffix(setting.name) + name, thaw(setting.value), safe=safe)
    return Finding(setting, message, fix, f"did you mean `{name}`?", confirmed=confirmed)
