from collections.abc import Iterable, Sequence
from functools import partial
from math import inf

from msctx.api._common import Overrides, own_errors, require_counts, rule_names
from msctx.config import Source
from msctx.diagnostics import UsageError
from msctx.run.launch import launcher
from msctx.run.launch.checked import USAGE, Prove, has_config
from msctx.run.launch.launcher import LaunchResult
from msctx.run.launch.msrun import OWN_FLAGS
from msctx.run.launch.options import GRACE_SECONDS, HostOptions, JobOptions, WatchOptions
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

__all__ = ["LaunchResult", "launch"]


@own_errors()
def launch(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    msrun_flags: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    ignore: Iterable[str] = (),
    register_path: Pathlike | None = None,
    nodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    rank_table: Pathlike | None = None,
    log_dir: Pathlike | None = None,
    timeout: int = 600,
    hang_timeout: float | None = None,
    tail: int | None = None,
    skip_host_checks: bool = False,
    keep_builder: bool = False,
    prove: bool = False,
    resume: bool = False,
    start_over: bool = False,
    max_restarts: int = 0,
    grace: float = GRACE_SECONDS,
    dry_run: bool = False,
    progress: Progress = None,
) -> LaunchResult:
    """Check a config, then run `script` on its cluster through msrun; without a script, MindFormers' trainer.

    A job that fails is a result, not an error.
    """
    require_counts(world_size=world_size, nodes=nodes, master_port=master_port, timeout=timeout)
    require_counts(0, node_rank=node_rank, tail=tail, max_restarts=max_restarts)
    if resume and start_over:
        raise UsageError("--resume goes on from the saves, and --start-over moves them aside; give only one")
    job = JobOptions(
        file=file,
        script=script,
        overrides=overrides,
        world_size=world_size,
        ignore=rule_names(ignore),
        register_path=register_path,
        keep_builder=keep_builder,
        resume=resume or max_restarts > 0,
        start_over=start_over,
    )
    hosts = HostOptions(nodes, node_rank, master_addr, master_port, rank_table, log_dir, timeout, skip_host_checks)
    watching = WatchOptions(msrun_flags, hang_timeout, tail, max_restarts, grace)
    _refuse_wrong_usage(job, watching, prove=prove)
    messenger = Messenger(progress)
    proof = _prover(job, messenger) if prove else None
    return launcher.launch(job, hosts, watching, messenger, prove=proof, dry_run=dry_run)


def _refuse_wrong_usage(job: JobOptions, watching: WatchOptions, *, prove: bool) -> None:
    if not isinstance(watching.grace, int | float) or not 0 <= watching.grace < inf:
        raise UsageError(f"grace is {watching.grace!r}; expected a number of seconds")
    for flag in watching.msrun_flags:
        name = flag.partition("=")[0]
        if name in OWN_FLAGS:
            raise UsageError(f"msctx sets {name} itself: {OWN_FLAGS[name]}")
    if isinstance(job.script, str) or not (has_config(job) or (job.script and job.world_size)):
        raise UsageError(USAGE)
    if (job.overrides or job.ignore or job.start_over or prove) and not has_config(job):
        raise UsageError("--set, --ignore, --start-over and --prove need a FILE")


def _prover(options: JobOptions, messenger: Messenger) -> Prove:
    from msctx.rehearsal.command import prove_launch

    return partial(prove_launch, options=options, messenger=messenger)
