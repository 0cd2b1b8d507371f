"""The weights that a job loads, judged by their names and headers alone."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.job.weights import OPTIMIZER_STATE, layer_of, layers_in, whole_shape
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import MODEL, RESHARDS
from msctx.system import headers

_FORMATS = ("ckpt", "safetensors")

_FLOATS = ("F16", "BF16", "F32")  # quantised weights may be packed into other shapes


@rule(
    "error",
    bad={"load_checkpoint": "empty_folder"},
    good={"load_checkpoint": None},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def checkpoint_files(job: Job) -> Findings:
    """A checkpoint must hold whole files of the format in `load_ckpt_format`, and all that its index lists."""
    weights = job.weights
    resume = job.checkpoints.resume
    if weights is None and job.task.trains and resume.given and isinstance(resume.value, str) and resume.value:
        yield Finding(
            resume,
            f"resuming from {resume.value} needs its folder in `load_checkpoint`",
            advice="set it",
            confirmed=resume.value.endswith(_FORMATS),
        )
    if weights is None or weights.path is None:
        return
    setting = job.checkpoints.format
    wanted = setting.if_known()
    found = [each for each in _FORMATS if headers.weight_files(weights.path, each)]
    if (
        weights.content == "weights"
        and wanted in _FORMATS
        and wanted not in found
        and not _has_iterations(weights.path)
    ):
        message = f"{weights.name} holds no .{wanted} file"
        if found and job.is_mcore and job.task.predicts:
            advice = "an mcore prediction loads only safetensors; `msctx export` writes them from the job that saved"
            yield Finding(weights.setting, message, advice=advice)
        elif found:
            yield Finding(weights.setting, message, {setting: found[0]}, confirmed=setting.given, safe=True)
        else:  # a job that restarts by itself first runs with an empty folder
            advice = "name the folder that holds the weights, or the `rank_*` folders"
            is_new = weights.path.is_dir() and all(each.name.startswith("rank_") for each in weights.path.iterdir())
            yield Finding(weights.setting, message, advice=advice, confirmed=not (job.checkpoints.resumes and is_new))
    elif damage := _damage(weights.path):
        is_loaded = weights.content == "weights" or not job.task.trains or job.task.run_mode.value == "finetune"
        yield Finding(weights.setting, damage, advice="copy or download it again", confirmed=is_loaded)


@rule(
    "error",
    bad={"checkpoint": {"load_path": "saved_by_16_ranks"}},
    good={"checkpoint": None},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def unloadable_save(job: Job) -> Findings:
    """The loader that the config chooses cannot take these weights.

    A `checkpoint` section turns the newer format on, which reads no `rank_*` folders, and resumes from no Hugging Face
    folder. An mcore prediction loads only safetensors.
    """
    checkpoints = job.checkpoints
    weights = job.weights
    if job.is_mcore and job.task.predicts and checkpoints.load.if_known() and checkpoints.format.if_known() == "ckpt":
        advice = "set `load_ckpt_format: safetensors`, and name such weights; `msctx export` writes them"
        place = checkpoints.format if checkpoints.format.given else checkpoints.load
        yield Finding(place, "an mcore prediction cannot load .ckpt weights", advice=advice)
    if job.task.trains and not checkpoints.saving.in_rank_folders and job.registry.release.is_tested:
        yield from _of_the_older_format(job)
    if not weights or not weights.path or weights.content != "weights" or checkpoints.in_rank_folders:
        return
    if _is_in_rank_folders(weights.path):
        message = f"{weights.name} holds `rank_*` folders, and this config loads the newer format"
        advice = "go on in the older format, with `load_checkpoint` and no `checkpoint` section; or convert the save"
        yield Finding(weights.setting, message, advice=advice)
    elif checkpoints.resumes and (weights.path / "config.json").exists():
        message = f"{weights.name} is a Hugging Face folder, from which a job can start but not resume"
        yield Finding(weights.setting, message, {checkpoints.resume: checkpoints.fresh_start})


def _of_the_older_format(job: Job) -> Findings:
    only_strategy = job.field("only_save_strategy")
    resume = job.field("resume_training")
    if only_strategy.if_known():
        yield Finding(only_strategy, "the newer format has no `only_save_strategy`", {only_strategy: None}, "remove it")
    if isinstance(resume.if_known(), str):
        advice = "write true, and name the step's folder as the checkpoint"
        yield Finding(resume, "in the newer format, `resume_training` names no file", advice=advice)


def _is_in_rank_folders(path: Path) -> bool:
    return bool(_ranks(path)) and not _has_iterations(path) and not headers.whole_files(path)


def _damage(path: Path) -> str | None:
    for file in headers.whole_files(path):
        try:
            headers.safetensors(file)
        except (ValueError, OSError) as error:
            return f"{file} {headers.reason(error)}"
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        listed = set(json.loads((path / "model.safetensors.index.json").read_bytes())["weight_map"].values())
        absent = sorted(name for name in listed if not (path / name).exists())
        if absent and headers.whole_files(path):
            return f"{path} lacks {len(absent)} of the {len(listed)} files in its index, such as {absent[0]}"
    return None


@rule(
    "error",
    bad={"load_checkpoint": "wider_model", **RESHARDS, f"{MODEL}.qkv_concat": True},
    good={"load_checkpoint": None},
    after_setup=True,
)
def weight_shapes(job: Job) -> Findings:
    """Whole safetensors weights must have the model's sizes. Layers that they lack are a warning."""
    weights = job.weights
    if weights is None or weights.path is None or not job.model.family.is_known:
        return
    tensors = headers.tensors_in(weights.path)
    for name, shape, expected in _expected_shapes(job, tensors):
        if shape != expected:
            message = f"{name} in {weights.name} is {list(shape)}, but the config describes {list(expected)}"
            advice = "give the model the sizes of these weights, or name other weights"
            is_loaded = weights.content == "weights" or job.task.run_mode.value != "train"
            yield Finding(weights.setting, message, advice=advice, confirmed=is_loaded)
            return
    stored = 1 + max(layers_in(tensors), default=-1)
    if 0 < stored < job.model.layers.value:
        message = (
            f"{weights.name} holds {stored} layers, so the other {job.model.layers.value - stored} start at random"
        )
        yield Finding(job.model.layers, message, advice=f"set `{job.model.layers.name}` to {stored}", confirmed=False)


