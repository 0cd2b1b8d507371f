"""The saves in a job's folder that are its own, and whether each is whole."""

import os
from pathlib import Path

from msctx.job import Job
from msctx.run.folder import JobFolder
from msctx.run.identity import JobIdentity
from msctx.run.record import Record
from msctx.run.resume.lineage import owner_of, with_owners
from msctx.run.resume.loading import strategy_files
from msctx.run.resume.named import NamedSave
from msctx.run.resume.saves import IterationSave, RankSave, Save, unhealthy_names


class OwnSaves:
    def __init__(self, job: Job, folder: JobFolder, record: Record, saves: list[Save]) -> None:
        self.job = job
        self.folder = folder
        self.named = NamedSave.of(job)
        self.all_saves = saves
        self.saves = [save for save in saves if self.has_our_prefix(save) or self.is_named(save)]
        self.record = with_owners(record, self.saves)

    def differences(self) -> list[str]:
        """Lists what shows that another job has made these saves."""
        differences = JobIdentity.of(self.job).why_another_job_than(self.record.job) if self.record.job else []
        if not differences and self.all_saves and not self.saves:
            return [f"prefix: {self.all_saves[0].prefix} -> {self.job.checkpoints.saving.prefix}"]
        return list(map(str, differences))

    def strategy_folder(self, save: Save) -> Path:
        return self.folder.strategy_of(self.record.starts[owner_of(self.record, save)].strategy)

    def has_our_prefix(self, save: Save) -> bool:
        prefixes = (save.prefix, self.job.checkpoints.saving.prefix)
        return None in prefixes or prefixes[0] == prefixes[1]

    def is_named(self, save: Save) -> bool:
        return bool(self.named and self.named.is_in(self.folder.saves) and self.named.matches(save))

    def without_other_ranks(self, save: Save) -> Save:
        start = self.record.starts[owner_of(self.record, save)]
        if isinstance(save, RankSave) and start.logs and start.layout:
            return save.of_ranks(start.layout["ranks"])
        return save

    def ranks_of(self, save: RankSave) -> int:
        """How many should have written it."""
        start = self.record.starts[owner_of(self.record, save)]
        if start.layout:
            return max(int(start.layout["ranks"]), max(save.files, default=0) + 1)
        rank_folders = sum(path.is_dir() for path in self.folder.saves.glob("rank_*"))
        return max(len(strategy_files(self.strategy_folder(save))) or rank_folders, max(save.files) + 1)

    def damage_of(self, save: Save, *, needs_optimizer: bool = True) -> str | None:
        saving = self.job.checkpoints.saving
        if isinstance(save, IterationSave):
            needs = {"needs_manifest": saving.only_adapters, "needs_health_mark": saving.checks_health}
            return save.damage(**needs, needs_optimizer=needs_optimizer)
        assert isinstance(save, RankSave)
        if save.name in unhealthy_names(self.folder.output):
            return "MindFormers' health check marked it"
        began = self.record.starts[owner_of(self.record, save)].time
        if save.is_mixed and not all(began and began <= os.path.getmtime(path) for path in save.files.values()):
            return "no one run saved it on every rank"
        return save.damage(self.ranks_of(save))
