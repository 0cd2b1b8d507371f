"""The save from which a config itself says that it resumes."""

import os
from dataclasses import dataclass
from pathlib import Path

from msctx.job import Job
from msctx.run.resume.saves import RankSave, Save


@dataclass(frozen=True)
class NamedSave:
    root: Path  # the folder of `rank_N` or `iteration_N` folders
    name: str | None  # None: the last one there

    @classmethod
    def of(cls, job: Job) -> "NamedSave | None":
        checkpoints = job.checkpoints
        load = checkpoints.load.if_known()
        if not (job.task.is_whole and checkpoints.resumes and load):
            return None
        path = Path(os.path.abspath(load))
        if path.parent.name.startswith("rank_"):
            return cls(path.parents[1], path.name)
        if path.name.startswith("iteration_") or path.is_file():
            return cls(path.parent, path.name)
        name = checkpoints.resume.if_known()
        return cls(path, name if isinstance(name, str) else None)

    def is_in(self, folder: Path) -> bool:
        return os.path.realpath(self.root) == os.path.realpath(folder)

    def matches(self, save: Save) -> bool:
        """MindFormers takes the name of any rank's file, with or without its ending."""
        paths = save.files.values() if isinstance(save, RankSave) else [save.path]
        return any(self.name in (path.name, path.stem) for path in paths)

    def __str__(self) -> str:
        return str(self.root / (self.name or ""))
