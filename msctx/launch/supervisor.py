"""Runs a launch to its end, and says how it ended."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby

import psutil

from msctx.host.cpulist import format_list
from msctx.launch.events import Events, Rank
from msctx.launch.msrun import Launch
from msctx.launch.peers import Peers
from msctx.launch.warden import CHANNEL_VARIABLE
from msctx.logs import Log, last_lines, last_words, without_noise
from msctx.processes import Interrupted, describe_status, is_running, owning_descendants

Echo = Callable[[str], None]

_POLL_SECONDS = 0.05
_ECHO_SECONDS = 0.2  # in which an earlier failure may still be recorded
_REGISTERED = re.compile(r"The new node: (\d+)\(role: MS_WORKER\).* is registered successfully")
_CLUSTER_IS_UP = "Cluster is successfully initialized"
_CLUSTER_DID_NOT_FORM = re.compile("Failed to initialize distributed job cluster|could not join a dynamic cluster")
_WAITED_IN_VAIN = re.compile(
    r"Failed to wait for receiving|Launch kernel failed.*(AllReduce|AllGather|Broadcast)|EI0002"
)


@dataclass(frozen=True)
class Outcome:
    status: int
    headline: str = ""
    details: tuple[str, ...] = ()
    log: str = ""
    scripts_finished: bool = False


def supervise(launch: Launch, shown_rank: int, *, progress: Echo, output: Echo) -> Outcome:
    """Every process of the job is gone when this returns."""
    with ExitStack() as stack:
        watch = _Watch(launch, shown_rank, progress, output, stack)
        peers = stack.enter_context(closing(Peers(launch.cluster))) if launch.cluster.nodes > 1 else None
        try:
            with owning_descendants():
                outcome = watch.until_the_end(peers)
                if peers and not outcome.scripts_finished:
                    peers.announce("\n".join([outcome.headline, *outcome.details[-4:]]))
        except Interrupted as stop:
            outcome = Outcome(128 + stop.signal, f"{stop.signal.name} stopped the job on {watch.here}")
            if peers:
                peers.announce(outcome.headline)
        if outcome.scripts_finished:
            watch.show_output(final=True)
    return outcome


class _Watch:
    def __init__(self, launch: Launch, shown_rank: int, progress: Echo, output: Echo, stack: ExitStack) -> None:
        self.launch, self.cluster = launch, launch.cluster
        self.shown_rank, self.progress, self.output = shown_rank, progress, output
        self.here = self.cluster.name_of(self.cluster.node_rank) if self.cluster.nodes > 1 else "this host"
        self.ranks = self.cluster.ranks_of(self.cluster.node_rank)
        self.events = stack.enter_context(closing(Events(launch.events)))
        self.logs = {rank: stack.enter_context(closing(Log(launch.log(rank)))) for rank in (*self.ranks, None)}
        self.joined: set[int] = set()  # known only beside the scheduler
        self.is_up = False
        self.started = time.monotonic()

    def until_the_end(self, peers: Peers | None) -> Outcome:
        msrun = self._start_msrun()
        while True:
            outcome = self._ending(msrun) or self._abandoned_barrier(peers)
            if outcome:
                return outcome
            if peers and (news := peers.news()):
                headline, *lines = news.split("\n")
                return Outcome(1, headline, tuple(lines))
            self.show_output()
            time.sleep(_POLL_SECONDS)

    def show_output(self, *, final: bool = False) -> None:
        lines = self.logs[self.shown_rank].new_lines(final=final)
        if not self.is_up and any(_CLUSTER_IS_UP in line for line in lines):
            self.is_up = True
            if self.cluster.node_rank:
                self.progress("joined the cluster")
        for line in without_noise(lines):
            self.output(line)

    def _start_msrun(self) -> "subprocess.Popen[bytes]":
        environ = os.environ | self.launch.variables(os.environ) | {CHANNEL_VARIABLE: self.events.channel}
        with self.launch.msrun_log.open("w") as log:
            return subprocess.Popen(
                self.launch.command_line(),
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _ending(self, msrun: "subprocess.Popen[bytes]") -> Outcome | None:
        nothing_runs = msrun.poll() is not None and not self._all_have_started() and not _has_living_children()
        self._look()
        # MindSpore's shutdown can crash, and that must not stop a rank that is still saving.
        if set(self._failures()) - self.events.finished:
            time.sleep(_ECHO_SECONDS)
            self._look()
            return self._explain_failure()
        if deserters := self._deserters():
            return self._left_early(deserters[0], "without joining the cluster, for which the others wait")
        if self._awaited() <= self.events.statuses.keys():
            return replace(self._explain_failure() if self._failures() else Outcome(0), scripts_finished=True)
        if msrun.returncode or (nothing_runs and not self._all_have_started()):
            log = self.launch.msrun_log
            headline = f"msrun {describe_status(msrun.returncode)} before every rank had started"
            return Outcome(1, headline, tuple(last_words(last_lines(log))), str(log))
        return None

    def _abandoned_barrier(self, peers: Peers | None) -> Outcome | None:
        first_to_leave = self.events.first_to_leave()
        if peers:
            first_to_leave = peers.first_to_leave(first_to_leave)
        if first_to_leave is None:
            return None
        barriers, leaver = first_to_leave
        waiting = [rank for rank, entered in self.events.barriers.items() if entered > barriers]
        if not waiting:
            return None
        return self._left_early(leaver, f"while rank {format_list(waiting)} waited for it in a barrier")

    def _all_have_started(self) -> bool:
        return self.events.wardens.keys() >= set(self.ranks)

    def _awaited(self) -> set[Rank]:
        """The other hosts' ranks need the scheduler after ours have finished."""
        hosts_others = self.cluster.nodes > 1 and self.cluster.node_rank == 0 and self.launch.communicates
        return {*self.ranks, None} if hosts_others else set(self.ranks)

    def _look(self) -> None:
        self.events.update()
        if self.cluster.node_rank:
            return
        matches = map(_REGISTERED.search, self.logs[None].new_lines())
        if new := {int(match[1]) for match in matches if match} - self.joined:
            self.joined |= new
            self.progress(f"{len(self.joined)} of {self.cluster.workers} ranks have joined")

    def _failures(self) -> list[Rank]:
        """Earliest first. A scheduler that gives up on ranks that have never asked for it is no failure of theirs."""
        needs_scheduler = self.launch.communicates and (bool(self.joined) or self.cluster.nodes > 1)
        failed = [rank for rank, status in self.events.statuses.items() if status]
        return [rank for rank in failed if rank is not None or needs_scheduler]

    def _deserters(self) -> list[int]:
        """The ranks that ended well but never joined a cluster that others wait in."""
        ended = [rank for rank in self.ranks if self.events.statuses.get(rank) == 0]
        if self.cluster.node_rank == 0:
            is_forming = 0 < len(self.joined) < self.cluster.workers
            absent = [rank for rank in ended if is_forming and rank not in self.joined]
        else:
            absent = ended if self.launch.communicates and not self.is_up and _logs_warnings() else []
        return [rank for rank in absent if self.logs[rank].lacks(_CLUSTER_IS_UP)]

    def _explain_failure(self) -> Outcome:
        rank = self._failures()[0]
        status, log = self.events.statuses[rank], self.logs[rank]
        lines = log.last_lines()
        text = "\n".join(lines[-200:])
        timed_out = time.monotonic() - self.started >= self.launch.timeout
        if timed_out and (rank is None or _CLUSTER_DID_NOT_FORM.search(text)) and (absent := self._absentees()):
            return Outcome(1, f"{absent} within {self.launch.timeout} s", (), str(log.path))
        gone = [other for other in self.ranks if other in self.events.finished and other != rank]
        if gone and _WAITED_IN_VAIN.search(text):
            return self._left_early(gone[0], f"while rank {rank} waited for it in a collective")
        when = "in its shutdown, after its script had finished" if rank in self.events.finished else "first"
        headline = f"{self._name(rank)} failed {when}: it {describe_status(status)}"
        return Outcome(status if status > 0 else 128 - status, headline, tuple(last_words(lines)), str(log.path))

    def _left_early(self, rank: int, circumstance: str) -> Outcome:
        headline = f"{self._name(rank)} left early: its script ended {circumstance}"
        if log := self.logs.get(rank):
            return Outcome(1, headline, tuple(last_words(log.last_lines())), str(log.path))
        return Outcome(1, headline)

    def _name(self, rank: Rank) -> str:
        who = "the scheduler" if rank is None else f"rank {rank}"
        if self.cluster.nodes == 1:
            return who
        return f"{who} on {self.cluster.name_of((rank or 0) // self.cluster.local_workers)}"

    def _absentees(self) -> str | None:
        if self.cluster.node_rank:
            return f"the cluster at {self.cluster.name_of(0)}, port {self.cluster.master_port}, did not form"
        missing = sorted(set(range(self.cluster.workers)) - self.joined)
        by_node = groupby(missing, key=lambda rank: rank // self.cluster.local_workers)
        parts = [f"{self.cluster.name_of(node)} with rank {format_list(ranks)}" for node, ranks in by_node]
        return f"{', '.join(parts)} never joined" if parts else None


def _has_living_children() -> bool:
    return any(is_running(child.pid) for child in psutil.Process().children())


def _logs_warnings() -> bool:
    """MindSpore reports joining as a warning."""
    return os.environ.get("GLOG_v", "2") <= "2" and os.environ.get("GLOG_logtostderr", "1") == "1"  # noqa: SIM112
