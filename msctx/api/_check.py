import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx import rules
from msctx.api._common import Overrides, as_json, listed, rule_names
from msctx.config import Source, read_config
from msctx.config.loading import with_own_settings
from msctx.diagnostics import ConfigError, SetupError, Severity, UsageError
from msctx.job import Job
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress


@dataclass(frozen=True)
class FixedFile:
    path: str
    mistakes: int
    before: bytes
    after: bytes


@dataclass(frozen=True)
class Checked:
    reports: tuple[rules.Report, ...]  # after the fixes
    fixed: tuple[FixedFile, ...] = ()  # with `diff`, those that would be
    unfixable: tuple[str, ...] = ()  # why a file, or one fix in it, was left alone

    @property
    def counts(self) -> Counter[Severity]:
        return Counter(diagnostic.severity for report in self.reports for diagnostic in report.diagnostics)

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.reports)

    def to_dict(self) -> dict[str, Any]:
        return as_json({"files": [_entry(report) for report in self.reports]})


def check(
    files: Pathlike | Mapping[str, Any] | Iterable[Pathlike] = (),
    *,
    script: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    device: str | None = None,
    mindspore: str | None = None,
    mindformers: str | None = None,
    ignore: Iterable[str] = (),
    register_paths: Iterable[Pathlike] = (),
    fix: bool = False,
    unsafe_fixes: bool = False,
    diff: bool = False,
    resume: bool = False,
    progress: Progress = None,
) -> Checked:
    """Find the mistakes in configs: files, folders of YAML files, a dict, or a run_mindformer.py command's."""
    facts: dict[str, Any] = {"world_size": world_size, "mindspore": mindspore, "mindformers": mindformers}
    facts["register_paths"] = listed(register_paths)
    own: dict[str, Any] = {"ignore": rule_names(ignore), "device": device}
    edits = fix or unsafe_fixes or diff
    if edits and (script or overrides or resume or isinstance(files, Mapping)):
        raise UsageError("--fix and --diff edit files as they are: name the FILE, with no --set, --resume or script")
    messenger = Messenger(progress)

    def report(source: Source) -> rules.Report:
        if resume:
            with suppress(ConfigError):  # which the plain check reports
                job = rules.whole_job(with_own_settings(read_config(source, overrides), **own), **facts)
                return _as_resumed(job, messenger)
        return rules.check(source, overrides=overrides, **facts, **own)

    if isinstance(files, Mapping):
        return Checked((report(files),))
    names = listed(files)
    if len(names) > 1 if script else not names:
        raise UsageError("name FILES, or write `-- run_mindformer.py --config FILE ...`")
    if script:
        from msctx.rules.target import read_target

        try:
            target = read_target(next(iter(names), None), script, {}, messenger)
        except ConfigError as error:
            return Checked((rules.Report(error.diagnostics[0].origin.path or script[0], error.diagnostics),))
        facts["register_paths"] += target.sources
        return Checked((report(target.config),))
    paths = [path for name in names for path in _expand(name)]
    messenger.status("checking")
    outcomes = list(_fix(paths, facts, own, unsafe=unsafe_fixes, write=not diff)) if edits else []
    reports = tuple(map(report, paths))
    fixed = tuple(each for each in outcomes if isinstance(each, FixedFile))
    return Checked(reports, fixed, tuple(each for each in outcomes if isinstance(each, str)))


def _as_resumed(job: Job, messenger: Messenger) -> rules.Report:
    from msctx.run.resume.preview import as_if_resumed

    with as_if_resumed(job, messenger, resume=True) as resumed:
        return rules.check_job(resumed)


def _fix(
    paths: list[str], facts: dict[str, Any], own: dict[str, Any], *, unsafe: bool, write: bool
) -> Iterator[FixedFile | str]:
    from msctx.rules.fixing import bases_among, mend
    from msctx.system.files import write_bytes

    bases = bases_among(paths)
    for path in paths:
        try:
            mended = mend(rules.whole_job(with_own_settings(read_config(path), **own), **facts), unsafe=unsafe)
            yield from mended.refusals
            if mended.data and path in bases:
                yield f"{path} is left as it is, because {bases[path]} is built on it"
            elif mended.data:
                before = Path(path).read_bytes()
                if write:
                    write_bytes(path, mended.data)
                yield FixedFile(path, len(mended.fixed), before, mended.data)
        except (ConfigError, SetupError) as error:
            if isinstance(error, SetupError) or not write:  # the report says why a file cannot be read
                yield str(error)


def _expand(name: str) -> list[str]:
    """A folder that cannot be listed stays in the result, so that it is reported as unreadable."""
    if not os.path.isdir(name):
        return [name]
    found: list[str] = []
    for folder, _, files in os.walk(name, onerror=lambda error: found.append(error.filename)):
        found.extend(str(Path(folder, file)) for file in files if file.lower().endswith((".yaml", ".yml")))
    if not found:
        raise UsageError(f"{name} holds no YAML file")
    return sorted(found)


def _entry(report: rules.Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "mindformers": report.mindformers,
        "suited": report.suited,
        "diagnostics": [diagnostic.to_json() for diagnostic in report.diagnostics],
        "not_checked": [vars(skipped) for skipped in report.not_checked],
    }
