"""Where a job keeps its record and its saves, and how they are moved aside."""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.job import Job
from msctx.runtime.plan.values import output_folder
from msctx.system.headers import STATE_INDEX

RECORD = "msctx_run.json"

TRACKER = "latest_checkpointed_iteration.txt"  # MindFormers' note of the last `iteration_N` that it finished
ADAPTER_MANIFEST = "mindformers_adapter_config.json"

_EARLIER = "earlier"
_IN_SAVE_FOLDER = ("rank_*", "iteration_*", TRACKER, ADAPTER_MANIFEST)
_BESIDE_SAVE_FOLDER = ("checkpoint_network", "checkpoint_trainable")
_IN_OUTPUT = ("strategy", "health_ckpts.json")
_DEEPEST_STATE = 3


@dataclass(frozen=True)
class JobFolder:
    path: Path  # holds the record
    output: Path  # `output_dir`
    saves: Path  # holds the `rank_N` or `iteration_N` folders

    @classmethod
    def of(cls, job: Job) -> "JobFolder":
        output = Path(output_folder(job, job.environ))
        named = job.checkpoints.saving.folder if job.task.is_whole else ""
        saves = Path(os.path.abspath(os.path.expanduser(named))) if named else output / "checkpoint"
        if job.config.is_pynative_file and not job.task.output_dir.given:  # such a file names only its save folder
            return cls(saves.parent if saves.name == "checkpoint" else saves, output, saves)
        return cls(output, output, saves)

    @property
    def record(self) -> Path:
        return self.path / RECORD

    @property
    def resume(self) -> Path:
        """Holds what the trainer needs beside a save: copies of strategies, and links to a save."""
        return self.path / "resume"

    @property
    def strategy(self) -> Path:
        return self.output / "strategy"

    def strategy_of(self, copy: str | None) -> Path:
        """A start's strategy files are copied before the next start replaces them."""
        return self.resume / copy if copy else self.strategy

    @property
    def to_hold(self) -> list[Path]:
        """The folders that no other launch may use meanwhile."""
        return [self.path] if self.saves.is_relative_to(self.path) else [self.path, self.saves]

    def refuse_if_unmounted(self) -> None:
        for path in (self.saves, *self.saves.parents, self.path, *self.path.parents):
            if os.path.islink(path) and not os.path.exists(path):
                raise SetupError(
                    f"{path} leads to {os.readlink(path)}, which is not there; mount that storage, or remove the link"
                )

    def all_that_was_saved(self) -> list[Path]:
        """The list includes the record, and the files that describe the saves."""
        paths = [path for pattern in _IN_SAVE_FOLDER for path in sorted(self.saves.glob(pattern))]
        paths += [self.saves.parent / name for name in _BESIDE_SAVE_FOLDER]
        paths += [self.output / name for name in _IN_OUTPUT]
        paths += [*_saved_states(self.output, _DEEPEST_STATE), self.resume, self.record]
        return [path for path in paths if os.path.lexists(path)]

    def move_aside(self, paths: Iterable[Path]) -> Path:
        """Moves them into a new folder that is laid out as this one, and returns it. Nothing is copied or deleted."""
        name = _unused_name(self.path / _EARLIER, self.saves / _EARLIER)
        aside = self.path / _EARLIER / name
        for path in paths:
            target = aside / self._place_of(path)
            try:
                if path.lstat().st_dev != self.path.stat().st_dev:  # the saves have a storage of their own
                    target = path.parent / _EARLIER / name / path.name
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
            except OSError as error:
                raise SetupError(f"cannot move {path} to {target}: {error.strerror}; move it yourself") from error
        return aside if aside.exists() else self.saves / _EARLIER / name

    def _place_of(self, path: Path) -> Path:
        if path.is_relative_to(self.path):
            return path.relative_to(self.path)
        return Path("checkpoint", path.name) if path.parent == self.saves else Path(path.name)


def _saved_states(folder: Path, depth: int) -> Iterator[Path]:
    """What `ctx.save_state` has written below a folder. A folder with a record of its own is another job's."""
    if (folder / STATE_INDEX).exists():
        yield folder / STATE_INDEX
        yield from sorted(folder.glob("rank_*-*.safetensors"))
    if not depth:
        return
    for inner in sorted(folder.glob("*/")):
        if inner.is_dir() and inner.name != _EARLIER and not (inner / RECORD).exists():
            yield from _saved_states(inner, depth - 1)


def _unused_name(*parents: Path) -> str:
    name = time.strftime("%Y%m%d-%H%M%S")
    while any((parent / name).exists() for parent in parents):
        name += "+"
    return name
