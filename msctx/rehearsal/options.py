"""What is rehearsed, and how far."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msctx.dialects.script import ScriptCommand
from msctx.job import Job
from msctx.rehearsal.parts import Parts, parts_of
from msctx.system.files import Pathlike


@dataclass(frozen=True)
class RehearsalOptions:
    script: Sequence[str] = ()
    command: ScriptCommand | None = None  # `script`, where that is run_mindformer.py
    ranks: Sequence[int] = ()  # none: one of the first pipeline stage and one of the last
    memory: bool = False
    build_only: bool = False
    watches: Literal["memory", "operations"] | None = None  # in three steps of a PyNative script, which is then stopped
    steps: int = 2
    time_limit: float = 3600
    ignored: Sequence[str] = ()  # the codes of faults that do not fail it
    keep_builder: bool = False
    output: Pathlike | None = None  # the folder under which each rehearsal gets its own


@dataclass(frozen=True)
class Rehearsal:
    job: Job
    folder: Path
    options: RehearsalOptions
    whole_job: Job | None = None  # where `job` has been cut to fewer layers

    def parts(self, rank: int) -> Parts:
        options = self.options
        is_cut = bool(self.whole_job)
        return parts_of(self.job, rank, plans_memory=options.memory, is_cut=is_cut, compiles=not options.build_only)

    @property
    def runs_trainer(self) -> bool:
        return has_stand_ins(self.job) and not self._runs_own_script

    @property
    def runs_pynative_trainer(self) -> bool:
        return self.job.config.is_pynative_file and not self._runs_own_script

    @property
    def _runs_own_script(self) -> bool:
        return bool(self.options.script) and not self.options.command


def has_stand_ins(job: Job) -> bool:
    return job.is_mindformers and (job.task.trains or job.task.run_mode.value == "predict")