def _expected_shapes(
    job: Job, tensors: dict[str, headers.TensorHeader]
) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    for name, tensor in tensors.items():
        if layer_of(name) in (None, 0) and tensor.dtype in _FLOATS:
            yield name, tensor.shape, whole_shape(job.model, name) or tensor.shape


@rule(
    "error",
    bad={"load_checkpoint": "saved_by_16_ranks"},
    good={"auto_trans_ckpt": True, "src_strategy_path_or_dir": "its_strategy"},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def checkpoint_ranks(job: Job) -> Findings:
    """A checkpoint in `rank_*` folders loads as it is only into the layout that saved it.

    Another layout needs `auto_trans_ckpt`, and the strategy files of the job that saved it. Fewer folders than
    ranks are a warning, since each host may hold only its own.
    """
    weights = job.weights
    reshard = job.checkpoints.reshard
    if weights is None or weights.path is None or not reshard.key or not (ranks := _ranks(weights.path)):
        return
    saved = max(ranks) + 1
    has_strategy = any(each.content == "strategy" for each in job.inputs) or (weights.path.parent / "strategy").exists()
    advice = "set `auto_trans_ckpt: true`, and name that job's strategy folder in `src_strategy_path_or_dir`"
    if reshard.value and len(ranks) > 1 and not has_strategy:
        yield Finding(reshard, f"resharding {weights.name} needs the strategy that it was saved with", advice=advice)
    elif not reshard.value and job.parallelism.enabled.value and saved != job.world_size:
        message = f"{weights.name} has folders for {saved} ranks, but the job has {job.world_size}"
        yield Finding(weights.setting, message, advice=advice, confirmed=saved > job.world_size or job.world_size <= 8)


@rule(
    "error",
    bad={**RESHARDS, "load_checkpoint": "same_model"},
    good={f"{MODEL}.qkv_concat": True},
    dialects=(Mcore,),
    after_setup=True,
)
def weights_need_concat(job: Job) -> Findings:
    """mcore's trainer converts Hugging Face weights only for Qwen3's models, and reshards them only with `qkv_concat`.

    For the other families, convert them first, with the script in MindFormers' `toolkit/weight_convert`.
    """
    weights = job.weights
    model = job.model
    checkpoints = job.checkpoints
    conversion = model.code.conversion
    if not (job.task.trains and weights and weights.path and conversion and model.code.is_built_in):
        return
    if not any("embed_tokens" in name for name in headers.tensors_in(weights.path)):
        return
    reshards = job.parallelism.enabled.value and checkpoints.reshard.value and checkpoints.in_rank_folders
    if not conversion.converts_weights:
        message = (
            f"MindFormers {job.registry.release.name} cannot load Hugging Face's weights to train {model.code.name}"
        )
        advice = "convert them with MindFormers' `toolkit/weight_convert`, and name the result in `load_checkpoint`"
        yield Finding(weights.setting, message, advice=advice)
    elif reshards and not model.fused_qkv.value:
        message = "these weights cannot be resharded without `qkv_concat`"
        yield Finding(weights.setting, message, {model.fused_qkv: True}, confirmed=job.registry.release.is_tested)


@rule("warning", bad={"resume_training": True}, good={"resume_training": False}, is_last_resort=True)
def nothing_to_resume(job: Job) -> Findings:
    """Resuming needs a checkpoint that holds the optimizer's state. Published weights hold none."""
    weights = job.weights
    checkpoints = job.checkpoints
    switch = job.checkpoints.resume
    if not job.task.trains or not checkpoints.resumes or (weights is None and isinstance(switch.value, str)):
        return  # `checkpoint-files` reports a file without its folder
    if weights is None or weights.content == "model":
        saved = os.path.join(job.task.output_dir.value, "checkpoint")
        fix = {checkpoints.load: saved} if _ranks(Path(saved)) else {switch: False}
        yield Finding(
            switch, "`resume_training` has no `load_checkpoint` to resume from, so the job starts afresh", fix
        )
        return
    tensors = headers.tensors_of(_latest_files(weights.path)) if weights.path else {}
    is_published = weights.path and (weights.path / "config.json").exists()  # as in a Hugging Face folder
    if (tensors or is_published) and not any(OPTIMIZER_STATE.search(name) or "global_step" in name for name in tensors):
        message = f"the weights in {weights.name} hold no optimizer state"
        yield Finding(weights.setting, message, {switch: checkpoints.fresh_start})


@rule("warning", bad={"run_mode": "finetune"}, good={"run_mode": "train"}, dialects=GRAPH_TRAINER)
def nothing_to_finetune(job: Job) -> Findings:
    """Without weights to load, fine-tuning starts from random ones. In a model's folder, only safetensors count."""
    weights = job.weights
    if job.task.run_mode.value != "finetune" or job.checkpoints.of_model.if_known():
        return
    if weights is None:
        advice = "set `load_checkpoint` or `pretrained_model_dir`; or `run_mode: train` to start from nothing"
        yield Finding(job.task.run_mode, "fine-tuning loads no weights", advice=advice)
    elif weights.content == "model" and weights.path and not headers.weight_files(weights.path, "safetensors"):
        message = f"{weights.name} holds no .safetensors file, so fine-tuning starts from random weights"
        yield Finding(weights.setting, message, advice="put the model's weights there before the job runs")


def _has_iterations(path: Path) -> bool:
    """MindFormers' newer layout, with a folder for each saved step."""
    return (path / "latest_checkpointed_iteration.txt").exists() or any(path.glob("iteration_*"))


def _ranks(path: Path) -> list[int]:
    return [int(folder.name[5:]) for folder in path.glob("rank_*") if folder.name[5:].isdecimal()]


def _latest_files(path: Path) -> list[Path]:
    return headers.whole_files(path) or headers.weight_files(path, "safetensors")[-1:]
