"""Which parts of a job a rehearsal of MindFormers' trainer can take as they are, and why not the others."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msctx.authoring import stand_ins as edits
from msctx.config import Config
from msctx.config.paths import redirections
from msctx.config.tree import nested, thaw
from msctx.job import Job
from msctx.job.inputs import Input, has_tokenizer

_DATA = ("corpus", "mindrecord", "data", "tokenizer")


@dataclass(frozen=True)
class Parts:
    real: list[str] = field(default_factory=list)
    made_up: dict[str, str] = field(default_factory=dict)  # or left out; with the reason


def parts_of(job: Job, rank: int, *, plans_memory: bool, is_cut: bool, compiles: bool) -> Parts:
    no_dataset = _why_no_dataset(job) if job.task.trains else _why_no_prompt(job)
    reasons = {edits.DATASET: no_dataset}
    if job.task.trains and job.batch.sink_mode.value:
        reasons[edits.SINK_MODE] = "a dry run that plans memory has no device queue" if plans_memory else None
    if job.task.trains and any(each.role == "callback" for each in job.components):
        reasons[edits.CALLBACKS] = "they would save weights that have no values" if plans_memory else None
    if job.task.trains and job.task.evaluates.if_known():
        reasons[edits.EVALUATION] = _why_no_evaluation(job, has_dataset=not no_dataset)
    if weights := job.weights:
        with_prompt = "a prediction loads it only with a tokenizer" if no_dataset and job.task.predicts else None
        reason = _why_no_checkpoint(job, weights) or with_prompt
        reasons[edits.CHECKPOINT] = reason or _why_not_loaded_here(job, rank, is_cut=is_cut, compiles=compiles)
    made_up = {part: reason for part, reason in reasons.items() if reason}
    return Parts([part for part in reasons if part not in made_up], made_up)


def trainer_config(job: Job, parts: Parts, folder: Path) -> dict[str, Any]:
    weights = job.weights
    if weights and weights.path and weights.path.is_dir() and edits.CHECKPOINT in parts.real:
        job = job.with_values({weights.setting.key: _mirrored(weights.path, folder / "weights")})
    return edits.with_stand_ins(job.config, job.model.config_json, folder, parts.real)


def _why_no_dataset(job: Job) -> str | None:
    """Only what may be on the cluster is made up. What is wrong in the config is left for the trainer to refuse."""
    files = [each for each in job.inputs if each.content in _DATA and not each.setting.key.startswith("eval")]
    if any(each.meant for each in files):
        return None
    if absent := next((each for each in files if each.path is None), None):
        return f"{absent.name} is not here"
    takes_tokenizer = job.data.loader.takes_models_tokenizer and job.checkpoints.model_folder.if_known()
    if takes_tokenizer and not has_tokenizer(job.inputs):
        return "the tokenizer is not here"
    if files or job.data.loader.is_own or any(job.data.loader.unmet_needs()):
        return None
    return "the config names no data file"


def _why_no_evaluation(job: Job, *, has_dataset: bool) -> str | None:
    files = (each for each in job.inputs if each.setting.key.startswith("eval"))
    if absent := next((each for each in files if each.path is None), None):
        return f"{absent.name} is not here"
    return None if has_dataset else "it is built only beside the job's own dataset"


def _why_no_prompt(job: Job) -> str | None:
    return None if has_tokenizer(job.inputs) else "the tokenizer is not here"


def _why_no_checkpoint(job: Job, weights: Input) -> str | None:
    if weights.path is None:
        sizes = ", so any size that the config leaves out is its class's default" if weights.content == "model" else ""
        return f"{weights.name} is not here{sizes}"
    if weights.content == "model" and not any(weights.path.glob("*.safetensors")):
        return f"{weights.name} holds no weights"
    if absent := next((each for each in job.inputs if each.content == "strategy" and not each.path), None):
        return f"{absent.name} is not here"
    return None


def _why_not_loaded_here(job: Job, rank: int, *, is_cut: bool, compiles: bool) -> str | None:
    if is_cut:
        return "--quick removed layers"
    if job.checkpoints.reshard.value and job.world_size > 1 and (rank or (job.mesh.pp > 1 and compiles)):
        return "resharding waits for files from other ranks, which do not run"
    return None


def _mirrored(folder: Path, mirror: Path) -> str:
    """MindFormers writes an index beside the weights that it loads, so it gets a folder of links to them."""
    mirror.mkdir()
    for entry in folder.absolute().iterdir():
        if entry.suffix == ".json" and entry.is_file():
            shutil.copyfile(entry, mirror / entry.name)
        else:
            (mirror / entry.name).symlink_to(entry)
    if (folder.parent / "strategy").is_dir():  # where it looks for the strategy unless told
        (mirror.parent / "saved").mkdir()
        (mirror.parent / "saved/strategy").symlink_to(folder.parent.absolute() / "strategy")
        return str(mirror.rename(mirror.parent / "saved" / mirror.name))
    return str(mirror)


def for_pynative_trainer(config: Config, folder: Path, steps: int, *, loads: bool) -> dict[str, Any]:
    """The job then takes a few steps, saves nothing, and writes only into `folder`."""
    changes: dict[str, Any] = {
        "training.steps": max(steps, 1),
        "checkpoint.enable_save": False,
        "profiler.enable_profiling": False,
    }
    if not loads:
        changes |= {key: "" for key in ("checkpoint.load_path", "checkpoint.base_load_path") if config[key]}
    if config["lr_scheduler.warmup_steps"]:
        changes["lr_scheduler.warmup_steps"] = 0
    return nested(redirections(config.tree, str(folder)) | changes, onto=thaw(config.written))
