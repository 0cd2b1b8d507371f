"""Runs one attempt of a launch to its end, and says how it ended."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil

from msctx.host.cpulist import format_list
from msctx.run.launch.ending import FailureReport, Outcome
from msctx.run.launch.events import Events, Rank
from msctx.run.launch.hangs import HangWatch
from msctx.run.launch.msrun import Launch
from msctx.run.launch.peers import Peers
from msctx.run.launch.rank_wrapper import CHANNEL_VARIABLE
from msctx.run.launch.wind_down import WindDown
from msctx.run.logs.diagnosis import record_cause
from msctx.run.logs.live import LiveFindings
from msctx.run.logs.reader import Log, last_lines, last_words, without_noise
from msctx.run.logs.stacks import Stack, take_stacks
from msctx.runtime.stopping import GATE_VARIABLE, StopGate
from msctx.system.messages import Messenger
from msctx.system.processes import describe_status, ending_descendants, is_running, scripts_under, send

_POLL_SECONDS = 0.05
_ECHO_SECONDS = 0.2  # in which an earlier failure may still be recorded
_REGISTERED = re.compile(r"The new node: (\d+)\(role: MS_WORKER\).* is registered successfully")
_CLUSTER_IS_UP = "Cluster is successfully initialized"
EMERGENCY_SECONDS = 600  # for the survivors to save, under MindSpore's fault tolerance


def supervise(launch: Launch, peers: Peers | None, signals: Sequence[signal.Signals], messenger: Messenger) -> Outcome:
    """Every process of the job is gone when this returns. `signals` grows with those that this process gets."""
    with ExitStack() as stack:
        watch = _Watch(launch, peers, signals, messenger, stack)
        with ending_descendants(_patience(launch)):
            outcome = watch.until_the_end()
            if stop := watch.stop_signal():  # also where the ranks got it before we did
                outcome = watch.wind_down(stop)
            elif not outcome.scripts_finished:
                outcome = outcome.with_stacks(watch.take_stacks())
            if outcome.cause:
                record_cause(launch.ending, outcome.cause)
            if peers and not outcome.scripts_finished:
                peers.announce("\n".join([outcome.headline, *outcome.details[-4:], *outcome.stacks[:4]]))
            watch.end_scheduler()
        if outcome.scripts_finished or stop:
            watch.show_output(final=True)
    return replace(outcome, is_complete=watch.events.is_complete)


def _patience(launch: Launch) -> float:
    """The seconds between SIGTERM and SIGKILL, once the job has failed."""
    if launch.fault_tolerance.is_on:
        return EMERGENCY_SECONDS
    return 0 if launch.restarts < launch.max_restarts else 2


class _Watch:
    def __init__(
        self,
        launch: Launch,
        peers: Peers | None,
        signals: Sequence[signal.Signals],
        messenger: Messenger,
        stack: ExitStack,
    ) -> None:
        self.launch = launch
        self.cluster = launch.cluster
        self.peers = peers
        self.signals = signals
        self.messenger = messenger
        self.ranks = self.cluster.ranks_of(self.cluster.node_rank)
        self.events = stack.enter_context(closing(Events(launch.events)))
        self.gate_path = f"{self.events.channel}.gate"
        self.gate = stack.enter_context(closing(StopGate(self.gate_path)))
        self.logs = {rank: stack.enter_context(closing(Log(launch.log(rank)))) for rank in (*self.ranks, None)}
        self.joined: set[int] = set()  # known only beside the scheduler
        self.is_up = False
        self.started = time.monotonic()
        self.failure_report = FailureReport(launch, self.events, self.logs)
        self.hangs = None
        if launch.hang_timeout:
            self.hangs = stack.enter_context(closing(HangWatch(launch, self.events, self.take_stacks)))
        self.first_failure: float | None = None
        self.findings = LiveFindings(launch.job, self.ranks)

    def stop_signal(self) -> signal.Signals | None:
        """The first that this launch, one of its ranks, or another host has got."""
        if self.signals:
            return self.signals[0]
        return self.events.signal or (self.peers.stopped_by if self.peers else None)

    def until_the_end(self) -> Outcome:
        msrun = self._start_msrun()
        while not self.stop_signal():
            if outcome := self._ending(msrun) or self._abandoned_barrier(self.peers) or self._news_of_other_hosts():
                return outcome
            if self.hangs and self.hangs.has_hung(self.peers, is_forming=self._is_forming(self.hangs)):
                return self._explain_hang(self.hangs)
            self.show_output()
            time.sleep(_POLL_SECONDS)
        return Outcome(1)

    def wind_down(self, stop: signal.Signals) -> Outcome:
        self._look()
        wrappers = [pid for rank, pid in self.events.wrappers.items() if rank is not None]
        scripts = [script for pid in wrappers for script in scripts_under(pid)]

        def is_busy() -> bool:
            self.show_output()
            return self._is_winding_down(scripts)

        place = "another host"
        if self.signals or self.events.signal:
            place = self.cluster.name_of(self.cluster.node_rank) if self.cluster.nodes > 1 else "this host"
        wind_down = WindDown(self.launch, scripts, self.gate, self.peers, self.signals)
        return wind_down.run(stop, place, is_busy, self.messenger)

    def _news_of_other_hosts(self) -> Outcome | None:
        if not self.peers or self.peers.stopped_by:
            return None
        if failure := self.peers.failure():
            headline, *lines = failure.split("\n")
            return Outcome(1, headline, tuple(lines))
        node = self.peers.lost_node()
        if node is None or self.launch.fault_tolerance.is_on:
            return None
        return Outcome(os.EX_TEMPFAIL, f"the launch on {self.cluster.name_of(node)} is gone, and so are its ranks")

    def end_scheduler(self) -> None:
        """The scheduler ignores SIGTERM. Under MindSpore's fault tolerance the ranks have had their time by now."""
        if pid := self.events.wrappers.get(None):
            send(signal.SIGKILL, scripts_under(pid))

    def _is_winding_down(self, scripts: Sequence[psutil.Process]) -> bool:
        """Where our ranks have ended well, those of other hosts may still need our scheduler."""
        if any(is_running(each.pid) for each in scripts):
            return True
        self._look()
        return self.events.finished >= set(self.ranks) and not self._awaited() <= self.events.statuses.keys()

    def take_stacks(self) -> dict[int, Stack]:
        living = {rank: pid for rank, pid in self.events.wrappers.items() if rank not in self.events.statuses}
        return take_stacks(self.launch.folder, {rank: pid for rank, pid in living.items() if rank is not None})

    def show_output(self, *, final: bool = False) -> None:
        lines = self.logs[self.launch.shown_rank].new_lines(final=final)
        if not self.is_up and any(_CLUSTER_IS_UP in line for line in lines):
            self.is_up = True
            if not self.cluster.hosts_scheduler:
                self.messenger.note("joined the cluster")
        for line in without_noise(lines):
            self.messenger.output(line)
        for rank in self.ranks:
            self.findings.read(
                rank, lines if rank == self.launch.shown_rank else self.logs[rank].new_lines(final=final)
            )
        for finding in self.findings.new():
            place = "" if finding.rank is None else f"rank {finding.rank}: "
            self.messenger.note(f"warning[{finding.code}]: {place}{finding}")

    def _start_msrun(self) -> "subprocess.Popen[bytes]":
        environ = {
            **self.launch.environ,
            **self.launch.variables(self.launch.environ),
            CHANNEL_VARIABLE: self.events.channel,
        }
        if not self.launch.fault_tolerance.is_on:  # which stops the ranks in its own way
            environ[GATE_VARIABLE] = self.gate_path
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
        has_failed = bool(set(self._failures()) - self.events.finished)
        if self._leaves_it_to_mindspore(msrun, has_failed=has_failed):
            return None
        if has_failed:
            time.sleep(_ECHO_SECONDS)
            self._look()
            return self._explain_failure()
        if ranks_that_left := self._ranks_that_left():
            return self.failure_report.left_early(
                ranks_that_left[0], "without joining the cluster, for which the others wait"
            )
        if self._awaited() <= self.events.statuses.keys():
            return replace(self._explain_failure() if self._failures() else Outcome(0), scripts_finished=True)
        if msrun.returncode or (nothing_runs and not self._all_have_started()):
            log = self.launch.msrun_log
            headline = f"msrun {describe_status(msrun.returncode)} before every rank had started"
            return Outcome(1, headline, tuple(last_words(last_lines(log))), str(log), code="exit-status")
        return None

    def _leaves_it_to_mindspore(self, msrun: "subprocess.Popen[bytes]", *, has_failed: bool) -> bool:
        """Under its fault tolerance the survivors save and then end, and an msrun that stays restarts the ranks."""
        if not has_failed or not self.launch.fault_tolerance.is_on:
            self.first_failure = None
            return False
        if self.first_failure is None:
            self.first_failure = time.monotonic()
            self.messenger.note("a rank has failed; under MS_ENABLE_TFT the others get time to save, or to restart")
        if self.launch.fault_tolerance.restarts_ranks and msrun.poll() is None:
            return True
        has_survivors = not set(self.ranks) <= self.events.statuses.keys()
        return has_survivors and time.monotonic() - self.first_failure < EMERGENCY_SECONDS

    def _is_forming(self, hangs: HangWatch) -> bool:
        """On one host, once some ranks have joined, those that are not in `init` are late for a reason of their own.

        One that is in it may need many attempts: on a busy CPU, MindSpore often drops a connection that was good.
        """
        is_up = (
            self.is_up
            or len(self.joined) == self.cluster.workers
            or (not self.launch.communicates and self._all_have_started())
        )
        if is_up or time.monotonic() - self.started >= self.launch.timeout:
            return False
        return self.cluster.nodes > 1 or not self.joined or hangs.all_wait_in_init()

    def _abandoned_barrier(self, peers: Peers | None) -> Outcome | None:
        first_to_leave = self.events.first_to_leave()
        if peers:
            first_to_leave = peers.first_to_leave(first_to_leave)
        if (
            first_to_leave is None or self.launch.fault_tolerance.restarts_ranks
        ):  # a restarted rank counts its barriers anew
            return None
        barriers, leaver = first_to_leave
        waiting = [rank for rank, entered in self.events.barriers.items() if entered > barriers]
        if not waiting:
            return None
        return self.failure_report.left_early(
            leaver, f"while rank {format_list(waiting)} waited for it in a barrier or a collective"
        )

    def _all_have_started(self) -> bool:
        return self.events.wrappers.keys() >= set(self.ranks)

    def _awaited(self) -> set[Rank]:
        """The other hosts' ranks need the scheduler after ours have finished."""
        hosts_others = self.cluster.nodes > 1 and self.cluster.hosts_scheduler and self.launch.communicates
        return {*self.ranks, None} if hosts_others else set(self.ranks)

    def _look(self) -> None:
        self.events.update()
        if not self.cluster.hosts_scheduler:
            return
        matches = map(_REGISTERED.search, self.logs[None].new_lines())
        if new := {int(match[1]) for match in matches if match} - self.joined:
            self.joined |= new
            self.messenger.note(f"{len(self.joined)} of {self.cluster.workers} ranks have joined")

    def _failures(self) -> list[Rank]:
        """Earliest first. A scheduler that gives up on ranks that have never asked for it is no failure of theirs."""
        needs_scheduler = self.launch.communicates and (bool(self.joined) or self.cluster.nodes > 1)
        failed = [rank for rank, status in self.events.statuses.items() if status]
        return [rank for rank in failed if rank is not None or needs_scheduler]

    def _ranks_that_left(self) -> list[int]:
        """The ranks that ended well but never joined a cluster that others wait in."""
        ended = [rank for rank in self.ranks if self.events.statuses.get(rank) == 0]
        if self.cluster.hosts_scheduler:
            is_forming = 0 < len(self.joined) < self.cluster.workers
            absent = [rank for rank in ended if is_forming and rank not in self.joined]
        else:
            absent = ended if self.launch.communicates and not self.is_up and _logs_warnings() else []
        return [rank for rank in absent if self.logs[rank].lacks(_CLUSTER_IS_UP)]

    def _explain_failure(self) -> Outcome:
        return self.failure_report.failure(self._failures(), self._absentees())

    def _explain_hang(self, hangs: HangWatch) -> Outcome:
        """MindSpore's time for joining starts after its import, so ours can end first."""
        if hangs.all_wait_in_init() and (absentees := self._absentees()):
            return self.failure_report.never_joined(absentees)
        return self.failure_report.hang(self.take_stacks())

    def _absentees(self) -> str | None:
        timed_out = time.monotonic() - self.started >= self.launch.timeout and not self.is_up
        return self.failure_report.absentees(self.joined) if timed_out else None


def _has_living_children() -> bool:
    return any(is_running(child.pid) for child in psutil.Process().children())


def _logs_warnings() -> bool:
    """MindSpore reports joining as a warning."""
    return os.environ.get("GLOG_v", "2") <= "2" and os.environ.get("GLOG_logtostderr", "1") == "1"  # noqa: SIM112
