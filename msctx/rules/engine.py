"""Runs the rules over a job: one diagnostic for each cause, with a fix that is known to work."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from msctx.config import UnknownValue
from msctx.config.loading import is_ignored
from msctx.diagnostics import ConfigError, Diagnostic, Fix, Severity, nearest, raise_errors
from msctx.job import Job
from msctx.rules.rule import RULES, Finding, Rule

# What is reported while a config is read, or a rank is planned or rehearsed, by no rule's function.
READING_CODES: dict[str, tuple[Severity, str]] = {
    "unreadable-file": ("error", "The file, a `base_config` file or the model's config.json cannot be read as text."),
    "guessed-encoding": ("warning", "The file is not Unicode, and a value has characters that depend on its encoding."),
    "empty-file": ("error", "The file holds no settings."),
    "syntax": ("error", "The file is not YAML or JSON. Tabs, full-width colons and non-breaking spaces are named."),
    "too-large": ("error", "The config is past a limit on size, nesting, alias expansion or `base_config` files."),
    "cycle": ("error", "An alias contains itself, or `base_config` leads back to a file."),
    "duplicate-key": (
        "error",
        "A key is written twice, so YAML would drop one value. With equal values it is a warning.",
    ),
    "unknown-key": (
        "error",
        "A key of `context`, `parallel`, `parallel_config` or `msctx` that nothing reads. "
        "Elsewhere, a misspelt key is a warning.",
    ),
    "no-known-key": ("warning", "No key of the file is one that msctx knows, so nothing in it was checked."),
    "bad-value": ("error", "A value is not of the kind that its key takes."),
    "script-argument": ("error", "run_mindformer.py would refuse its command line."),
    "cannot-resume": ("error", "With `--resume`: `launch` would refuse the saves in the job's folder."),
    "internal-error": ("error", "msctx itself failed on this config. The other files are still checked."),
    "unknown-rule": ("warning", "`msctx.ignore` names a rule that does not exist."),
    "device-id": ("warning", "The launcher chooses the device, so the config's `device_id` is not used."),
    "weights-not-loaded": (
        "error",
        "The job loads weights, and some parameters of the model got none, so they stay random. The usual causes are "
        "frozen weights that the strategy file does not list, a model with other layers or names than its checkpoint, "
        "and a checkpoint that lacks a file. `rehearse` and `report` find it.",
    ),
    "different-numbers": (
        "error",
        "`rehearse` ran MindFormers' model with the job's weights on the CPU, and its logits are not those of the "
        "Hugging Face folder. The job would train another model. The message says in which part the difference "
        "begins, and which settings differ from config.json. If you mean to change the model, ignore this code.",
    ),
    "contradicts-config": (
        "error",
        "`rehearse` found that the trainer builds another training than the config asks for: its learning rate, weight "
        "decay, clipping, adapters, loss factors or interval of saves. Usually a key stands in the wrong place.",
    ),
    "unusable-data": (
        "error",
        "`rehearse` found that the job has 0 steps, that no token counts in the loss, or that a token's id is past "
        "the vocabulary. Look at the number of records, the handlers' `seq_length`, and the tokenizer.",
    ),
}
_SEVERITIES = ("error", "warning", "note")
_MOST_FOLLOW_UPS = 4


@dataclass(frozen=True)
class NotChecked:
    code: str
    needs: str


@dataclass(frozen=True)
class Report:
    path: str | None
    diagnostics: tuple[Diagnostic, ...]
    not_checked: tuple[NotChecked, ...] = ()
    mindformers: str | None = None  # the release that judged a config for its trainer
    suited: str | None = None  # where no release was given or installed: those that suit the config

    @property
    def errors(self) -> tuple[Diagnostic, ...]:
        return tuple(diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error")

    @property
    def ok(self) -> bool:
        return not self.errors


def known_codes() -> list[str]:
    return [*READING_CODES, *(code for code in RULES if code not in READING_CODES)]


def check_job(job: Job, ignore: Iterable[str] = ()) -> Report:
    ignored = (*job.config.ignored, *ignore)
    problems = _reading_problems(job, ignored)
    problems += [_unknown_rule(job, code) for code in ignored if code not in known_codes()]
    found, not_checked = _run_rules(job, ignored)
    known = {_identity(each) for each in found}
    keys = {each.key for each in found if each.fix.renames or each.code == "unread-key"}
    problems = [each for each in problems if each.severity == "error" or each.key not in keys]  # a rule says more
    causes = []
    while found:
        cause, *found = found
        if cause.fix and cause.severity != "note":
            cause, remaining = _with_follow_ups(cause, job, ignored, known)
            # One cause gives one diagnostic: whatever an error's fix would clear as well is left out.
            found = [each for each in found if cause.severity != "error" or _identity(each) in remaining]
        causes.append(cause)
    ordered = sorted(problems + causes, key=lambda each: _SEVERITIES.index(each.severity))
    report = Report(job.config.path, tuple(ordered), tuple(not_checked))
    if job.is_mindformers and "unknown-class" not in ignored:
        return replace(report, mindformers=job.registry.release.name, suited=job.registry.suited)
    return report


def first_error(job: Job, ignore: Iterable[str] = ()) -> Diagnostic | None:
    """Quicker than `check_job` where there is none, since no fix is tried out."""
    ignored = (*job.config.ignored, *ignore)
    found = (*_reading_problems(job, ignored), *_run_rules(job, ignored)[0])
    return check_job(job, ignore).errors[0] if any(each.severity == "error" for each in found) else None


def raise_reading_errors(job: Job) -> None:
    raise_errors(_reading_problems(job, job.config.ignored))


def _reading_problems(job: Job, ignored: tuple[str, ...]) -> list[Diagnostic]:
    return [problem for problem in job.problems if not is_ignored(problem, ignored)]


def _run_rules(job: Job, ignored: tuple[str, ...]) -> tuple[list[Diagnostic], list[NotChecked]]:
    found: list[Diagnostic] = []
    not_checked: list[NotChecked] = []
    for rule in RULES.values():
        if not isinstance(job.dialect, rule.dialects) or rule.code in ignored:
            continue
        try:
            for finding in rule.find(job):
                is_explained = rule.is_last_resort and _has_error(finding.key.key, (*job.problems, *found))
                if not is_explained:
                    found.append(_diagnostic(rule, finding, job))
        except UnknownValue as missing:
            not_checked.append(NotChecked(rule.code, str(missing)))
    return found, not_checked


def _has_error(key: str, found: Iterable[Diagnostic]) -> bool:
    return any(each.severity == "error" and (key == each.key or key in each.fix) for each in found)


def _diagnostic(rule: Rule, finding: Finding, job: Job) -> Diagnostic:
    is_certain = finding.confirmed and (job.uses_every_section or not rule.after_setup)
    severity = rule.severity if is_certain else "warning"
    key = finding.key.key
    fix = finding.edits(job) if finding.can_be_written else Fix()
    if severity != "error":  # the file runs as it is, and may be meant so
        fix = Fix(fix, renames=fix.renames)
    help = finding.advice or fix.describe(key)
    if _reshapes(fix, job) and job.is_pretrained:
        fix = Fix()
        help = "give the model the sizes that its weights have, or choose another layout"
    return Diagnostic(rule.code, severity, key, finding.message, help, finding.key.origin, finding.label, fix)


def _reshapes(fix: Fix, job: Job) -> bool:
    """Another spelling of the same size is no new shape."""
    sizes = (each for each in job.model.sizes if fix.get(each.key) is not None and each.key not in fix.renames.values())
    return any(each.state != "unusable" and each.otherwise(None) != fix[each.key] for each in sizes)


def _with_follow_ups(
    cause: Diagnostic, job: Job, ignored: tuple[str, ...], known: set[tuple[str, str]]
) -> tuple[Diagnostic, set[tuple[str, str]]]:
    """A fix can break something else, as a new `data_parallel` breaks `dataset_strategy`: add the fix for that.

    Also returns what is still found after the fix.
    """
    fix = cause.fix
    for _ in range(_MOST_FOLLOW_UPS):
        try:
            after = _run_rules(job.with_values(fix), ignored)[0]
        except ConfigError:  # a list stands where the fix needs a section
            return replace(cause, fix=Fix()), known
        new_errors = [each for each in after if each.severity == "error" and _identity(each) not in known]
        if _identity(cause) in map(_identity, after) and fix is not cause.fix:  # a follow-up has undone it
            return replace(cause, fix=Fix()), known
        if not new_errors or not new_errors[0].fix:
            break
        fix = fix.followed_by(new_errors[0].fix)
    added = Fix({key: value for key, value in fix.items() if key not in cause.fix})
    if cause.help == cause.fix.describe(cause.key):
        help = fix.describe(cause.key)
    else:
        help = f"{cause.help}; then {added.describe(cause.key)}" if added else cause.help
    return replace(cause, fix=fix, help=help), {_identity(each) for each in after}


def _identity(diagnostic: Diagnostic) -> tuple[str, str]:
    return diagnostic.code, diagnostic.key


def _unknown_rule(job: Job, code: str) -> Diagnostic:
    near = nearest(code, known_codes())
    help = f"did you mean {near}?" if near else "`msctx explain` lists the rules"
    ignore = job.own.ignore
    return Diagnostic("unknown-rule", "warning", ignore.key, f"no rule is called {code}", help, ignore.origin)
