from collections.abc import Iterable, Sequence

from msctx.api._common import Overrides, listed, own_errors, require_counts, rule_names
from msctx.config import Source
from msctx.diagnostics import UsageError
from msctx.rehearsal.command import JobChoice, RehearseResult, rehearse_target
from msctx.rehearsal.options import RehearsalOptions
from msctx.rules.target import read_target
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["RehearseResult", "rehearse"]


@own_errors()
def rehearse(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    ranks: Sequence[int] = (),
    memory: bool = False,
    quick: bool = False,
    build_only: bool = False,
    overrides: Overrides = None,
    world_size: int | None = None,
    device: str | None = None,
    ignore: Iterable[str] = (),
    no_check: bool = False,
    register_paths: Iterable[Pathlike] = (),
    keep_builder: bool = False,
    steps: int = 2,
    timeout: float = 3600,
    output: Pathlike | None = None,
    resume: bool = False,
    progress: Progress = None,
) -> RehearseResult:
    """Compile ranks of the job in MindSpore's dry run: with `script`, or else with MindFormers' trainer.

    With `build_only` it stops before the compile.
    """
    require_counts(steps=steps, world_size=world_size)
    if build_only and memory:
        raise UsageError("--build-only compiles nothing, so it plans no memory; give only one of the two")
    if quick and memory:
        raise UsageError("--quick removes layers, so the memory would be wrong; give only one of --quick and --memory")
    messenger = Messenger(progress)
    target = read_target(file, script, overrides, messenger, runs=True)
    choice = JobChoice(world_size, device, rule_names(ignore), no_check, listed(register_paths), resume, quick)
    options = RehearsalOptions(
        script=script,
        ranks=ranks,
        memory=memory,
        build_only=build_only,
        steps=steps,
        time_limit=timeout,
        keep_builder=keep_builder,
        output=output,
    )
    return rehearse_target(target, choice, options, messenger)
