"""Config + facts -> diagnostics. One file a family, one function a rule."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from msctx.config import Source, UnknownValue, read_config
from msctx.config.loading import is_ignored
from msctx.config.options import RELEASES
from msctx.diagnostics import ConfigError, Diagnostic, nearest
from msctx.layout.job import Job
from msctx.rules.rule import RULES as RULES

# The order is the order of causes: a wrong world size can explain a wrong batch, but not the reverse.
FAMILIES = (
    *("options", "world", "tensor", "pipeline", "experts", "batch", "optimizer"),
    *("inference", "checkpoints", "pynative", "memory", "overrides"),
)
for _family in FAMILIES:
    import_module(f"{__name__}.{_family}")

# What the reader reports, before any rule runs.
READING_CODES = {
    "unreadable-file": "The file, or a `base_config` file, is missing or is not text.",
    "empty-file": "The file holds no settings.",
    "syntax": "The file is not YAML or JSON. Tabs, full-width colons and non-breaking spaces are named as such.",
    "too-large": "The config is past a limit on size, nesting, alias expansion or `base_config` files.",
    "cycle": "An alias contains itself, or `base_config` leads back to a file.",
    "duplicate-key": "A key stands twice, so YAML would drop one value. With equal values it is a warning.",
    "unknown-key": "A key of `context`, `parallel`, `parallel_config` or `msctx` that nothing reads. "
    "Elsewhere, a near miss of a known key is a warning.",
    "bad-value": "A value is not of its option's kind.",
    "unknown-rule": "`msctx.ignore` names a rule that does not exist.",
}


@dataclass(frozen=True)
class NotChecked:
    code: str
    needs: str


@dataclass(frozen=True)
class Report:
    path: str | None
    diagnostics: tuple[Diagnostic, ...]
    not_checked: tuple[NotChecked, ...] = ()

    @property
    def errors(self) -> tuple[Diagnostic, ...]:
        return tuple(diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error")

    @property
    def ok(self) -> bool:
        return not self.errors


def check(
    source: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    world_size: int | None = None,
    mindspore: str | None = None,
    device: str | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Find a config's mistakes without MindSpore. However bad the config, this reports and never raises.

    `mindspore` is a release such as "2.9", `device` a chip such as "910B3", and `ignore` names rules.
    """
    if mindspore is not None and mindspore not in RELEASES:
        raise ValueError(f"mindspore is {mindspore!r}; expected one of {', '.join(RELEASES)}")
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size is {world_size}; expected 1 or more")
    try:
        config = read_config(source, {**(overrides or {}), **({"msctx.cluster.device": device} if device else {})})
    except ConfigError as error:
        return Report(os.fspath(source) if isinstance(source, str | os.PathLike) else None, error.diagnostics)
    return check_job(Job(config, world_size, RELEASES.get(mindspore or "")), ignore)


def check_job(job: Job, ignore: Iterable[str] = ()) -> Report:
    ignored = (*job.config.ignored, *ignore)
    problems = [problem for problem in job.config.problems if not is_ignored(problem, ignored)]
    problems += [_unknown_rule(job, code) for code in ignored if code not in RULES | READING_CODES]
    found, not_checked = _run_rules(job, ignored)
    causes = []
    while found:
        cause, *found = found
        causes.append(cause)
        if found and cause.severity == "error":
            found = _independent_of(cause, found, job, ignored)
    ordered = sorted(problems + causes, key=lambda each: ("error", "warning", "note").index(each.severity))
    return Report(job.config.path, tuple(ordered), tuple(not_checked))


def _run_rules(job: Job, ignored: tuple[str, ...]) -> tuple[list[Diagnostic], list[NotChecked]]:
    found, not_checked = [], []
    for code, rule in RULES.items():
        try:
            for finding in () if code in ignored else rule.find(job):
                severity = rule.severity if finding.confirmed else "warning"
                place = (job.config.origin(finding.key), finding.label, finding.fix)
                found.append(Diagnostic(code, severity, finding.key, finding.message, finding.help, *place))
        except UnknownValue as missing:
            not_checked.append(NotChecked(code, str(missing)))
    return found, not_checked


def _independent_of(
    cause: Diagnostic, others: list[Diagnostic], job: Job, ignored: tuple[str, ...]
) -> list[Diagnostic]:
    """One cause gives one diagnostic: whatever its fix would clear as well is left out."""
    if not cause.fix:
        return others
    remaining = {(each.code, each.key) for each in _run_rules(job.with_values(cause.fix), ignored)[0]}
    return [each for each in others if (each.code, each.key) in remaining]


def _unknown_rule(job: Job, code: str) -> Diagnostic:
    near = nearest(code, RULES | READING_CODES)
    help = f"did you mean {near}?" if near else "`msctx explain` lists the rules"
    origin = job.config.origin("msctx.ignore")
    return Diagnostic("unknown-rule", "warning", "msctx.ignore", f"no rule is called {code}", help, origin)
