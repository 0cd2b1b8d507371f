"""How a launch tells the end of its job. The verdict itself is the one that `msctx diagnose` gives."""

import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from msctx.host.cpulist import format_list
from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.events import Events, Rank
from msctx.run.launch.msrun import Launch
from msctx.run.logs import stacks as stack_views
from msctx.run.logs.failure import failure_of
from msctx.run.logs.first_cause import Cause, RankStatus, first_cause
from msctx.run.logs.reader import Log, last_words
from msctx.run.logs.stacks import Stack
from msctx.system.processes import describe_status


@dataclass(frozen=True)
class Outcome:
    status: int
    headline: str = ""
    details: tuple[str, ...] = ()
    log: str = ""
    scripts_finished: bool = False
    cause: Cause | None = None  # where the logs alone would not show it
    stacks: tuple[str, ...] = ()
    code: str = ""  # of the failure's signature; none where another host failed, or a signal stopped the job
    error: str = ""  # the line that shows it
    stopped_by: signal.Signals | None = None
    is_complete: bool = False  # MindFormers' trainer has taken its last step

    @property
    def summary(self) -> str:
        error = f" ({self.error[:200]})" if self.error and self.error not in self.headline else ""
        return self.headline + error if self.status else "ended well"

    def with_stacks(self, stacks: Mapping[int, Stack]) -> "Outcome":
        return replace(self, stacks=tuple(stack_views.describe(stacks)))


def absent_ranks(cluster: HostGroup, joined: Collection[int] | None) -> str | None:
    """`joined` is None where this host cannot know who has."""
    if joined is None:
        return f"the cluster at {cluster.name_of(0)}, port {cluster.master_port}, did not form"
    absent = sorted(set(range(cluster.workers)) - set(joined))
    by_node = groupby(absent, key=lambda rank: rank // cluster.local_workers)
    parts = [f"{cluster.name_of(node)} with rank {format_list(ranks)}" for node, ranks in by_node]
    return f"{', '.join(parts)} never joined" if parts else None


@dataclass(frozen=True)
class FailureReport:
    launch: Launch
    events: Events
    logs: Mapping[Rank, Log]

    def failure(self, failed: list[Rank], absentees: str | None) -> Outcome:
        """`failed` is earliest first. `absentees` is given once the time for joining is over."""
        rank_statuses = [self._rank_status(rank, order) for order, rank in enumerate(failed, 1)]
        own = [each for each in rank_statuses if each.evidence and each.evidence.signature.role != "echo"]
        rank = (own or rank_statuses)[0].rank
        status = self.events.statuses[rank]
        log = self.logs[rank]
        if absentees and (rank is None or not own):
            return self.never_joined(absentees, str(log.path))
        details = tuple(last_words(log.last_lines()))
        exit_status = status if status > 0 else 128 - status
        if not own and rank is not None:
            return self._only_waited(rank, Outcome(exit_status, "", details, str(log.path), code="silent-ranks"))
        when = "in its shutdown, after its script had finished" if rank in self.events.finished else "first"
        cause = first_cause(own)
        if cause and cause.failure:
            shown = "\n".join(details)
            details += tuple(line for line in cause.failure.details if line.partition(": ")[2][:100] not in shown)
        if cause and not (cause.failure and cause.failure.exception) and (reason := log.why_incomplete()):
            details += (reason,)
        if cause and cause.failure and cause.failure.signature.phrases:
            details += (f"help: {cause.help}",)
        headline = f"{self._name(rank)} failed {when}: it {describe_status(status)}"
        code, error = (cause.code, cause.failure.line) if cause and cause.failure else ("silent-ranks", "")
        return Outcome(exit_status, headline, details, str(log.path), code=code, error=error)

    def left_early(self, rank: int, circumstance: str) -> Outcome:
        headline = f"{self._name(rank)} left early: its script ended {circumstance}"
        outcome = Outcome(1, headline, cause=Cause("left-early", headline, rank), code="left-early")
        log = self.logs.get(rank)
        return replace(outcome, details=tuple(last_words(log.last_lines())), log=str(log.path)) if log else outcome

    def hang(self, stacks: Mapping[int, Stack]) -> Outcome:
        headline = f"no rank has made progress for {self.launch.hang_timeout:g} s"
        places = "; ".join(line for line in stack_views.describe(stacks) if not line.startswith(" "))
        rank = stack_views.odd_rank(stacks)
        cause = Cause("hang", f"{headline}: {places}" if places else headline, rank)
        return Outcome(1, headline, log=str(self.logs[rank].path) if rank is not None else "", cause=cause, code="hang")

    def never_joined(self, absentees: str, log: str = "") -> Outcome:
        headline = f"{absentees} within {self.launch.timeout} s"
        return Outcome(1, headline, (), log, cause=Cause("missing-ranks", headline), code="missing-ranks")

    def absentees(self, joined: set[int]) -> str | None:
        cluster = self.launch.cluster
        return absent_ranks(cluster, joined if cluster.hosts_scheduler else None)

    def _rank_status(self, rank: Rank, order: int) -> RankStatus:
        log = self.logs[rank]
        return RankStatus(rank, log.path, failure_of(log), self.events.statuses[rank], order)

    def _only_waited(self, rank: int, outcome: Outcome) -> Outcome:
        others = [other for other in self.logs if other is not None and other != rank]
        if gone := [other for other in others if other in self.events.finished]:
            return self.left_early(gone[0], f"while rank {rank} waited for it in a collective")
        running = [other for other in others if other not in self.events.statuses]
        suspect = f"rank {format_list(running)} was still running" if running else "no rank on this host shows why"
        return replace(outcome, headline=f"{self._name(rank)} only timed out waiting for another rank; {suspect}")

    def _name(self, rank: Rank) -> str:
        cluster = self.launch.cluster
        who = "the scheduler" if rank is None else f"rank {rank}"
        return who if cluster.nodes == 1 else f"{who} on {cluster.name_of((rank or 0) // cluster.local_workers)}"
