"""The steps of `msctx export`."""

import os
import shutil
import tempfile
from pathlib import Path

from msctx.diagnostics import MsctxError, SetupError, some_of
from msctx.export.adapter import require_unchanged_base, write_adapter
from msctx.export.choice import ChosenSave, choose_save
from msctx.export.description import Description
from msctx.export.options import DTYPES, ExportOptions, ExportResult
from msctx.export.shards import write_shards
from msctx.export.slices import sliced_tensors
from msctx.export.weights import SavedModel
from msctx.huggingface import names
from msctx.huggingface.architecture import NotCovered, architecture_of
from msctx.huggingface.tokens import read_json
from msctx.job import Job
from msctx.job.registry import installed_release
from msctx.rehearsal.evidence import NumberEvidence
from msctx.rehearsal.numbers.request import Proof, compute_numbers
from msctx.run.folder import JobFolder
from msctx.system import headers
from msctx.system.headers import TensorHeader
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFolder
from msctx.system.processes import interruptible

_PROOF_SECONDS = 1800
_OF_LENGTH_ALONE = "max_position_embeddings"


def export(job: Job, options: ExportOptions, messenger: Messenger) -> ExportResult:
    _refuse_other_jobs(job, options)
    chosen = choose_save(job, options.step, messenger)
    base = _base_folder(job, chosen, options)
    output = OutputFolder(options.output, options.force, _inputs(job, base), [JobFolder.of(job).saves])
    description = Description.of(job, base, messenger)
    model = architecture_of(description.config, strict=False)
    saved = SavedModel(job, model, sliced_tensors(chosen.save, chosen.strategy))
    dtype = options.dtype or _dtype_of(base, saved)
    with interruptible(), output.writing(copy_of=chosen.save.weight_files[:1]) as draft:
        if options.adapter:
            count = _write_adapter(draft, saved, description, DTYPES[dtype], messenger)
        else:
            count = _write_model(draft, saved, DTYPES[dtype], messenger)
        changes = description.write(draft, dtype, with_config=not options.adapter)
        facts = {"step": chosen.save.step, "dtype": DTYPES[dtype], "base": str(base) if options.adapter else None}
        numbers, unproven = _proof(job, draft, Proof("msctx.export.proof", facts), options, messenger)
    save = chosen.save
    return ExportResult(str(options.output), save.step, count, dtype, str(save.path), tuple(changes), numbers, unproven)


def _refuse_other_jobs(job: Job, options: ExportOptions) -> None:
    tuning = job.model.tuning
    if not (job.task.is_whole and job.task.trains):
        raise MsctxError("export takes the config of a MindFormers job that trains")
    if tuning.section.if_known() and not tuning.is_lora:
        raise MsctxError(f"of the kinds of `{tuning.section.name}`, export covers only LoRA")
    if options.adapter and not tuning.is_lora:
        raise MsctxError("this job has no LoRA, so there is no adapter; leave --adapter out")


def _base_folder(job: Job, chosen: ChosenSave, options: ExportOptions) -> Path | None:
    if options.model_dir:
        if not (options.model_dir / "config.json").is_file():
            raise MsctxError(f"{options.model_dir} holds no config.json; name the folder of a Hugging Face model")
        return options.model_dir
    named = job.own.model_dir.if_known()
    folders = (job.pretrained_folder, Path(named) if named else None, chosen.base_weights)
    return next((folder for folder in folders if folder and (folder / "config.json").is_file()), None)


def _inputs(job: Job, base: Path | None) -> list[Path]:
    paths = [base, Path(job.config.path or os.devnull), JobFolder.of(job).record, *(each.path for each in job.inputs)]
    return [path for path in paths if path]


def _dtype_of(base: Path | None, saved: SavedModel) -> str:
    """It is the type of the base model's weights; failing that the one in its config.json, and then the save's."""
    stored = read_json(base / "config.json") if base else {}
    embedding = headers.tensors_in(base).get(names.EMBEDDING) if base else None
    stated = DTYPES.get(str(stored.get("dtype") or stored.get("torch_dtype")))
    found = (embedding and embedding.dtype) or stated or saved.tensors[saved.weights[0].name].dtype
    return next((name for name, short in DTYPES.items() if short == found), "float32")


def _write_model(folder: Path, saved: SavedModel, dtype: str, messenger: Messenger) -> int:
    shapes = names.shapes_of(saved.model)
    tensors = {name: TensorHeader(dtype, shapes[name]) for name in saved.tensor_names}
    size = sum(header.size for header in tensors.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise SetupError(f"the model takes {size / 1e9:,.1f} GB, and {folder.parent} has {free / 1e9:,.1f} GB free")

    def progress(share: float) -> None:
        messenger.status(f"writing {size / 1e9:,.1f} GB of weights: {int(share * 20) * 5}%")

    progress(0)
    write_shards(folder, tensors, saved.merged_tensors(dtype), progress)
    return len(tensors)


def _write_adapter(folder: Path, saved: SavedModel, description: Description, dtype: str, messenger: Messenger) -> int:
    if not description.base:
        raise MsctxError("an adapter needs its base model; name that folder with --model")
    if changes := [each for each in description.changes if not each.startswith(_OF_LENGTH_ALONE)]:
        raise MsctxError(f"the job changed the base model ({some_of(changes)}), which an adapter cannot; merge it")
    messenger.status("comparing the frozen weights with the base model's")
    require_unchanged_base(saved, description.base)
    return write_adapter(folder, saved, description.base, dtype)


def _proof(
    job: Job, folder: Path, proof: Proof, options: ExportOptions, messenger: Messenger
) -> tuple[NumberEvidence | None, str | None]:
    """Returns the numbers, or why there are none. Raises MsctxError if they differ."""
    if not options.prove:
        return None, "the proof was turned off"
    if not installed_release():
        return None, "MindFormers is not installed"
    messenger.status("comparing the logits with MindFormers'")
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        try:
            numbers = compute_numbers(job, folder, (), Path(work), os.environ, _PROOF_SECONDS, proof)
        except NotCovered as reason:
            return None, str(reason)
    if not numbers.agrees:
        raise MsctxError(f"nothing was exported, since {numbers.fault()}")
    if not numbers.largest_logit:
        return None, "the weights give every token the logit 0"
    return numbers, None
