"""How a start begins: afresh, from one of the job's saves, or not at all. Deciding only reads."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from msctx.diagnostics import SetupError, some_of
from msctx.job import Job
from msctx.run.folder import JobFolder
from msctx.run.identity import JobIdentity
from msctx.run.record import Record, Start, read_record
from msctx.run.resume.lineage import latest_line, owner_of, starts_of_latest_line, with_owners
from msctx.run.resume.loading import Loading, loading_of
from msctx.run.resume.named import NamedSave
from msctx.run.resume.own_saves import OwnSaves
from msctx.run.resume.saves import WITHOUT_OPTIMIZER, IterationSave, RankSave, Save, saves_in
from msctx.run.resume.shapes import why_of_another_model

_MOST_REASONS = 5
_OWN_FOLDER = "Give this job a folder of its own, or move those saves aside with `launch --start-over`"


class StartMode(Enum):
    FRESH = "neither flag"
    RESUME = "--resume"
    START_OVER = "--start-over"


@dataclass(frozen=True)
class Choice:
    record: Record  # as it is before this start, with an owner for each save
    start: Start  # its time, logs and layout are not known yet
    save: Save | None = None
    loading: Loading = field(default_factory=Loading)
    in_the_way: list[Path] = field(default_factory=list)  # what must be moved aside first
    is_finished: bool = False


def mode_of(job: Job, *, resume: bool, start_over: bool) -> StartMode:
    """A config that resumes from its own folder needs no flag."""
    if start_over:
        return StartMode.START_OVER
    named = NamedSave.of(job)
    return StartMode.RESUME if resume or (named and named.is_in(JobFolder.of(job).saves)) else StartMode.FRESH


def is_training(job: Job) -> bool:
    """Whether MindFormers' trainer will write saves, which msctx can judge."""
    return job.task.is_whole and job.task.trains


def choose(job: Job, mode: StartMode, scratch: Path) -> Choice:
    """Raises SetupError where a start would lose a save, or would load one that is not this job's.

    What the trainer needs beside the save will be made in `scratch`.
    """
    folder = JobFolder.of(job)
    folder.refuse_if_unmounted()
    named = NamedSave.of(job)
    start = Start(trains=is_training(job), named_save=str(named) if named else None)
    if mode is StartMode.START_OVER:
        return _starting_over(job, folder, start)
    record = read_record(folder)
    saves = saves_in(folder.saves)
    if mode is StartMode.FRESH:
        _refuse_to_train_over(job, folder, saves)
    if mode is StartMode.FRESH or not is_training(job):
        return _without_resuming(job, record, saves, start)
    return _Resumption(job, folder, record, saves, start, scratch).choose()


def _starting_over(job: Job, folder: JobFolder, start: Start) -> Choice:
    paths = folder.all_that_was_saved()
    for each in job.inputs:
        loaded = Path(os.path.realpath(each.path or os.devnull))
        if each.content in ("weights", "strategy") and any(_holds(loaded, path) for path in paths):
            raise SetupError(
                f"`{each.setting.key}` loads {each.name}, which --start-over would move; "
                "remove that key, or give this job another output folder"
            )
    return Choice(Record(), start, in_the_way=paths)


def _holds(loaded: Path, moved: Path) -> bool:
    real = Path(os.path.realpath(moved.parent), moved.name)
    is_a_save_in_it = real.parent == loaded and real.is_dir() and real.name.startswith(("rank_", "iteration_"))
    return loaded.is_relative_to(real) or is_a_save_in_it


def _refuse_to_train_over(job: Job, folder: JobFolder, saves: list[Save]) -> None:
    if job.task.infers:
        return
    if not job.task.is_whole:  # a script may keep files of MindSpore's own callback there, and resume by itself
        saves = [save for save in saves if isinstance(save, IterationSave) or save.number("global_batch_size")]
    if saves:
        raise SetupError(
            f"{folder.saves} holds saves up to step {saves[0].step:,}, which a new start could overwrite. "
            "Go on from them with --resume, move them aside with --start-over, or give this job a folder of its own"
        )


def _without_resuming(job: Job, record: Record, saves: list[Save], start: Start) -> Choice:
    """Where there is no save, another job may take the folder over."""
    if not start.trains:
        return Choice(with_owners(record, saves) if record.starts else record, start)
    is_another_job = record.job and JobIdentity.of(job).why_another_job_than(record.job)
    return Choice(Record() if is_another_job else record, start)


