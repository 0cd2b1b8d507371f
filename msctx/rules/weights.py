"""The weights that a job loads, judged by their names and headers alone."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msctx import headers
from msctx.config import UnknownValue
from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.layout.inputs import inputs_of, weights_of
from msctx.layout.job import Job
from msctx.rules.examples import MODEL
from msctx.rules.rule import Finding, Findings, rule

_FORMATS = ("ckpt", "safetensors")
_SAFETENSORS = {"load_ckpt_format": "safetensors", "auto_trans_ckpt": True}
_OPTIMIZER_STATE = re.compile(r"adam_[mv]|exp_avg|moment|muon_m|global_step|optimizer")
_LAYER = re.compile(r"(?:model\.|decoder\.)+layers\.(\d+)\.")
_EMBEDDING = re.compile(
    r"(model\.)?(embed_tokens\.weight|tok_embeddings\.embedding_weight|embedding\.word_embeddings\.weight)"
)
_FIRST_LAYER = re.compile(r"(?:model\.|decoder\.)+layers\.0\.(.*)\.weight")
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
    weights, resume = weights_of(job), job.parts.top_level["resume_training"]
    if weights is None and job.task.trains and resume.given and isinstance(resume.value, str) and resume.value:
        yield Finding(
            resume,
            f"resuming from {resume.value} needs its folder in `load_checkpoint`",
            advice="set it",
            confirmed=resume.value.endswith(_FORMATS),
        )
    if weights is None or weights.path is None:
        return
    setting = job.parts.top_level["load_ckpt_format"]
    wanted, found = setting.otherwise("ckpt"), [each for each in _FORMATS if _files(weights.path, each)]
    if (
        weights.content == "weights"
        and wanted in _FORMATS
        and wanted not in found
        and not _has_iterations(weights.path)
    ):
        message = f"{weights.name} holds no .{wanted} file"
        if found:
            yield Finding(weights.setting, message, {setting: found[0]}, confirmed=setting.given, safe=True)
        else:  # a job that restarts by itself first runs with an empty folder
            advice = "name the folder that holds the weights, or the `rank_*` folders"
            yield Finding(weights.setting, message, advice=advice, confirmed=not _resumes(job))
    elif damage := _damage(weights.path):
        is_loaded = weights.content == "weights" or not job.task.trains or job.task.run_mode.value == "finetune"
        yield Finding(weights.setting, damage, advice="copy or download it again", confirmed=is_loaded)


def _damage(path: Path) -> str | None:
    for file in _whole_files(path):
        try:
            _header(file)
        except (ValueError, OSError) as error:
            return f"{file} {headers.reason(error)}"
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        listed = set(json.loads((path / "model.safetensors.index.json").read_bytes())["weight_map"].values())
        absent = sorted(name for name in listed if not (path / name).exists())
        if absent and _whole_files(path):
            return f"{path} lacks {len(absent)} of the {len(listed)} files in its index, such as {absent[0]}"
    return None


@rule("error", bad={"load_checkpoint": "wider_model", **_SAFETENSORS}, good={"load_checkpoint": None}, after_setup=True)
def weight_shapes(job: Job) -> Findings:
    """Whole safetensors weights must have the model's sizes. Layers that they lack are a warning."""
    weights = weights_of(job)
    if weights is None or weights.path is None or not job.model.family.is_known:
        return
    tensors = _tensors(_whole_files(weights.path))
    for name, shape, expected in _expected_shapes(job, tensors):
        if shape != expected:
            message = f"{name} in {weights.name} is {list(shape)}, but the config describes {list(expected)}"
            advice = "give the model the sizes of these weights, or name other weights"
            is_loaded = weights.content == "weights" or job.task.run_mode.value != "train"
            yield Finding(weights.setting, message, advice=advice, confirmed=is_loaded)
            return
    stored = 1 + max((int(match[1]) for name in tensors if (match := _LAYER.match(name))), default=-1)
    if 0 < stored < job.model.layers.value:
        message = (
            f"{weights.name} holds {stored} layers, so the other {job.model.layers.value - stored} start at random"
        )
        yield Finding(job.model.layers, message, advice=f"set `{job.model.layers.name}` to {stored}", confirmed=False)


def _expected_shapes(
    job: Job, tensors: dict[str, headers.Tensor]
) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    for name, tensor in tensors.items():
        part = "embedding" if _EMBEDDING.fullmatch(name) else (match := _FIRST_LAYER.fullmatch(name)) and match[1]
        if part and tensor.dtype in _FLOATS:
            with suppress(UnknownValue):
                yield name, tensor.shape, _shape(job, part) or tensor.shape


