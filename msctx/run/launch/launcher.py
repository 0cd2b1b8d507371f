"""The steps of a launch: check the job, find the cluster, meet the other hosts, take the folder, and run."""

import os
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from msctx.config.writing import snapshot
from msctx.diagnostics import MsctxError, SetupError, UsageError
from msctx.dialects import communicates
from msctx.host.rank_table import IncompleteTable, RankTable, inherited_table, read_rank_table
from msctx.host.versions import mindspore_release
from msctx.job import Job
from msctx.rules.target import Target, job_of
from msctx.run.folder import JobFolder
from msctx.run.launch import preflight, prepare, sharing
from msctx.run.launch.checked import (
    CheckedJob,
    Prove,
    check,
    command_for,
    has_config,
    has_folder,
    refuse_without_trainer,
    target_of,
)
from msctx.run.launch.cluster import HostGroup, make_cluster, resolved, with_usable_address
from msctx.run.launch.ending import Outcome, absent_ranks
from msctx.run.launch.keeper import Beginning, FolderKeeper, Resumed
from msctx.run.launch.msrun import Launch, log_folder, msrun_program, scheduler_command
from msctx.run.launch.options import HostOptions, JobOptions, WatchOptions
from msctx.run.launch.peers import Peers, open_hub
from msctx.run.launch.restarts import Attempt, run_attempts
from msctx.run.launch.schedulers import Allocation, detect_allocation
from msctx.run.launch.size import unimplied_size, with_node_count
from msctx.run.logs.folders import restart_folder
from msctx.run.resume.choice import StartMode, choose
from msctx.system.files import as_json, keep_private, write_text
from msctx.system.messages import Messenger
from msctx.system.processes import owning_descendants


@dataclass(frozen=True)
class LaunchResult:
    """How each attempt ended. After a dry run it holds only the command."""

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
        if self.is_scheduler_only:
            place["local_workers"] = 0
        resume = asdict(self.resume) if self.resume else None
        return as_json({"command": self.command, "environment": run.variables(run.environ), **place, "resume": resume})


