import os
import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from msctx.api._common import Overrides, as_json, require_counts, rule_names
from msctx.api._resume import Resumed, as_if_resumed, resumed
from msctx.config import Source
from msctx.diagnostics import ConfigError, Diagnostic, SetupError, UsageError
from msctx.dialects.script import script_command
from msctx.host.rank_table import IncompleteTable, RankTable, inherited_table, read_rank_table
from msctx.host.versions import mindspore_release
from msctx.job import Job, communicates
from msctx.rules.target import Target, checked, job_of, read_target
from msctx.run.launch import prepare
from msctx.run.launch.cluster import Cluster, make_cluster, resolved, with_usable_address
from msctx.run.launch.ending import Outcome
from msctx.run.launch.msrun import GRACE_SECONDS, OWN_FLAGS, Launch, scheduler_command
from msctx.run.launch.preflight import Needs
from msctx.run.launch.prepare import retry_until
from msctx.run.launch.restarts import Attempt, run_attempts
from msctx.run.launch.schedulers import Allocation, detect_allocation
from msctx.run.launch.size import unimplied_size, with_node_count
from msctx.schema.options import OWN_SECTIONS
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress
from msctx.system.processes import owning_descendants


@dataclass(frozen=True)
class Launched:
    launch: Launch | None  # None: this pod ran only MindSpore's scheduler
    outcome: Outcome | None = None  # None in a dry run
    is_scheduler_only: bool = False
    resume: Resumed | None = None  # of the first attempt
    attempts: tuple[Attempt, ...] = ()

    @property
    def status(self) -> int:
        return self.outcome.status if self.outcome else 0

    @property
    def command(self) -> list[str]:
        return self.launch.command_line() if self.launch and not self.is_scheduler_only else scheduler_command()

    def to_dict(self) -> dict[str, Any]:
        if (run := self.launch) is None:
            return {"command": self.command}
        names = ("scheduler", "nodes", "node_rank", "master_addr", "master_port", "workers", "local_workers")
        place = {name: getattr(run.cluster, name) for name in names}
        place |= {"local_workers": 0} if self.is_scheduler_only else {}
        resume = self.resume and vars(self.resume)
        return as_json({"command": self.command, "environment": run.variables(run.environ), **place, "resume": resume})


def launch(
    file: Source | None = None,
    *,
    script: Sequence[str],
    msrun_flags: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    ignore: Iterable[str] = (),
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
    max_restarts: int = 0,
    grace: float = GRACE_SECONDS,
    dry_run: bool = False,
    progress: Progress = None,
) -> Launched:
    """Check a config, then run `script` on its cluster through msrun. A job that fails is a result, not an error."""
    require_counts(world_size=world_size, nodes=nodes, master_port=master_port, timeout=timeout)
    require_counts(0, node_rank=node_rank, tail=tail, max_restarts=max_restarts)
    has_config = file is not None or bool(script_command(script))
    _refuse_wrong_usage(script, msrun_flags, grace, has_size=has_config or bool(world_size))
    if (overrides or ignore or prove) and not has_config:
        raise UsageError("--set, --ignore and --prove need a FILE")
    messenger, allocation, deadline = Messenger(progress), detect_allocation(os.environ), time.monotonic() + timeout
    if allocation.is_scheduler_only and not dry_run:
        return _run_only_the_scheduler(timeout, messenger)

    target = read_target(file, script, overrides, messenger, runs=True) if has_config else None
    table, is_resolved = _table(rank_table, target, deadline, messenger), file is not None or bool(overrides)
    resumes = resume or max_restarts > 0
    written, job = None, None
    if target:
        size = world_size or allocation.workers or unimplied_size(target.config, table, allocation, nodes)
        written = job_of(target, size, rule_names(ignore), mindspore=mindspore_release(), on_its_host=not dry_run)
        may_go_unchecked = bool(world_size) and not is_resolved and not resumes
        with as_if_resumed(written, messenger, resume=resumes) as as_resumed:
            job = _checked(as_resumed, messenger, may_go_unchecked=may_go_unchecked)
            if prove:
                _prove(job, target, script, rule_names(ignore), messenger)
    workers = job.world_size if job else world_size or 1
    table = prepare.table_for(workers, table, messenger.warn)

    hosts = {"nodes": nodes, "node_rank": node_rank, "master_addr": master_addr, "master_port": master_port}
    cluster = _cluster(workers, table, with_node_count(allocation, job, workers), hosts, messenger)
    environ = prepare.environment_for_ranks(allocation)
    if not skip_host_checks and not allocation.is_scheduler_only:
        prepare.refuse_unfit_host(
            Needs(job, workers, cluster.local_workers, table), environ, messenger.warn, dry_run=dry_run
        )
    if not dry_run:
        cluster = _reachable(cluster, deadline, messenger, checks=not skip_host_checks)
    shown_rank = _shown_rank(cluster, tail)

    files = {"log_dir": Path(log_dir) if log_dir else None, "table": table, "dry_run": dry_run}
    options: dict[str, Any] = {"flags": msrun_flags, "timeout": timeout, "environ": environ, **files}
    options |= {
        "keeps_builder": keep_builder,
        "hang_timeout": hang_timeout,
        "grace": grace,
        "max_restarts": max_restarts,
    }
    bare = prepare.prepare(job, cluster, script, **options)

    def attempt(restarts: int) -> tuple[Launch, Resumed | None]:
        to_run, save = job, None
        if written and resumes:
            to_run, save = resumed(written, messenger if restarts else Messenger(None), starts=not dry_run)
        run = prepare.restarted(bare, restarts) if restarts else bare
        command = target.command if target and (is_resolved or save) else None
        return prepare.with_config(run, to_run, command, dry_run=dry_run), save

    first, save = attempt(0)
    if dry_run:
        return Launched(first, None, allocation.is_scheduler_only, save)
    _say_what_starts(first, messenger)
    attempts = run_attempts(first, lambda restarts: attempt(restarts)[0], shown_rank, messenger.note, messenger.output)
    return Launched(first, attempts[-1].outcome, resume=save, attempts=tuple(attempts))


