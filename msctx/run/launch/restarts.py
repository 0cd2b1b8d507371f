"""Starts a job again after a cause that can pass."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from msctx.diagnostics import MsctxError
from msctx.run.launch.ending import Outcome
from msctx.run.launch.msrun import Launch
from msctx.run.launch.peers import Peers
from msctx.run.launch.supervisor import EMERGENCY_SECONDS, supervise
from msctx.run.logs.first_cause import without_numbers
from msctx.run.logs.progress import last_step
from msctx.run.logs.reader import Log
from msctx.run.logs.restarting import may_restart
from msctx.run.logs.signatures import SIGNATURES
from msctx.system.messages import Messenger
from msctx.system.processes import on_stop_signal

_AGREEMENT_SECONDS = 30


@dataclass(frozen=True)
class Attempt:
    launch: Launch
    outcome: Outcome
    step: int | None = None  # the last that a rank on this host has logged


def run_attempts(
    first: Launch,
    restart: Callable[[int], Launch | None],
    on_end: Callable[[Outcome], None],
    peers: Peers | None,
    messenger: Messenger,
) -> list[Attempt]:
    """The last attempt's outcome is the job's, and says why no other follows.

    `restart` prepares the next attempt, and gives None if nothing is left to train.
    """
    attempts: list[Attempt] = []
    signals: list[signal.Signals] = []
    launch: Launch | None = first
    holding = may_restart(first.folder, first.cluster.node_rank) if first.max_restarts else nullcontext()
    with on_stop_signal(signals.append), holding:
        while launch:
            outcome = supervise(launch, peers, signals, messenger)
            on_end(outcome)
            if not first.max_restarts or outcome.scripts_finished or outcome.stopped_by:
                return [*attempts, Attempt(launch, outcome)]
            attempts.append(Attempt(launch, outcome, _last_step(launch)))
            if final := _final_outcome(attempts, peers, signals):
                return _ending_with(attempts, final)
            messenger.note(f"{outcome.summary}; restart {len(attempts)} of {first.max_restarts}")
            try:
                launch = restart(len(attempts))
            except MsctxError as error:
                if peers:
                    peers.announce(f"node {first.cluster.node_rank} cannot restart: {error}")
                return _ending_with(attempts, _not_restarted(outcome, str(error)))
    return _ending_with(attempts, Outcome(0, scripts_finished=True, is_complete=True))


def _ending_with(attempts: list[Attempt], outcome: Outcome) -> list[Attempt]:
    return [*attempts[:-1], replace(attempts[-1], outcome=outcome)]


def _last_step(launch: Launch) -> int | None:
    steps = []
    for rank in launch.cluster.ranks_of(launch.cluster.node_rank):
        with Log(launch.log(rank)) as log:
            steps.append(last_step(log))
    return max((step.number for step in steps if step), default=None)


def _final_outcome(
    attempts: Sequence[Attempt], peers: Peers | None, signals: Sequence[signal.Signals]
) -> Outcome | None:
    """Returns None if every host restarts."""
    launch = attempts[-1].launch
    outcome = attempts[-1].outcome
    objection = f"{signals[0].name} has come" if signals else _objection(attempts)
    agreed: bool | None = None if launch.cluster.scheduler_is_apart else True
    if peers and agreed:
        seconds = _AGREEMENT_SECONDS + (EMERGENCY_SECONDS if launch.fault_tolerance.is_on else 0)
        agreed = peers.agree_to_restart(not objection, seconds, lambda: signals)
    if signals:
        return replace(_not_restarted(outcome, f"{signals[0].name} has come"), status=128 + signals[0])
    if objection:
        return _not_restarted(outcome, objection)
    if agreed is None:
        reason = f"not every host can be reached; status {os.EX_TEMPFAIL} asks the scheduler to try again"
        return replace(_not_restarted(outcome, reason), status=os.EX_TEMPFAIL)
    return None if agreed else _not_restarted(outcome, "another host saw a cause that will not pass")


def _objection(attempts: Sequence[Attempt]) -> str | None:
    *earlier, last = attempts
    if last.launch.fault_tolerance.restarts_ranks:
        return "MS_ENABLE_TFT leaves restarts to MindCluster"
    retry = SIGNATURES[last.outcome.code].retry if last.outcome.code else "always"  # the host that failed decides
    if retry == "never":
        return f"`{last.outcome.code}` would happen again"
    if retry == "once" and any(_repeats(last, each) for each in earlier):
        return "it has failed in the same way twice, with no progress between"
    if last.launch.restarts >= last.launch.max_restarts:
        return f"--max-restarts {last.launch.max_restarts} is used up"
    return None


def _repeats(later: Attempt, earlier: Attempt) -> bool:
    kinds = [(each.outcome.code, without_numbers(each.outcome.error)) for each in (later, earlier)]
    has_progressed = (later.step or 0) > (earlier.step or 0)
    return kinds[0] == kinds[1] and not has_progressed


def _not_restarted(outcome: Outcome, reason: str) -> Outcome:
    return replace(outcome, details=(*outcome.details, *f"not restarted: {reason}".splitlines()))
