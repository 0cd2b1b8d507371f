"""Holds the job's folder for a launch, and decides how each attempt begins. Node 0 does that for all hosts."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import time
from typing import Any

from msctx.diagnostics import MsctxError, SetupError
from msctx.host.cpulist import format_list
from msctx.job import Job
from msctx.run import starts
from msctx.run.folder import JobFolder
from msctx.run.launch import sharing
from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.ending import Outcome
from msctx.run.launch.peers import Peers
from msctx.run.record import Ending
from msctx.run.resume.choice import Choice, StartMode, choose
from msctx.run.resume.preview import say
from msctx.system.lock import FolderLock
from msctx.system.messages import Messenger

_ADVICE = "wait for that launch to end, or give this job a folder of its own"
_MARK = "mark"
_SEEN = "seen"
_BEGINNING = "beginning"


@dataclass(frozen=True)
class Resumed:
    """The save that a start goes on from."""

    checkpoint: str
    step: int
    set: Mapping[str, Any]  # by dotted key
    finished: bool = False  # nothing is left to train


@dataclass(frozen=True)
class Beginning:
    """How an attempt begins, on every host."""

    edits: Mapping[str, Any] = field(default_factory=dict)  # of the config, by dotted key
    resumed: Resumed | None = None

    @classmethod
    def of(cls, job: Job, choice: Choice) -> "Beginning":
        edits = job.edits(choice.loading.changes | choice.loading.batch_changes)
        save = choice.save
        return cls(edits, Resumed(str(save.path), save.step, edits, choice.is_finished) if save else None)

    @property
    def is_finished(self) -> bool:
        return bool(self.resumed and self.resumed.finished)


class FolderKeeper:
    def __init__(
        self, job: Job, cluster: HostGroup, peers: Peers | None, patience: float, messenger: Messenger
    ) -> None:
        """`patience` is how many seconds a host waits for another."""
        self._job = job
        self._folder = JobFolder.of(job)
        self._node = cluster.node_rank
        self._decides = cluster.node_rank == 0
        self._peers = peers
        self._patience = patience
        self._messenger = messenger
        self._choice: Choice | None = None
        self._keeps_a_record = self._decides and (job.task.is_whole or _is_writable(self._folder.path))
        self.shared_folders = tuple(sharing.folders_of(job))

    def take(self, mode: StartMode, stack: ExitStack, *, resumes: bool) -> None:
        """Hold the folder until the stack closes, and learn what the hosts share."""
        folders = self._folder.to_hold if self._keeps_a_record else ()
        try:
            for folder in folders:
                stack.enter_context(closing(FolderLock(folder, _ADVICE)))
        except SetupError as error:
            self._refuse_for_all(_MARK, error)
            raise
        if not self._peers:
            return
        blind_nodes = self._blind_nodes(self._peers)
        self.shared_folders = tuple(folder for folder, nodes in blind_nodes.items() if not nodes)
        for folder, nodes in blind_nodes.items():
            if nodes:
                sharing.refuse_if_needed(self._job, folder, f"node {format_list(nodes)}", resumes=resumes)
        has_its_own_saves = self._node in list(blind_nodes.values())[-1]
        if has_its_own_saves and mode is StartMode.START_OVER:
            starts.make_room(self._job, choose(self._job, mode, self._folder.resume), self._messenger)

    def decide(self, mode: StartMode, *, speaks: bool) -> Beginning:
        if not self._decides:
            told = self._hear_from_node_0(_BEGINNING)
            return Beginning(told["edits"], told["resumed"] and Resumed(**told["resumed"]))
        try:
            self._choice = choose(self._job, mode, self._folder.resume)
            if speaks:
                say(self._choice, self._messenger)
            if not self._choice.is_finished:
                starts.make_room(self._job, self._choice, self._messenger)
                self._choice.loading.make_folders()
        except MsctxError as error:
            self._refuse_for_all(_BEGINNING, error)
            raise
        beginning = Beginning.of(self._job, self._choice)
        if self._peers:
            self._peers.post(_BEGINNING, asdict(beginning))
        return beginning

    def record_start(self, logs: Path) -> None:
        if self._keeps_a_record and self._choice:
            starts.begin(self._job, self._choice, logs)

    def record_end(self, outcome: Outcome) -> None:
        if self._keeps_a_record:
            ending = Ending(time(), outcome.status, outcome.summary, outcome.is_complete)
            starts.end(self._job, ending, self._messenger)

    def _blind_nodes(self, peers: Peers) -> dict[Path, list[int]]:
        """Maps each folder to the nodes that do not see the file which node 0 puts there."""
        folders = sharing.folders_of(self._job)
        with sharing.marking(folders if self._decides else ()) as name:
            if self._decides:
                peers.post(_MARK, {"name": name})
                seen = [True] * len(folders)
            else:
                seen = sharing.sees_mark(folders, self._hear_from_node_0(_MARK)["name"])
            peers.post(_SEEN, seen)
            answers = peers.wait_for(_SEEN, peers.are_all, self._patience)
        if not peers.are_all(answers):
            raise SetupError(peers.failure() or "another host's launch has gone before the job could start")
        return {
            folder: [node for node, seen in sorted(answers.items()) if seen[index : index + 1] != [True]]
            for index, folder in enumerate(folders)
        }

    def _hear_from_node_0(self, topic: str) -> dict[str, Any]:
        assert self._peers
        told = self._peers.wait_for(topic, lambda posts: 0 in posts, self._patience).get(0)
        if told is None:
            raise SetupError(self._peers.failure() or "node 0's launch has gone before the job could start")
        if "refusal" in told:
            raise SetupError(f"on node 0: {told['refusal']}")
        return dict(told)

    def _refuse_for_all(self, topic: str, error: MsctxError) -> None:
        if self._peers:
            self._peers.post(topic, {"refusal": str(error)})


def _is_writable(folder: Path) -> bool:
    """A script of the user's own may run in a folder where nothing can be saved, or lost."""
    return os.access(next(path for path in (folder, *folder.parents) if os.path.exists(path)), os.W_OK)