def _refuse_wrong_usage(script: Sequence[str], msrun_flags: Sequence[str], grace: object, *, has_size: bool) -> None:
    if not isinstance(grace, int | float) or not 0 <= grace < inf:
        raise UsageError(f"grace is {grace!r}; expected a number of seconds")
    for name in (flag.partition("=")[0] for flag in msrun_flags):
        if name in OWN_FLAGS:
            raise UsageError(f"msctx sets {name} itself: {OWN_FLAGS[name]}")
    if not script or isinstance(script, str) or not has_size:
        raise UsageError("write it as: msctx launch FILE -- SCRIPT [ARG]...")


def _run_only_the_scheduler(timeout: int, messenger: Messenger) -> Launched:
    messenger.note("this pod has no devices, so it runs only MindSpore's scheduler")
    environ = {"MS_TOPO_TIMEOUT": str(timeout), **os.environ}
    with owning_descendants():
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(scheduler_command(), env=environ, errors="replace", **pipes) as scheduler:
            for line in scheduler.stdout or ():
                messenger.output(line.rstrip("\n"))
    return Launched(None, Outcome(scheduler.returncode % 256, "the scheduler failed"), is_scheduler_only=True)


def _table(path: Pathlike | None, target: Target | None, deadline: float, messenger: Messenger) -> RankTable | None:
    if path:
        return retry_until(partial(read_rank_table, os.fspath(path)), IncompleteTable, deadline, messenger.note)
    if target and not communicates(target.config):
        return None
    read = partial(retry_until, partial(inherited_table, os.environ), IncompleteTable, deadline, messenger.note)
    return prepare.usable_inherited_table(read, messenger.warn)


def _checked(job: Job, messenger: Messenger, *, may_go_unchecked: bool) -> Job | None:
    """None where only msctx refuses the script's own config, which MindFormers takes."""
    try:
        return checked(job, messenger)
    except ConfigError as error:
        if not may_go_unchecked or not all(map(_only_we_refuse, error.diagnostics)):
            raise
        for diagnostic in error.diagnostics:
            messenger.warn(replace(diagnostic, severity="warning"))
        messenger.warn("MindFormers takes this config, so the job starts with its own build_context")
        return None


def _prove(job: Job | None, target: Target, script: Sequence[str], ignore: Sequence[str], messenger: Messenger) -> None:
    """Only run_mindformer.py is run in the rehearsal. Another script may do anything before it builds its trainer."""
    from msctx.api._rehearse import run_rehearsal

    if not job or not job.task.is_whole:
        raise UsageError("--prove needs a whole MindFormers config; for a script of your own, use `msctx rehearse`")
    options: dict[str, Any] = {"script": script if target.command else (), "command": target.command}
    (result,) = run_rehearsal(job, messenger, build_only=True, ignored=(*job.config.ignored, *ignore), **options)
    if not result.passed:
        lines = [
            "the job fails in a rehearsal, so it was not started:",
            result.error,
            result.help,
            f"log: {result.log}",
        ]
        raise SetupError("\n".join(filter(None, lines)))
    for warning in result.warnings:
        messenger.warn(warning)
    unproven = f"; unproven: {', '.join(result.made_up)}" if result.made_up else ""
    messenger.note(f"the trainer builds this job{unproven}")


def _only_we_refuse(error: Diagnostic) -> bool:
    section = error.key.partition(".")[0]
    if error.code == "unknown-key":
        return section not in ("parallel", "parallel_config")
    return error.code == "duplicate-key" or (error.code == "bad-value" and section not in OWN_SECTIONS)


def _cluster(
    workers: int, table: RankTable | None, allocation: Allocation, flags: dict[str, Any], messenger: Messenger
) -> Cluster:
    cluster = make_cluster(workers, table, allocation, **flags)
    if allocation.warning and cluster.nodes == 1 and not flags["nodes"]:
        messenger.warn(allocation.warning)
    if flags["master_port"] not in (None, cluster.master_port):
        messenger.note(f"port {flags['master_port']} is in use: taking {cluster.master_port}")
    return cluster


def _reachable(cluster: Cluster, deadline: float, messenger: Messenger, *, checks: bool) -> Cluster:
    retry_until(
        partial(resolved, cluster.master_addr), SetupError, deadline if cluster.scheduler else 0, messenger.note
    )
    return with_usable_address(cluster) if checks else cluster


def _shown_rank(cluster: Cluster, tail: int | None) -> int:
    ranks = cluster.ranks_of(cluster.node_rank)
    if tail is not None and tail not in ranks:
        raise UsageError(f"--tail is {tail}, but this host has ranks {ranks[0]} to {ranks[-1]}")
    return ranks[0] if tail is None else tail


def _say_what_starts(run: Launch, messenger: Messenger) -> None:
    cluster = run.cluster
    if cluster.scheduler:
        messenger.note(cluster.place)
    ranks = f"{cluster.local_workers} of {cluster.workers:,} rank{'s' * (cluster.workers > 1)}"
    messenger.note(f"starting {ranks}; logs are in {run.folder}")
