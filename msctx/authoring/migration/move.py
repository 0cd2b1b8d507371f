"""The keys of a config on their way into another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msctx.config import read_config
from msctx.config.tree import Tree, leaves, lookup, nested, thaw
from msctx.diagnostics import MsctxError
from msctx.dialects.keys.unread import unread_keys
from msctx.job import Job

_OFF = "it is off or empty, so nothing changes"


class Move:
    def __init__(self, job: Job, world_size: int) -> None:
        self.job = job
        self.world_size = world_size
        self.tree = job.config.to_dict()
        self.left = {key: value for key, value in leaves(self.tree) if value is not None}
        self._unread = {each.setting.key for each in unread_keys(job) if each.meaning}
        self.values: dict[str, Any] = {}  # of the new config
        self.dropped: dict[str, str] = {}  # with what that means for the training
        self.notes: list[str] = []  # what the user must do

    def take(self, key: str, default: Any = None) -> Any:
        """The value of a key or a section, which the caller then stands for."""
        self.left = {each: value for each, value in self.left.items() if not f"{each}.".startswith(f"{key}.")}
        value = thaw(lookup(self.tree, key)) if key and key not in self.dropped else None
        return thaw(default) if value is None else value

    def carry(self, old: str, new: str | None = None, default: Any = None) -> None:
        """`default` is the old dialect's, where the new one has another."""
        if (value := self.take(old, default)) is not None:
            self.values[new or old] = value

    def carry_section(self, old: str, new: str) -> None:
        """Carries what is left of it, as far as the old job has read it."""
        for key in [each for each in self.left if each.startswith(f"{old}.")]:
            if key in self._unread:
                self.drop(key, "nothing has read it, so nothing changes")
            else:
                self.carry(key, new + key.removeprefix(old))

    def drop(self, key: str, reason: str) -> None:
        for each in [each for each in self.left if f"{each}.".startswith(f"{key}.")]:
            self.dropped[each] = reason if self.left.pop(each) not in (False, "", "None", [], {}) else _OFF

    def finish(self, reasons: Mapping[str, str], otherwise: str) -> Job:
        """Drops what is left, each for the reason of its nearest section."""
        for key in sorted(reasons, key=len, reverse=True):
            self.drop(key, reasons[key])
        for key in list(self.left):
            self.drop(key, otherwise)
        tree: Tree = nested(self.values, onto={})
        return replace(self.job, ranks=self.world_size).with_config(read_config(tree))

    def split_batch(self, other_ranks: int) -> tuple[int, int, int]:
        """The data-parallel degree, and the size and the number of micro batches, that keep the global batch."""
        dp, left_over = divmod(self.world_size, other_ranks)
        batch = self.job.global_batch
        if left_over or batch % dp:
            raise MsctxError(
                f"a global batch of {batch} does not split over {self.world_size} ranks, of which {other_ranks} "
                f"work on "
                f"the same data; give a --world-size such as {other_ranks}"
            )
        size = max(each for each in range(1, self.job.micro_batch_size + 1) if batch // dp % each == 0)
        return dp, size, batch // dp // size
