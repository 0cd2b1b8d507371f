"""The settings that make MindFormers' trainer load just one save, and go on as the job would have."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msctx.config import read_config
from msctx.diagnostics import MsctxError, SetupError
from msctx.dialects import make_job
from msctx.host.fault_tolerance import FaultTolerance
from msctx.job import Job
from msctx.job.sections import Changes
from msctx.run.folder import JobFolder
from msctx.run.record import Start
from msctx.run.resume.saves import RankSave, Save
from msctx.run.resume.shapes import why_of_another_layout
from msctx.system.files import replacing

Files = Mapping[str, Path]  # where each comes from, by its name in a new folder


@dataclass
class Loading:
    changes: Changes = field(default_factory=dict)
    batch_changes: Changes = field(default_factory=dict)  # those that keep the save's global batch
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    copies: dict[Path, Files] = field(default_factory=dict)
    links: dict[Path, Files] = field(default_factory=dict)

    def make_folders(self) -> None:
        for folder, files in self.copies.items():
            _make_folder(folder, files, shutil.copyfile)
        for folder, files in self.links.items():
            _make_folder(folder, files, os.symlink)


def loading_of(job: Job, save: Save, start: Start, scratch: Path) -> Loading:
    """`start` wrote the save. What the trainer needs beside the save will be made in `scratch`."""
    checkpoints = job.checkpoints
    loading = Loading()
    _refuse_another_sink_size(job, save)
    saved_batch = save.number("global_batch_size")
    if isinstance(save, RankSave):
        other_layout = why_of_another_layout(job, save, start)
        _load_rank_folders(loading, job, save, start, scratch, other_layout)
        if other_layout and not saved_batch:
            saved_batch = _batch_as_written(job, save)
        if other_layout and not saved_batch:
            loading.warnings.append("the save does not state its global batch, so msctx cannot keep it the same")
    else:
        loading.changes = {checkpoints.load: str(save.path), checkpoints.resume: not checkpoints.fresh_start}
    if checkpoints.loads_rank_folders.is_known:
        loading.changes[checkpoints.loads_rank_folders] = isinstance(save, RankSave)
    _keep_global_batch(loading, job, saved_batch)
    for setting in checkpoints.saving.data_skips:
        if setting.if_known():
            loading.warnings.append(f"`{setting.key}` was set for an earlier start, and still holds")
    return loading


def strategy_files(folder: Path) -> dict[int, Path]:
    """Maps each rank to its file."""
    ranks = ((path.stem.rpartition("_rank_")[2], path) for path in sorted(folder.glob("*_rank_*.ckpt")))
    return {int(rank): path for rank, path in ranks if rank.isdecimal()}


def copy_strategy(folder: JobFolder, ranks: int | None) -> str | None:
    """Keep the job's strategy files from the next start, which replaces them. Returns the name of the copy."""
    found = strategy_files(folder.strategy)
    files = {path.name: path for rank, path in sorted(found.items()) if ranks is None or rank < ranks}
    if not files:
        return None
    name = _name_of_strategy(files)
    _make_folder(folder.resume / name, files, shutil.copyfile)
    return name


def _load_rank_folders(
    loading: Loading, job: Job, save: RankSave, start: Start, scratch: Path, other_layout: str | None
) -> None:
    checkpoints = job.checkpoints
    saving = checkpoints.saving
    root = save.path.parents[1]
    changes = loading.changes
    changes[checkpoints.load] = str(root)
    changes[checkpoints.resume] = save.name
    changes[checkpoints.format] = save.format
    changes[checkpoints.reshard] = bool(other_layout)
    # These two describe the weights from which the job first started.
    if checkpoints.source_strategy.if_known():
        changes[checkpoints.source_strategy] = ""
    if bool(saving.loads_without_copies.if_known()) != saving.drops_copies:
        changes[saving.loads_without_copies] = saving.drops_copies

    picks_by_itself = FaultTolerance.of(job.environ).changes_the_trainer and not saving.drops_copies
    if other_layout:
        _refuse_what_cannot_be_resharded(job, save, other_layout, is_fault_tolerant=picks_by_itself)
        loading.notes.append(f"{other_layout}, so it will be resharded")
    if other_layout or picks_by_itself:
        files = _strategy_of(job, save, start, other_layout or "MS_ENABLE_TFT is set")
        copy = scratch / _name_of_strategy(files)
        loading.copies[copy] = files
        changes[checkpoints.source_strategy] = str(copy)

    is_alone = not job.parallelism.enabled.value and save.format == "safetensors"
    if is_alone or save.is_mixed or picks_by_itself or (other_layout and _reshards_only_a_lone_save(job, save)):
        _load_through_links(loading, job, save, scratch)


def _reshards_only_a_lone_save(job: Job, save: RankSave) -> bool:
    """Whether MindFormers would fail to pick these files from among the others by their name."""
    rank_folders = sum(path.is_dir() for path in save.path.parents[1].glob("rank_*"))
    misreads_the_name = "." in (save.prefix or "") or not job.registry.release.since("1.7")
    return save.format == "ckpt" or rank_folders > len(save.files) or misreads_the_name


