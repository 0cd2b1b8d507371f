"""Which save is exported."""

from dataclasses import dataclass
from pathlib import Path

from msctx.diagnostics import MsctxError, some_of
from msctx.job import Job
from msctx.run.folder import JobFolder
from msctx.run.identity import JobIdentity
from msctx.run.record import read_record
from msctx.run.resume.lineage import latest_line
from msctx.run.resume.own_saves import OwnSaves
from msctx.run.resume.saves import Save, saves_in
from msctx.run.resume.shapes import why_of_another_model
from msctx.system.messages import Messenger

# The settings that an export reads and that no shape shows, as `diff` names them for mcore and for legacy models.
_UNSEEN_IN_A_SAVE = (
    "seq_length",
    "model.rotary_base",
    "model.theta",
    "model.extend_method",
    "model.scaling_factor",
    "model.layernorm_epsilon",
    "model.rms_norm_eps",
    "model.moe_router_topk",
    "model.norm_topk_prob",
    "model.use_contiguous_weight_layout_attention",
    "model.use_interleaved_weight_layout_mlp",
)
_AS_LAUNCHED = "Name the config that the job was launched with, and repeat its `--set`"


@dataclass(frozen=True)
class ChosenSave:
    save: Save
    strategy: Path  # the folder with the strategy files of the start that wrote it
    base_weights: Path | None  # from which the job first started, by its record


def choose_save(job: Job, step: int | None, messenger: Messenger) -> ChosenSave:
    """Without a step, it is the save from which `launch --resume` would go on. The optimizer's state may be absent."""
    folder = JobFolder.of(job)
    folder.refuse_if_unmounted()
    own = OwnSaves(job, folder, read_record(folder), saves_in(folder.saves))
    if not own.all_saves:
        raise MsctxError(f"there is no save in {folder.saves}; run this where the job was launched, with its `--set`")
    _refuse_another_job(own)
    candidates = latest_line(own.record, own.saves)
    if step is not None:
        candidates = [save for save in [*candidates, *own.saves] if save.step == step]
    if not candidates:
        steps = some_of([str(each) for each in sorted({save.step for save in own.saves}, reverse=True)], 10)
        wanted = "of the job's last run" if step is None else f"of step {step}"
        raise MsctxError(f"{folder.saves} holds no save {wanted}; choose with --step from {steps}")
    save = _first_whole(own, candidates, messenger)
    if difference := why_of_another_model(job, save):
        raise MsctxError(f"{save.path} is a save of another model: {difference}. {_AS_LAUNCHED}")
    base = own.record.job and own.record.job.base_weights
    return ChosenSave(save, own.strategy_folder(save), Path(base) if base else None)


def _refuse_another_job(own: OwnSaves) -> None:
    lines = own.differences()
    if own.record.job:
        changes = JobIdentity.of(own.job).settings_changed_since(own.record.job)
        lines += [str(change) for change in changes if change.name in _UNSEEN_IN_A_SAVE]
    if lines:
        heading = f"the job that saved into {own.folder.saves} differs from this config:"
        raise MsctxError("\n  ".join([heading, *lines, _AS_LAUNCHED]))


def _first_whole(own: OwnSaves, candidates: list[Save], messenger: Messenger) -> Save:
    damages: dict[int, str] = {}
    for save in map(own.without_other_ranks, candidates):
        if damage := own.damage_of(save, needs_optimizer=False):
            damages.setdefault(save.step, damage)
            continue
        for step, why in damages.items():
            if step > save.step:
                messenger.warn(f"step {step:,} is passed over: {why}")
        return save
    reasons = [f"step {step:,}: {why}" for step, why in damages.items()]
    advice = "Copy the files of every host into that folder, or name another --step"
    raise MsctxError("\n  ".join([f"no such save in {own.folder.saves} is whole:", *reasons, advice]))
