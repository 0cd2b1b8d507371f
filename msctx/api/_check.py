from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msctx.api._common import Overrides, listed, own_errors, rule_names
from msctx.diagnostics import UsageError
from msctx.rules import CheckOptions, check_job
from msctx.rules.checking import CheckResult, FixOptions, Judge, check_config, check_files, check_script
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["CheckResult", "check"]


@own_errors()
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
) -> CheckResult:
    """Find the mistakes in configs: files, folders of YAML files, a dict, or a run_mindformer.py command's."""
    options = CheckOptions(
        overrides, world_size, mindspore, mindformers, device, rule_names(ignore), listed(register_paths)
    )
    fixing = FixOptions(unsafe=unsafe_fixes, writes=not diff) if fix or unsafe_fixes or diff else None
    if fixing and (script or overrides or resume or isinstance(files, Mapping)):
        raise UsageError("--fix and --diff edit files as they are: name the FILE, with no --set, --resume or script")
    messenger = Messenger(progress)
    judge = _as_resumed(messenger) if resume else check_job
    if isinstance(files, Mapping):
        return check_config(files, options, judge)
    names = listed(files)
    if script and len(names) <= 1:
        return check_script(script, next(iter(names), None), options, judge, messenger)
    if script or not names:
        raise UsageError("name FILES, or write `-- run_mindformer.py --config FILE ...`")
    messenger.status("checking")
    return check_files(names, options, judge, fixing)


def _as_resumed(messenger: Messenger) -> Judge:
    from msctx.run.resume.preview import check_as_resumed

    return partial(check_as_resumed, messenger=messenger)
