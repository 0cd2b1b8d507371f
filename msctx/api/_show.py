from collections.abc import Iterable, Sequence

from msctx.api._common import Overrides, own_errors, require_counts, rule_names
from msctx.config import Source
from msctx.rules.target import checked, job_of, read_target
from msctx.run.resume.preview import as_if_resumed
from msctx.runtime.plan.show import ShowResult, show_rank
from msctx.system.messages import Messenger, Progress

__all__ = ["ShowResult", "show"]


@own_errors()
def show(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    rank: int = 0,
    overrides: Overrides = None,
    world_size: int | None = None,
    ignore: Iterable[str] = (),
    resume: bool = False,
    progress: Progress = None,
) -> ShowResult:
    """What `build_context` will do on one rank."""
    require_counts(world_size=world_size)
    require_counts(0, rank=rank)
    messenger = Messenger(progress)
    job = job_of(read_target(file, script, overrides, messenger), world_size, rule_names(ignore))
    with as_if_resumed(job, messenger, resume=resume) as job:
        return show_rank(checked(job, messenger), rank)