class _Resumption(OwnSaves):
    """The steps of `--resume`."""

    def __init__(
        self, job: Job, folder: JobFolder, record: Record, saves: list[Save], start: Start, scratch: Path
    ) -> None:
        super().__init__(job, folder, record, saves)
        self.start = start
        self.scratch = scratch
        self.warnings: list[str] = []

    def choose(self) -> Choice:
        self._warn_of_risks()
        if self.named and self._named_save_wins(self.named):
            return self._from_named(self.named)
        if self.all_saves:
            self._refuse_another_jobs_folder()
        line = latest_line(self.record, self.saves)
        if not line:
            self._refuse_if_vanished()
            return self._afresh(f"there is no save in {self.folder.saves}")
        self._refuse_another_format(line[0])
        damages: dict[int, str] = {}
        for save in map(self.without_other_ranks, line):
            if damage := self.damage_of(save):
                damages.setdefault(save.step, damage)
                continue
            passed_over = {step: why for step, why in damages.items() if step > save.step}
            self.warnings += [f"step {step:,} is passed over: {why}" for step, why in passed_over.items()]
            return self._from(save)
        return self._after_damage(line, damages)

    def _named_save_wins(self, named: NamedSave) -> bool:
        """Once a start has begun from it, the job goes on from its own saves."""
        index = self.record.last_training
        last = Start() if index is None else self.record.starts[index]
        if last.named_save == str(named):
            return False
        return named.name is not None or (last.logs is not None and not named.is_in(self.folder.saves))

    def _from_named(self, named: NamedSave) -> Choice:
        if not named.is_in(self.folder.saves):
            return self._from_another_folder(named)
        self._refuse_another_jobs_folder()
        matching = [self.without_other_ranks(save) for save in self.saves if named.matches(save)]
        if not matching:
            raise SetupError(f"the config resumes from {named}, and there is no such save; correct or remove the name")
        self._refuse_another_format(matching[0])
        if whole := next((save for save in matching if not self.damage_of(save)), None):
            return self._from(whole)
        raise SetupError(f"the config resumes from {named}, but {self.damage_of(matching[0])}; name another save")

    def _from_another_folder(self, named: NamedSave) -> Choice:
        """The config says how to load it."""
        if self.all_saves:
            self._refuse_another_jobs_folder()
        save = next((save for save in saves_in(named.root) if named.matches(save)), None)
        if self.saves:
            self.warnings.append(f"the saves in {self.folder.saves} are passed over, since the config names another")
        loading = Loading(notes=[f"resuming as the config says: {named}"], warnings=self.warnings)
        start = replace(self.start, step=save.step if save else None)
        return Choice(self.record, start, save, loading, self._iterations_after(0))

    def _from(self, save: Save) -> Choice:
        if difference := why_of_another_model(self.job, save):
            raise SetupError(f"{save.path} is a save of another model: {difference}. {_OWN_FOLDER}")
        owner = owner_of(self.record, save)
        loading = loading_of(self.job, save, self.record.starts[owner], self.scratch)
        job = self.job.changed(loading.batch_changes)
        changes = JobIdentity.of(job).changes_since(self.record.job) if self.record.job else []
        start = replace(self.start, step=save.step, parent=owner, changes=changes)
        if self._is_finished(job, save, changes):
            note = f"this job is finished: its training is complete at step {save.step:,}, which is in {save.path}"
            return Choice(self.record, start, save, replace(loading, notes=[note], warnings=[]), is_finished=True)
        loading.notes.insert(0, f"resuming from step {save.step:,}: {save.path}")
        loading.warnings[:0] = [*self.warnings, *self._remarks_on(save, changes)]
        if not self.record.starts[owner].logs:
            loading.notes.append("no launch recorded this save; its names and shapes show no other job")
        return Choice(self.record, start, save, loading, self._iterations_after(save.step))

    def _remarks_on(self, save: Save, changes: list[str]) -> Iterator[str]:
        if changes:
            yield "\n  ".join(["the job has changed since its last start:", *changes])
        if others := sorted({str(each.prefix) for each in self.all_saves if not self.has_our_prefix(each)}):
            yield f"{self.folder.saves} also holds saves of another job, with the prefix {some_of(others)}"
        on_the_line = {each.name for each in latest_line(self.record, self.saves)}
        later = [each for each in self.saves if each.step > save.step]
        if abandoned := [each for each in later if each.name not in on_the_line or self.is_named(save)]:
            reason = "the config names an earlier one" if self.is_named(save) else "a later run has left it behind"
            yield f"step {abandoned[0].step:,} is passed over: {reason}"

    def _is_finished(self, job: Job, save: Save, changes: list[str]) -> bool:
        if job.most_steps and save.step >= job.most_steps:
            return True
        writer = self.record.starts[owner_of(self.record, save)]
        last = self.record.starts[self.record.last_training or 0]
        is_its_last_save = save.name == writer.saves[-1] and (last is writer or last.step == save.step)
        return bool(last.ending and last.ending.is_complete and is_its_last_save and not changes)

    def _afresh(self, reason: str) -> Choice:
        checkpoints = self.job.checkpoints
        loading = Loading(notes=[f"{reason}, so the job starts afresh"], warnings=self.warnings)
        if self.named and self.named.is_in(self.folder.saves):
            loading.changes = {checkpoints.load: "", checkpoints.resume: checkpoints.fresh_start}
        elif self.named:
            loading.notes = [f"{reason}, so the job resumes as its config says: {self.named}"]
        choice = _without_resuming(self.job, self.record, self.saves, self.start)
        return replace(choice, loading=loading, in_the_way=self._iterations_after(0))

    def _after_damage(self, line: list[Save], damages: dict[int, str]) -> Choice:
        if len(damages) == 1 and self._was_cut_in_its_first_save(line[0], damages[line[0].step]):
            self.warnings.append(
                f"step {line[0].step:,} is passed over, and its files are kept: {damages[line[0].step]}"
            )
            return self._afresh("the job was cut off in its first save")
        reasons = [f"step {step:,}: {why}" for step, why in damages.items()][:_MOST_REASONS]
        advice = "Every host must see all of that folder. To start afresh, use `launch --start-over`"
        raise SetupError("\n  ".join([f"{self.folder.saves} holds saves, but none is whole:", *reasons, advice]))

    def _was_cut_in_its_first_save(self, save: Save, damage: str) -> bool:
        """If an earlier save was ever whole, or other hosts hold the rest, a fresh start would throw work away."""
        start = self.record.starts[owner_of(self.record, save)]
        batch = self.job.batch
        interval = self.job.checkpoints.saving.interval.if_known() or save.step
        sink = max(batch.sink_size.value, 1) if batch.sink_mode.value else 1
        if self._has_ever_resumed() or save.step >= interval + sink or damage == WITHOUT_OPTIMIZER:
            return False
        if isinstance(save, RankSave) and not start.logs:
            return all((self.folder.saves / f"rank_{rank}").is_dir() for rank in range(self.ranks_of(save)))
        return True

    def _has_ever_resumed(self) -> bool:
        """An unseen start has its own saves, and no other start has a parent without having loaded a save."""
        line = starts_of_latest_line(self.record)
        return any(start.parent is not None and (start.logs or not start.saves) for start in line)

    def _refuse_if_vanished(self) -> None:
        line = starts_of_latest_line(self.record)
        may_have_saved = any(start.is_open for start in line) and self.job.checkpoints.saving.saves
        is_gone = may_have_saved and not self.folder.saves.is_dir()
        if is_gone or self._has_ever_resumed() or any(start.saves for start in line):
            raise SetupError(
                f"this job has run before, and its saves are not in {self.folder.saves}. "
                "Is that storage mounted? To start afresh, use `launch --start-over`"
            )

    def _refuse_another_jobs_folder(self) -> None:
        if lines := self.differences():
            heading = f"the saves in {self.folder.saves} are another job's. This one differs in:"
            raise SetupError("\n  ".join([heading, *lines, _OWN_FOLDER]))

    def _refuse_another_format(self, last: Save) -> None:
        if isinstance(last, RankSave) != self.job.checkpoints.saving.in_rank_folders:
            raise SetupError(
                f"the last save in {self.folder.saves} is in another format than this job's; set that format again"
            )

    def _warn_of_risks(self) -> None:
        saving = self.job.checkpoints.saving
        if not saving.saves:
            self.warnings.append("this job saves no checkpoint, so it can never resume")
        if saving.kept.if_known() == 1:
            self.warnings.append(
                f"with `{saving.kept.key}: 1`, MindFormers deletes a save before it writes the next, "
                "so a job that is cut off then has none; set it to 2"
            )

    def _iterations_after(self, step: int) -> list[Path]:
        """MindFormers would replace them when it gets there."""
        return [save.path for save in self.all_saves if isinstance(save, IterationSave) and save.step > step]
