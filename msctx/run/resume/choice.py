"""The save that a job goes on from, and the settings that make its trainer load just that one."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from msctx.config import read_config
from msctx.diagnostics import MsctxError, SetupError
from msctx.job import Job, make_job
from msctx.run.resume.history import Start, difference, layout_of, read_history, start_of, write_history
from msctx.run.resume.saves import IterationSave, RankSave, iteration_saves, rank_saves, unhealthy_names
from msctx.sections import Changes
from msctx.system.files import replacing

Save = TypeVar("Save", RankSave, IterationSave)


@dataclass(frozen=True)
class Resume:
    checkpoint: Path | None = None  # None: there is no save
    step: int = 0
    changes: Changes = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # What `prepare` makes: folders, each with its files and where they come from.
    copies: Mapping[Path, Mapping[str, Path]] = field(default_factory=dict)
    links: Mapping[Path, Mapping[str, Path]] = field(default_factory=dict)
    history: tuple[Start, ...] = ()


def own_folder(job: Job) -> Path:
    return _output(job) / "resume"


def choose(job: Job, folder: Path) -> Resume:
    """It only reads. `folder` is where `prepare` will put what the trainer needs beside the save."""
    saving = job.checkpoints.saving
    root = Path(os.path.abspath(os.path.expanduser(saving.folder))) if saving.folder else _output(job) / "checkpoint"
    in_ranks, in_iterations = rank_saves(root), iteration_saves(root)
    ours, others = (in_ranks, in_iterations) if job.checkpoints.in_rank_folders else (in_iterations, in_ranks)
    if others and (not ours or others[0].step > ours[0].step):
        raise SetupError(f"the last save in {root} is in another format than this job's; set that format again")
    if not ours:
        warnings = () if saving.saves else ("this job saves no checkpoint, so it can never resume",)
        history = (Start(0, time.time(), layout_of(job)),) if job.checkpoints.in_rank_folders else ()
        return Resume(
            notes=(f"there is no save in {root}, so the job starts afresh",), warnings=warnings, history=history
        )
    if job.checkpoints.in_rank_folders:
        resume = _from_rank_folders(job, root, in_ranks, folder)
    else:
        resume = _from_iterations(job, root, in_iterations)
    stale = [
        f"`{each.key}` was set for an earlier start, and still holds" for each in saving.data_skips if each.if_known()
    ]
    return replace(
        resume,
        notes=(f"resuming from step {resume.step:,}: {resume.checkpoint}", *resume.notes),
        warnings=(*resume.warnings, *stale),
    )


def prepare(resume: Resume, folder: Path) -> None:
    """Every host does this at once, so each folder appears whole and never changes."""
    for folders, make in ((resume.copies, shutil.copyfile), (resume.links, _link)):
        for target, files in folders.items():
            _make_folder(target, files, make)
    if resume.history:
        write_history(folder, resume.history)


def _output(job: Job) -> Path:
    return Path(os.path.abspath(os.path.expanduser(job.output_dir(job.environ))))


def _last_whole(root: Path, saves: Iterable[Save], damage_of: Callable[[Save], str | None]) -> tuple[Save, list[str]]:
    damages: dict[int, str] = {}
    for save in saves:
        if not (damage := damage_of(save)):
            return save, [f"step {step:,} is passed over: {why}" for step, why in damages.items() if step > save.step]
        damages.setdefault(save.step, damage)
    reasons: list[str] = [f"step {step:,}: {why}" for step, why in list(damages.items())[:5]]
    help = "Every host must see all of that folder. To start afresh, move it away"
    raise SetupError("\n  ".join([f"{root} holds saves, but none is whole:", *reasons, help]))


def _from_iterations(job: Job, root: Path, saves: list[IterationSave]) -> Resume:
    save, passed_over = _last_whole(root, saves, IterationSave.damage)
    checkpoints = job.checkpoints
    batch, notes = _same_batch(job, save.global_batch)
    changes: Changes = {checkpoints.load: str(save.folder), checkpoints.resume: not checkpoints.fresh_start}
    return Resume(save.folder, save.step, changes | batch, warnings=(*passed_over, *notes))


def _from_rank_folders(job: Job, root: Path, saves: list[RankSave], folder: Path) -> Resume:
    starts, unhealthy = read_history(own_folder(job)), unhealthy_names(_output(job))
    rank_folders = sum(path.is_dir() for path in root.glob("rank_*"))
    ranks_at_last_start = len(_strategies(_output(job) / "strategy")) or rank_folders

    def damage_of(save: RankSave) -> str | None:
        start = start_of(save, starts)
        if save.first.name in unhealthy:
            return "MindFormers' health check marked it"
        if save.is_mixed and not all(
            start.time and start.time <= os.path.getmtime(each) for each in save.files.values()
        ):
            return "no one run saved it on every rank"
        return save.damage(start.layout["ranks"] if start.layout else max(ranks_at_last_start, max(save.files) + 1))

    save, passed_over = _last_whole(root, saves, damage_of)
    start, checkpoints = start_of(save, starts), job.checkpoints
    changed = difference(job, save, start)
    changes: Changes = {
        checkpoints.load: str(root),
        checkpoints.resume: save.first.name,
        checkpoints.format: save.format,
    }
    changes |= {checkpoints.reshard: bool(changed), **_stale_settings(job)}

    copies = {}
    if changed:
        strategy, files = _strategy_of(job, save, start, changed)
        start = replace(start, strategy=strategy)
        copies = {folder / strategy: files}
        changes[checkpoints.source_strategy] = str(folder / strategy)
    links: dict[Path, dict[str, Path]] = {}
    is_alone = not job.parallelism.enabled.value
    if is_alone or save.is_mixed or (changed and (save.format == "ckpt" or rank_folders > len(save.files))):
        links, load = _linked(save, folder, is_alone=is_alone)
        changes |= {checkpoints.load: str(load), checkpoints.resume: True}

    batch, warnings = _same_batch(job, save.global_batch or (_batch_as_written(job, save) if changed else None))
    if changed and not (save.global_batch or _batch_as_written(job, save)):
        warnings = ["the save does not state its global batch, so msctx cannot make sure that it stays the same"]
    earlier = [each for each in starts if each.step < start.step]
    history = (*earlier, start, Start(save.step, time.time(), layout_of(job)))
    notes = (f"{changed}, so it will be resharded",) if changed else ()
    return Resume(save.first, save.step, changes | batch, notes, (*passed_over, *warnings), copies, links, history)


def _stale_settings(job: Job) -> Changes:
    """Those that describe the weights from which the job first started."""
    checkpoints, saving = job.checkpoints, job.checkpoints.saving
    wanted: Changes = {checkpoints.source_strategy: "", saving.loads_without_copies: saving.drops_copies}
    return {setting: value for setting, value in wanted.items() if bool(setting.if_known()) != bool(value)}


def _strategies(folder: Path) -> dict[int, Path]:
    ranks = ((path.stem.rpartition("_rank_")[2], path) for path in sorted(folder.glob("*_rank_*.ckpt")))
    return {int(rank): path for rank, path in ranks if rank.isdecimal()}


def _strategy_of(job: Job, save: RankSave, start: Start, changed: str) -> tuple[str, dict[str, Path]]:
    """The name and the files of a copy, since resharding empties the job's own strategy folder first."""
    if 1 in (len(save.files), job.world_size):
        raise SetupError(
            f"cannot resume from step {save.step:,}: {changed}, and MindFormers reshards a save only from several "
            "cards to several; keep the number of cards"
        )
    source = own_folder(job) / start.strategy if start.strategy else _output(job) / "strategy"
    found = _strategies(source)
    if not found.keys() >= save.files.keys():
        raise SetupError(
            f"cannot resume from step {save.step:,}: {changed}, and {source} no longer holds the strategy of its "
            f"{len(save.files)} ranks; put those files back, or use the old layout"
        )
    files = {found[rank].name: found[rank] for rank in sorted(save.files)}
    return f"strategy-{_digest(path.read_bytes() for path in files.values())}", files