class JobLauncher:
    """Making one checks everything that can be checked without writing or starting anything."""

    def __init__(
        self,
        options: JobOptions,
        hosts: HostOptions,
        watching: WatchOptions,
        messenger: Messenger,
        *,
        prove: Prove | None = None,
        dry_run: bool = False,
    ) -> None:
        self._options = options
        self._hosts = hosts
        self._watching = watching
        self._messenger = messenger
        self._dry_run = dry_run
        self._deadline = time.monotonic() + hosts.timeout
        self._allocation = detect_allocation(os.environ)
        self._environ = prepare.environment_for_ranks(self._allocation)
        target = target_of(options, messenger) if has_config(options) else None
        self._table = self._read_table(target)
        self._checked = self._check(target, prove) if target else None
        self._cluster = self._find_cluster()
        self._refuse_what_cannot_start()

    def preview(self) -> LaunchResult:
        """The first attempt, as far as it is known before the hosts have met."""
        beginning = Beginning()
        launch = self._first_launch(create=False)
        if self._checked and (job := self._job_with_a_folder):
            beginning = Beginning.of(job, choose(job, self._checked.mode, JobFolder.of(job).resume))
            if self._cluster.nodes == 1:
                launch = replace(launch, shared_folders=tuple(sharing.folders_of(job)))
        launch = self._with_command(launch, beginning)
        return LaunchResult(launch, None, self._allocation.is_scheduler_only, beginning.resumed)

    def run(self) -> LaunchResult:
        with ExitStack() as stack:
            peers = None
            if self._cluster.nodes > 1 or self._cluster.scheduler_is_apart:
                peers = stack.enter_context(closing(Peers(self._cluster)))
                if failure := self._meet(peers):
                    return LaunchResult(self._first_launch(create=False), failure)
            try:
                return self._run_attempts(peers, stack)
            except MsctxError as error:
                if peers:
                    peers.announce(f"{self._cluster.name_of(self._cluster.node_rank)} cannot start: {error}")
                raise

    def _run_attempts(self, peers: Peers | None, stack: ExitStack) -> LaunchResult:
        keeper = self._take_folder(peers, stack)
        mode = self._checked.mode if self._checked else StartMode.FRESH
        beginning = keeper.decide(mode, speaks=False) if keeper else Beginning()
        if beginning.is_finished:
            return LaunchResult(self._first_launch(create=False), Outcome(0), resume=beginning.resumed)
        first = self._started(self._first_launch(create=True), beginning, keeper)

        def restart(restarts: int) -> Launch | None:
            later = keeper.decide(StartMode.RESUME, speaks=True) if keeper else Beginning()
            return None if later.is_finished else self._started(_restarted(first, restarts), later, keeper)

        self._say_what_starts(first)
        on_end = keeper.record_end if keeper else lambda _: None
        attempts = run_attempts(first, restart, on_end, peers, self._messenger)
        return LaunchResult(first, attempts[-1].outcome, resume=beginning.resumed, attempts=tuple(attempts))

    @property
    def _job(self) -> Job | None:
        return self._checked.as_started if self._checked else None

    @property
    def _job_with_a_folder(self) -> Job | None:
        if self._checked and self._options.keeps_a_record and has_folder(self._checked.written):
            return self._checked.written
        return None

    def _read_table(self, target: Target | None) -> RankTable | None:
        waiting = partial(
            prepare.retry_until, waits_for=IncompleteTable, deadline=self._deadline, say=self._messenger.note
        )
        if self._hosts.rank_table:
            return waiting(partial(read_rank_table, os.fspath(self._hosts.rank_table)))
        if target and not communicates(target.config):
            return None
        inherited = partial(inherited_table, os.environ)
        return prepare.usable_inherited_table(lambda: waiting(inherited), self._messenger.warn)

    def _check(self, target: Target, prove: Prove | None) -> CheckedJob:
        size = self._options.world_size or self._allocation.workers
        size = size or unimplied_size(target.config, self._table, self._allocation, self._hosts.nodes)
        ignore = self._options.ignore
        written = job_of(target, size, ignore, mindspore=mindspore_release(), on_its_host=not self._dry_run)
        return check(written, target, self._options, prove, self._messenger)

    def _find_cluster(self) -> HostGroup:
        hosts = self._hosts
        workers = self._job.world_size if self._job else self._options.world_size or 1
        self._table = prepare.table_for(workers, self._table, self._messenger.warn)
        allocation = with_node_count(self._allocation, self._job, workers)
        cluster = make_cluster(
            workers,
            self._table,
            allocation,
            nodes=hosts.nodes,
            node_rank=hosts.node_rank,
            master_addr=hosts.master_addr,
            master_port=hosts.master_port,
        )
        if allocation.warning and cluster.nodes == 1 and not hosts.nodes:
            self._messenger.warn(allocation.warning)
        if hosts.master_port not in (None, cluster.master_port):
            self._messenger.note(f"port {hosts.master_port} is in use: taking {cluster.master_port}")
        return cluster

    def _refuse_what_cannot_start(self) -> None:
        cluster = self._cluster
        checks_host = not self._hosts.skip_host_checks
        if checks_host and not self._allocation.is_scheduler_only:
            needs = preflight.Needs(self._job, cluster.workers, cluster.local_workers, self._table)
            prepare.refuse_unfit_host(needs, self._environ, self._messenger.warn, dry_run=self._dry_run)
        if not self._dry_run:
            deadline = self._deadline if cluster.scheduler else 0
            prepare.retry_until(partial(resolved, cluster.master_addr), SetupError, deadline, self._messenger.note)
            self._cluster = with_usable_address(cluster) if checks_host else cluster
        ranks = cluster.ranks_of(cluster.node_rank)
        if self._watching.tail is not None and self._watching.tail not in ranks:
            raise UsageError(f"--tail is {self._watching.tail}, but this host has ranks {ranks[0]} to {ranks[-1]}")
        command_for(self._options, None, Path(), is_changed=False)  # refuses a missing script
        msrun_program()  # refuses an install without MindSpore
        if self._checked and not self._options.script and not self._dry_run:
            refuse_without_trainer(self._checked.written)

    def _meet(self, peers: Peers) -> Outcome | None:
        """Returns None once every host has come."""
        cluster = self._cluster
        self._messenger.status("waiting for the other hosts")
        if not (absent := peers.meet(time.monotonic() + self._hosts.timeout)):
            return None
        present = [rank for node in range(cluster.nodes) if node not in absent for rank in cluster.ranks_of(node)]
        headline = f"{absent_ranks(cluster, present or None)} within {self._hosts.timeout} s"
        return Outcome(os.EX_TEMPFAIL if self._watching.max_restarts else 1, headline, code="missing-ranks")

    def _take_folder(self, peers: Peers | None, stack: ExitStack) -> FolderKeeper | None:
        if not (self._checked and (job := self._job_with_a_folder)):
            return None
        mode = self._checked.mode
        keeper = FolderKeeper(job, self._cluster, peers, self._hosts.timeout, self._messenger)
        keeper.take(mode, stack, resumes=mode is StartMode.RESUME or self._watching.max_restarts > 0)
        return keeper

    def _first_launch(self, *, create: bool) -> Launch:
        """Its command is added with each attempt's config."""
        job = self._job
        cluster = self._cluster
        table = self._table
        owner = self._job_with_a_folder or job
        output = JobFolder.of(owner).output if owner else Path("output").absolute()
        chosen = Path(self._hosts.log_dir) if self._hosts.log_dir else None
        folder = log_folder(cluster, str(output), chosen, create=create)
        if create and owner and not chosen:
            keep_private(folder, owner.config.files)  # MindFormers prints the config into its logs
        tail = self._watching.tail
        register_path = self._options.register_path
        return Launch(
            cluster,
            command=(),
            folder=folder,
            timeout=self._hosts.timeout,
            rank_table=os.path.abspath(table.path) if table and table.is_hccls else None,
            flags=tuple(self._watching.msrun_flags),
            has_config=job is not None,
            communicates=job.parallelism.enabled.value if job else cluster.workers > 1,
            keeps_builder=self._options.keep_builder,
            environ=self._environ,
            device=preflight.lone_device(job, self._environ) if cluster.workers == 1 else None,
            hang_timeout=self._watching.hang_timeout,
            grace=self._watching.grace,
            max_restarts=self._watching.max_restarts,
            shown_rank=cluster.ranks_of(cluster.node_rank)[0] if tail is None else tail,
            register_path=os.path.abspath(register_path) if register_path else None,
            job=owner,
        )

    def _with_command(self, launch: Launch, beginning: Beginning) -> Launch:
        target = self._checked.target if self._checked else None
        return replace(
            launch, command=command_for(self._options, target, launch.config, is_changed=bool(beginning.edits))
        )

    def _started(self, launch: Launch, beginning: Beginning, keeper: FolderKeeper | None) -> Launch:
        """Write the resolved config among the logs, and the start into the record."""
        if self._checked and self._job:
            config = self._checked.written.with_values(beginning.edits).config
            write_text(launch.config, snapshot(config), copy_of=config.files)
        if keeper:
            keeper.record_start(launch.folder)
            launch = replace(launch, shared_folders=keeper.shared_folders)
        return self._with_command(launch, beginning)

    def _say_what_starts(self, launch: Launch) -> None:
        cluster = launch.cluster
        if cluster.scheduler:
            self._messenger.note(cluster.place)
        ranks = "rank" if cluster.workers == 1 else "ranks"
        self._messenger.note(
            f"starting {cluster.local_workers} of {cluster.workers:,} {ranks}; logs are in {launch.folder}"
        )


