"""After a signal: gives the ranks of all hosts time to save, and ends them."""

import signal
import time
from collections.abc import Callable, Sequence

import psutil

from msctx.run.launch.ending import Outcome
from msctx.run.launch.msrun import Launch
from msctx.run.launch.peers import Peers
from msctx.run.logs.first_cause import Cause
from msctx.runtime.stopping import StopGate
from msctx.system.messages import Messenger
from msctx.system.processes import is_running, send

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1  # ranks that end at once need no announcement
_STEPS = "steps"


class WindDown:
    """`signals` are those that this launch has got itself, and may grow."""

    def __init__(
        self,
        launch: Launch,
        scripts: Sequence[psutil.Process],
        gate: StopGate,
        peers: Peers | None,
        signals: Sequence[signal.Signals],
    ) -> None:
        self._launch = launch
        self._scripts = scripts
        self._gate = gate
        self._peers = peers
        self._signals = signals
        self._steps = gate.hold(launch.cluster.ranks_of(launch.cluster.node_rank))
        self._is_decided = not any(self._steps)  # then no MindFormers trainer waits for a last step

    def run(self, stop: signal.Signals, place: str, is_busy: Callable[[], bool], messenger: Messenger) -> Outcome:
        """A later Ctrl-C ends the waiting."""
        grace = self._launch.grace
        began = time.monotonic()
        self._ask_the_ranks(stop)
        has_said = False
        passed_on = 1
        while is_busy() and time.monotonic() < began + grace and signal.SIGINT not in self._signals[1:]:
            self._decide_the_last_step()
            if signal.SIGTERM in self._signals[passed_on:]:  # as at Slurm's time limit, after its warning
                self._pass_on(signal.SIGTERM)
            passed_on = max(len(self._signals), 1)
            if not has_said and time.monotonic() > began + _QUIET_SECONDS:
                has_said = True
                messenger.note(f"{stop.name}: the ranks get {grace:g} s to save; Ctrl-C ends them now")
            time.sleep(_POLL_SECONDS)
        running = [each for each in self._scripts if is_running(each.pid)]
        send(signal.SIGKILL, running)
        headline = f"{stop.name} stopped the job early, on {place}"
        details = self._why_late() if running and time.monotonic() >= began + grace else ()
        return Outcome(128 + stop, headline, details, cause=Cause("stopped", headline), stopped_by=stop)

    def _ask_the_ranks(self, stop: signal.Signals) -> None:
        if self._peers:
            self._peers.stop(stop)
            self._peers.post(_STEPS, [min(self._steps), max(self._steps)])
        self._pass_on(signal.SIGUSR1 if stop == signal.SIGUSR1 else signal.SIGTERM)

    def _pass_on(self, number: signal.Signals) -> None:
        """MindFormers' ranks hear it from the gate, so that no signal interrupts a collective."""
        if not any(self._steps):
            send(number, self._scripts)

    def _decide_the_last_step(self) -> None:
        if self._is_decided:
            return
        steps = self._steps
        if self._peers:
            posts = self._peers.posts(_STEPS)
            if not self._peers.are_all(posts):
                return
            steps = [step for pair in posts.values() for step in pair]
        self._is_decided = True
        if all(steps):
            self._gate.stop_after(max(steps) + 1)
        else:  # a rank is still in its first step, so there is nothing to save
            send(signal.SIGKILL, self._scripts)

    def _why_late(self) -> tuple[str, str]:
        advice = "raise --grace, so that they can finish their step and save"
        if not any(self._steps):
            advice = "if they save, raise --grace; OnRequestExit stops them only under MS_ENABLE_GRACEFUL_EXIT=1"
        return f"its ranks had not ended after {self._launch.grace:g} s", advice
