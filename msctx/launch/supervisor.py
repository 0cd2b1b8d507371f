"""Runs a launch to its end, and says how it ended."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby

import psutil

from msctx.host.cpulist import format_list
from msctx.launch.msrun import Launch
from msctx.launch.peers import Peers
from msctx.launch.warden import LAUNCH_VARIABLE, SCRIPT_FINISHED, STARTED
from msctx.logs import last_words, without_noise
from msctx.processes import Interrupted, Tail, describe_status, owning_descendants

Echo = Callable[[str], None]

_POLL_SECONDS = 0.05
_ECHO_SECONDS = 0.2  # in which an earlier failure may still be recorded
_REGISTERED = re.compile(r"The new node: (\d+)\(role: MS_WORKER\).* is registered successfully")
_CLUSTER_IS_UP = "Cluster is successfully initialized"


@dataclass(frozen=True)
class Outcome:
    status: int
    headline: str = ""
    details: tuple[str, ...] = ()
    log: str = ""
    scripts_finished: bool = False


def supervise(launch: Launch, shown_rank: int, *, progress: Echo, output: Echo) -> Outcome:
    """Every process of the job is gone when this returns."""
    watch = _Watch(launch, shown_rank, progress, output)
    with closing(Peers(launch.cluster)) if launch.cluster.nodes > 1 else nullcontext() as peers:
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
    def __init__(self, launch: Launch, shown_rank: int, progress: Echo, output: Echo) -> None:
        self.launch, self.cluster = launch, launch.cluster
        self.progress, self.output = progress, output
        self.here = self.cluster.name_of(self.cluster.node_rank) if self.cluster.nodes > 1 else "this host"
        self.events, self.scheduler_log = Tail(launch.events), Tail(launch.log(None))
        self.shown_log = Tail(launch.log(shown_rank))
        self.wardens: dict[int | None, int] = {}  # pid by rank; the scheduler's rank is None
        self.ended: dict[int | None, tuple[float, int]] = {}  # time and status
        self.finished: set[int | None] = set()  # ranks with only their shutdown left
        self.joined: set[int] = set()
        self.is_up = False
        self.started = time.monotonic()

    def until_the_end(self, peers: Peers | None) -> Outcome:
        environ = os.environ | self.launch.variables(os.environ) | {LAUNCH_VARIABLE: str(os.getpid())}
        msrun_log = self.launch.folder / f"msrun_{self.cluster.node_rank}.log"
        with msrun_log.open("w") as log:
            msrun = subprocess.Popen(
                self.launch.command_line(),
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # The other hosts' ranks need the scheduler after ours have finished.
        awaited = {*self.cluster.ranks_of(self.cluster.node_rank), *([None] if self._hosts_others() else [])}
        while True:
            self._look()
            # MindSpore's shutdown can crash, and that must not stop a rank that is still saving.
            if set(self._failures()) - self.finished:
                time.sleep(_ECHO_SECONDS)
                self._look()
                return self._explain_failure()
            if awaited <= self.ended.keys():
                return replace(self._explain_failure() if self._failures() else Outcome(0), scripts_finished=True)
            if msrun.poll():
                details = tuple(last_words(msrun_log))
                return Outcome(1, f"msrun {describe_status(msrun.returncode)}", details, str(msrun_log))
            if peers and (news := peers.news()):
                headline, *lines = news.split("\n")
                return Outcome(1, headline, tuple(lines))
            self.show_output()
            time.sleep(_POLL_SECONDS)

    def show_output(self, *, final: bool = False) -> None:
        lines = self.shown_log.lines(final=final)
        if not self.is_up and any(_CLUSTER_IS_UP in line for line in lines):
            self.is_up = True
            if self.cluster.node_rank:
                self.progress("joined the cluster")
        for line in without_noise(lines):
            self.output(line)

    def _hosts_others(self) -> bool:
        return self.cluster.nodes > 1 and self.cluster.node_rank == 0 and self.launch.communicates

    def _look(self) -> None:
        vanished = [rank for rank, pid in self.wardens.items() if rank not in self.ended and not _is_running(pid)]
        for event in map(json.loads, self.events.lines()):
            if event["status"] == STARTED:
                self.wardens[event["rank"]] = event["pid"]
            elif event["status"] == SCRIPT_FINISHED:
                self.finished.add(event["rank"])
            else:
                self.ended.setdefault(event["rank"], (event["time"], event["status"]))
        for rank in vanished:
            self.ended.setdefault(rank, (time.time(), -9))
        if self.cluster.node_rank == 0:
            matches = map(_REGISTERED.search, self.scheduler_log.lines())
            if new := {int(match[1]) for match in matches if match} - self.joined:
                self.joined |= new
                self.progress(f"{len(self.joined)} of {self.cluster.workers} ranks have joined")

    def _failures(self) -> list[int | None]:
        """Earliest first."""
        failed = [rank for rank in sorted(self.ended, key=self.ended.__getitem__) if self.ended[rank][1]]
        return [rank for rank in failed if rank is not None or self.launch.communicates]

    def _explain_failure(self) -> Outcome:
        rank = self._failures()[0]
        (_, status), log = self.ended[rank], self.launch.log(rank)
        if time.monotonic() - self.started >= self.launch.timeout and (absent := self._absentees()):
            return Outcome(1, f"{absent} within {self.launch.timeout} s", (), str(log))
        who = "the scheduler" if rank is None else f"rank {rank}"
        where = f" on {self.here}" if self.cluster.nodes > 1 else ""
        when = "in its shutdown, after its script had finished" if rank in self.finished else "first"
        headline = f"{who}{where} failed {when}: it {describe_status(status)}"
        return Outcome(status if status > 0 else 128 - status, headline, tuple(last_words(log)), str(log))

    def _absentees(self) -> str | None:
        if self.cluster.node_rank:
            master = f"{self.cluster.name_of(0)}, port {self.cluster.master_port},"
            return None if self.is_up else f"the cluster at {master} did not form"
        missing = sorted(set(range(self.cluster.workers)) - self.joined)
        by_node = groupby(missing, key=lambda rank: rank // self.cluster.local_workers)
        parts = [f"{self.cluster.name_of(node)} with rank {format_list(ranks)}" for node, ranks in by_node]
        return f"{', '.join(parts)} never joined" if parts and self.launch.communicates else None


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