def _shape(job: Job, part: str) -> tuple[int, int] | None:
    model, hidden = job.model, job.model.hidden.value
    if part == "embedding":
        return model.vocab.value, hidden
    if part in ("mlp.down_proj", "mlp.linear_fc2", "feed_forward.w2"):
        return hidden, model.ffn.value
    heads = {"q_proj": model.heads, "wq": model.heads, "k_proj": model.kv_heads, "wk": model.kv_heads}
    if (count := heads.get(part.rpartition(".")[2])) and not model.latent.enabled.value:
        return count.value * model.head_size.otherwise(hidden // model.heads.value), hidden
    return None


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
    weights, reshard = weights_of(job), job.checkpoints.reshard
    if weights is None or weights.path is None or not (ranks := _ranks(weights.path)):
        return
    saved = max(ranks) + 1
    has_strategy = (
        any(each.content == "strategy" for each in inputs_of(job)) or (weights.path.parent / "strategy").exists()
    )
    advice = "set `auto_trans_ckpt: true`, and name that job's strategy folder in `src_strategy_path_or_dir`"
    if reshard.value and len(ranks) > 1 and not has_strategy:
        yield Finding(reshard, f"resharding {weights.name} needs the strategy that it was saved with", advice=advice)
    elif not reshard.value and job.parallelism.enabled.value and saved != job.world_size:
        message = f"{weights.name} has folders for {saved} ranks, but the job has {job.world_size}"
        yield Finding(weights.setting, message, advice=advice, confirmed=saved > job.world_size or job.world_size <= 8)


@rule(
    "warning",
    bad={**_SAFETENSORS, "load_checkpoint": "same_model"},
    good={f"{MODEL}.qkv_concat": True},
    dialects=(Mcore,),
)
def weights_need_concat(job: Job) -> Findings:
    """mcore's trainer reshards Hugging Face weights only with `qkv_concat`, or with `use_legacy_format: false`."""
    weights, concat = weights_of(job), job.parts.model["qkv_concat"]
    reshards = job.task.trains and job.parallelism.enabled.value and job.checkpoints.reshard.value
    if not reshards or job.parts.model.get(concat.name) or job.parts.top_level.get("use_legacy_format") is False:
        return
    if weights and weights.path and any("embed_tokens" in name for name in _tensors(_whole_files(weights.path))):
        yield Finding(weights.setting, "these weights cannot be resharded without `qkv_concat`", {concat: True})


@rule("warning", bad={"resume_training": True}, good={"resume_training": False})
def nothing_to_resume(job: Job) -> Findings:
    """Resuming needs a checkpoint that holds the optimizer's state. Published weights hold none."""
    weights, parts = weights_of(job), job.parts
    is_new_form = bool(parts.new_checkpoint.get("load_path"))
    switch = parts.new_checkpoint["no_load_optim"] if is_new_form else parts.top_level["resume_training"]
    if not job.task.trains or not _resumes(job):
        return
    if weights is None and isinstance(switch.value, str):
        return  # `checkpoint-files` reports it
    if weights is None:
        yield Finding(switch, "`resume_training` has no `load_checkpoint` to resume from", {switch: False})
        return
    tensors = _tensors(_latest_files(weights.path)) if weights.path else {}
    is_published = weights.path and (weights.path / "config.json").exists()  # as in a Hugging Face folder
    if (tensors or is_published) and not any(map(_OPTIMIZER_STATE.search, tensors)):
        yield Finding(weights.setting, f"the weights in {weights.name} hold no optimizer state", {switch: is_new_form})


@rule("warning", bad={"run_mode": "finetune"}, good={"run_mode": "train"}, dialects=GRAPH_TRAINER)
def nothing_to_finetune(job: Job) -> Findings:
    """Without weights to load, fine-tuning starts from random ones."""
    names_weights = weights_of(job) or job.parts.model.get("checkpoint_name_or_path")
    if job.task.run_mode.value == "finetune" and not names_weights:
        advice = "set `load_checkpoint` or `pretrained_model_dir`; or `run_mode: train` to start from nothing"
        yield Finding(job.task.run_mode, "fine-tuning loads no weights", advice=advice)


def _resumes(job: Job) -> bool:
    checkpoint = job.parts.new_checkpoint
    if checkpoint.get("load_path"):
        return checkpoint.get("no_load_optim") is False
    return job.is_mindformers and bool(job.parts.top_level.get("resume_training"))


def _has_iterations(path: Path) -> bool:
    """MindFormers' newer layout, with a folder for each saved step."""
    return (path / "latest_checkpointed_iteration.txt").exists() or any(path.glob("iteration_*"))


def _ranks(path: Path) -> list[int]:
    return [int(folder.name[5:]) for folder in path.glob("rank_*") if folder.name[5:].isdecimal()]


def _files(path: Path, format: str) -> list[Path]:
    if not path.is_dir():
        return [path] if path.name.endswith(f".{format}") else []
    return sorted(path.glob(f"*.{format}")) or sorted(path.glob(f"rank_*/*.{format}"))


def _whole_files(path: Path) -> list[Path]:
    return [file for file in _files(path, "safetensors") if not file.parent.name.startswith("rank_")]


def _latest_files(path: Path) -> list[Path]:
    return _whole_files(path) or _files(path, "safetensors")[-1:]


def _tensors(files: list[Path]) -> dict[str, headers.Tensor]:
    tensors: dict[str, headers.Tensor] = {}
    with suppress(ValueError, OSError):  # `checkpoint-files` reports it
        for file in files:
            tensors |= _header(file)
        return tensors
    return {}


def _header(file: Path) -> dict[str, headers.Tensor]:
    status = file.stat()
    return _cached_header(file.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=512)
def _cached_header(file: Path, *_version: int) -> dict[str, headers.Tensor]:
    return headers.safetensors(file)
