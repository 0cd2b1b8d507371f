from collections.abc import Iterable, Sequence

from msctx.api._common import Overrides, own_errors, require_counts, rule_names
from msctx.config import Source
from msctx.rules.target import checked, job_of, read_target
from msctx.run.launch.doctor import DoctorResult, examine_host
from msctx.system.messages import Messenger, Progress

__all__ = ["DoctorResult", "doctor"]


@own_errors()
def doctor(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    nodes: int | None = None,
    ignore: Iterable[str] = (),
    progress: Progress = None,
) -> DoctorResult:
    """Check this host. With a config, also that it has the job's devices and files."""
    require_counts(nodes=nodes, world_size=world_size)
    messenger = Messenger(progress)
    job = None
    if file is not None or script:
        target = read_target(file, script, overrides, messenger)
        job = checked(job_of(target, world_size, rule_names(ignore), on_its_host=True), messenger)
    elif overrides or ignore:
        messenger.warn("--set and --ignore have no effect without a FILE")
    return examine_host(job, nodes)