def _linked(save: RankSave, folder: Path, *, is_alone: bool) -> tuple[dict[Path, dict[str, Path]], Path]:
    """A folder with this save alone, under the names that MindFormers expects, and the path to load."""
    identities = (f"{path} {os.path.getmtime(path)}".encode() for _, path in sorted(save.files.items()))
    target = folder / f"step-{save.step}-{_digest(identities)}"
    if is_alone:  # MindFormers takes no safetensors file from a `rank_0` folder without `use_parallel`
        return {target: {save.first.name: save.first}}, target / save.first.name
    prefix, _, ending = save.first.name.rpartition("_rank_0")
    return {target: {f"rank_{rank}/{prefix}_rank_{rank}{ending}": path for rank, path in save.files.items()}}, target


def _digest(parts: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:8]


def _batch_as_written(job: Job, save: RankSave) -> int | None:
    """Without `--set`, the file may still be the job that saved."""
    with suppress(MsctxError, LookupError):
        written = make_job(read_config(job.config.path)) if job.config.path else None
        return written.global_batch if written and written.world_size == len(save.files) != job.world_size else None
    return None


def _same_batch(job: Job, saved: int | None) -> tuple[Changes, list[str]]:
    """With another global batch, the rest of the run would have other steps and other learning rates."""
    if saved in (None, job.global_batch):
        return {}, []
    assert saved
    at_once = job.micro_batch_size * job.mesh.dp
    passes, left_over = divmod(saved, at_once)
    counter = job.batch.micro_batches if job.mesh.pp > 1 else job.batch.accumulation
    setting, value = (job.batch.global_size, saved) if job.batch.global_size.key else (counter, passes)
    if left_over or passes < job.mesh.pp or job.changed({setting: value}).global_batch != saved:
        raise SetupError(
            f"the save's global batch is {saved}, and this job cannot keep it: {job.mesh.dp} data ranks take {at_once} "
            f"samples at once, in {job.mesh.pp} or more passes a step; change `{job.batch.size.key}` or the layout"
        )
    return {setting: value}, [f"`{setting.key}` becomes {value}, to keep the save's global batch of {saved}"]


def _link(source: Path, link: Path) -> None:
    link.symlink_to(source)


def _make_folder(target: Path, files: Mapping[str, Path], make: Callable[[Path, Path], object]) -> None:
    if target.is_dir():
        return
    try:
        with replacing(target) as draft:
            for name, source in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                make(source, draft / name)
    except SetupError:
        if not target.is_dir():  # else another host was first
            raise