def _restarted(first: Launch, restarts: int) -> Launch:
    """Its logs go to a folder inside the first attempt's."""
    folder = restart_folder(first.folder, restarts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write logs to {folder}: {error.strerror}") from error
    return replace(first, folder=folder, restarts=restarts)


def launch(
    options: JobOptions,
    hosts: HostOptions,
    watching: WatchOptions,
    messenger: Messenger,
    *,
    prove: Prove | None = None,
    dry_run: bool = False,
) -> LaunchResult:
    allocation = detect_allocation(os.environ)
    if allocation.is_scheduler_only and not dry_run:
        return LaunchResult(None, _run_only_the_scheduler(allocation, hosts.timeout, messenger), is_scheduler_only=True)
    launcher = JobLauncher(options, hosts, watching, messenger, prove=prove, dry_run=dry_run)
    return launcher.preview() if dry_run else launcher.run()


def _run_only_the_scheduler(allocation: Allocation, timeout: int, messenger: Messenger) -> Outcome:
    """The other pods' launches meet here first."""
    messenger.note("this pod has no devices, so it runs only MindSpore's scheduler")
    if allocation.refusal or not (allocation.master_addr and allocation.master_port):
        raise SetupError(allocation.refusal or "MS_SCHED_HOST is not set, so the other pods cannot find this one")
    with closing(open_hub(allocation.master_addr, allocation.master_port)) as hub, owning_descendants():
        if not hub.all_have_come.wait(timeout):
            return Outcome(1, f"not every pod came within {timeout} s", code="missing-ranks")
        scheduler = subprocess.Popen(
            scheduler_command(),
            env={"MS_TOPO_TIMEOUT": str(timeout), **os.environ},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        with scheduler:
            for line in scheduler.stdout or ():
                messenger.output(line.rstrip("\n"))
    return Outcome(scheduler.returncode % 256, "the scheduler failed")