def _load_through_links(loading: Loading, job: Job, save: RankSave, scratch: Path) -> None:
    """Loads from a folder with this save alone, under the names that MindFormers expects."""
    identities = (f"{path} {os.path.getmtime(path)}".encode() for path in save.files.values())
    folder = scratch / f"step-{save.step}-{_digest(identities)}"
    checkpoints = job.checkpoints
    loading.changes[checkpoints.load] = str(folder)
    loading.changes[checkpoints.resume] = True
    if job.parallelism.enabled.value:
        prefix, _, ending = save.name.rpartition("_rank_0")
        loading.links[folder] = {f"rank_{rank}/{prefix}_rank_{rank}{ending}": path for rank, path in save.files.items()}
        loading.changes[checkpoints.resumes_without_meta] = True
    else:
        # Without `use_parallel` it takes no `rank_0` folder, and 1.9 resumes from no single file either.
        # In a folder of whole weights it reads the counters from the file of this name, and loads every file.
        loading.links[folder] = {"hyper_param.safetensors": save.path}


def _refuse_what_cannot_be_resharded(job: Job, save: RankSave, other_layout: str, *, is_fault_tolerant: bool) -> None:
    problem = f"cannot resume from step {save.step:,}: {other_layout}"
    if 1 in (len(save.files), job.world_size):
        raise SetupError(
            f"{problem}, and MindFormers reshards a save only from several cards to several; keep the number of cards"
        )
    if is_fault_tolerant:
        raise SetupError(
            f"{problem}, and under MS_ENABLE_TFT MindFormers loads each rank's own file; "
            "keep the layout, or unset that variable until the job has saved again"
        )


def _strategy_of(job: Job, save: RankSave, start: Start, why_needed: str) -> Files:
    """The trainer gets a copy, since it empties the job's own strategy folder first."""
    source = JobFolder.of(job).strategy_of(start.strategy)
    found = strategy_files(source)
    if not found.keys() >= save.files.keys():
        raise SetupError(
            f"cannot resume from step {save.step:,}: {why_needed}, and {source} no longer holds the strategy of its "
            f"{len(save.files)} ranks; put those files back, or start the job as it was when it saved"
        )
    return {found[rank].name: found[rank] for rank in save.files}


def _name_of_strategy(files: Files) -> str:
    return f"strategy-{_digest(path.read_bytes() for path in files.values())}"


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:8]


def _refuse_another_sink_size(job: Job, save: Save) -> None:
    """Where data is sunk, MindFormers counts the steps that are left from the save's number of sinks."""
    size = job.batch.sink_size
    sinks = save.number("epoch_num")
    if not (job.batch.sink_mode.value and size.value > 0 and sinks) or sinks * size.value == save.step:
        return
    advice = f"`{size.key}: {save.step // sinks}`, or `{job.batch.sink_mode.key}: false` if it was saved so"
    raise SetupError(
        f"cannot resume from step {save.step:,}: with `{size.key}: {size.value}`, MindFormers would count "
        f"{sinks * size.value:,} steps as done; go back to {advice}"
    )


def _batch_as_written(job: Job, save: RankSave) -> int | None:
    """Without `--set`, the file may still be the job that saved."""
    if not job.config.path:
        return None
    with suppress(MsctxError, LookupError):
        written = make_job(read_config(job.config.path))
        if written.world_size == len(save.files) != job.world_size:
            return written.global_batch
    return None


def _keep_global_batch(loading: Loading, job: Job, saved: int | None) -> None:
    """With another global batch, the rest of the run would have other steps and other learning rates."""
    if saved is None or saved == job.global_batch or job.batch.ramp_up.if_known():
        return
    at_once = job.micro_batch_size * job.mesh.dp
    passes, left_over = divmod(saved, at_once)
    if job.batch.global_size.key:
        setting = job.batch.global_size
        value = saved
    elif job.mesh.pp > 1:
        setting = job.batch.micro_batches
        value = passes
    else:
        setting = job.batch.accumulation
        value = passes
    if left_over or passes < job.mesh.pp or job.changed({setting: value}).global_batch != saved:
        raise SetupError(
            f"the save's global batch is {saved}, and this job cannot keep it: {job.mesh.dp} data ranks take {at_once} "
            f"samples at once, in {job.mesh.pp} or more passes a step; change `{job.batch.size.key}` or the layout"
        )
    loading.batch_changes[setting] = value
    loading.warnings.append(f"`{setting.key}` becomes {value}, to keep the save's global batch of {saved}")


def _make_folder(target: Path, files: Files, make: Callable[[Path, Path], object]) -> None:
    """The folder's name follows from its content, so one that is there already is right."""
    if target.is_dir():
        return
    with replacing(target) as draft:
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            make(source, draft / name)
