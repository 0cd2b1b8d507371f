"""The settings of a job that make it compute another model than the one in its Hugging Face folder.

Each was found by comparing logits: see `benchmarks/settings.py`.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path
from typing import Any

from msctx.diagnostics import to_yaml
from msctx.huggingface.architecture import Architecture
from msctx.huggingface.rope import RotaryEmbedding
from msctx.huggingface.tokens import special_tokens
from msctx.job import Job
from msctx.job.setting import Setting
from msctx.system import headers

# Fields of mcore for which these families have no key. The first of each one's values is the usual one.
_OF_EVERY_MODEL: dict[str, tuple[object, ...]] = {
    "normalization": ("RMSNorm",),
    "hidden_act": ("silu", "swiglu", "fusedswiglu"),
    "apply_residual_connection_post_layernorm": (False,),
    "position_embedding_type": ("rope",),
    "nope_layer_interval": (None,),
}
_OF_EXPERTS: dict[str, tuple[object, ...]] = {
    "moe_router_score_function": ("softmax",),
    "moe_router_force_expert_balance": (False,),
    "moe_router_topk_scaling_factor": (1.0,),
}
# Legacy Llama's `extend_method`, as transformers calls it.
LEGACY_SCALINGS = {"LLAMA3": "llama3", "LINEAR": "linear", "PI": "linear", "YARN": "yarn"}


@dataclass(frozen=True)
class ModelDifference:
    setting: Setting[Any]
    message: str
    fix: Mapping[Setting[Any], object]


def hugging_face_folder(job: Job) -> Path | None:
    """Returns the folder that the job loads, unless that holds a checkpoint under MindFormers' own names."""
    if not job.weights or not job.weights.path or job.checkpoints.resumes:
        return None
    folder = job.weights.path if job.weights.path.is_dir() else job.weights.path.parent
    tensors = headers.tensors_in(job.weights.path)
    is_converted = any(".attention.wo." in name or "decoder.layers." in name for name in tensors)
    return folder if tensors and not is_converted else None


def all_differences(job: Job, folder: Path, model: Architecture) -> list[ModelDifference]:
    return [*hidden_token(job, folder), *scrambling_layouts(job), *other_hyperparameters(job, model)]


def hidden_token(job: Job, folder: Path) -> Iterator[ModelDifference]:
    """Without a mask from the data, MindFormers makes one that hides every `pad_token_id`, wherever it stands."""
    pad = job.model.pad_token
    inputs = job.data.model_inputs.if_known() or job.data.columns.if_known() or job.data.loader.columns
    has_mask = "attention_mask" in inputs or "actual_seq_len" in inputs
    if has_mask or any(each.if_known() for each in job.model.compressed_masks):
        return
    if job.is_mcore and not job.registry.release.since("1.8"):
        if not special_tokens(folder).is_only_padding(0):
            cause = f"MindFormers {job.registry.release.name} hides token 0 from attention, whatever `{pad.name}` says"
            yield ModelDifference(pad, f"{cause}; use the packed data of `msctx prepare`, or a later release", {})
        return
    if pad.if_known() not in range(job.model.vocab.value):
        return
    special = special_tokens(folder)
    if not special.is_only_padding(pad.value):
        value = f"is {special.described(pad.value)}" if pad.given else f"is {special.described(pad.value)} by default"
        message = f"`{pad.name}` {value}, so that token is hidden from attention, also where it is no padding"
        yield ModelDifference(pad, message, {pad: -1})


def scrambling_layouts(job: Job) -> Iterator[ModelDifference]:
    """The newer format's loader always interleaves the weights that it fuses."""
    if not job.is_mcore or job.checkpoints.in_rank_folders:
        return
    interleaved = {"use_contiguous_weight_layout_attention": False}
    if job.model.family.has_dense_layers:
        interleaved["use_interleaved_weight_layout_mlp"] = True
    for name, wanted in interleaved.items():
        setting = job.model.field(name)
        if setting.if_known() is (not wanted):
            cause = f"`{name}: {to_yaml(not wanted)}` and `use_legacy_format: false`"
            yield ModelDifference(setting, f"with {cause}, the weights are scrambled as they load", {setting: wanted})


def other_hyperparameters(job: Job, model: Architecture) -> Iterator[ModelDifference]:
    for setting, values in _expected(job, model):
        value = setting.if_known()
        if value is not None and not any(_is_same(value, each) for each in values):
            message = f"`{setting.name}` is {to_yaml(value)}, and {to_yaml(values[0])} in the weights' own model"
            yield ModelDifference(setting, message, {setting: values[0]})
    if not job.is_mcore:
        yield from _other_scaling(job, model)


def _expected(job: Job, model: Architecture) -> Iterator[tuple[Setting[Any], tuple[object, ...]]]:
    """Yields each setting with the values that give the folder's model."""
    own = job.model
    yield own.layers, (len(model.layers),)
    yield own.heads, (model.heads,)
    yield own.norm_eps, (model.norm_eps,)
    yield own.tied_embeddings, (model.tied_embeddings,)
    yield own.rope.base, (model.rope.base,)
    if not job.is_mcore:
        return
    window = model.layers[-1].window
    yield own.window, ([window - 1, 0] if window else None,)
    yield from ((own.field(name), values) for name, values in _OF_EVERY_MODEL.items())
    if model.experts:
        yield own.experts.per_token, (model.experts_per_token,)
        yield own.field("norm_topk_prob"), (model.normalises_top_k,)
        yield from ((own.field(name), values) for name, values in _OF_EXPERTS.items())


def _is_same(value: object, expected: object) -> bool:
    if isinstance(value, int | float) and isinstance(expected, int | float):
        return isclose(value, expected)
    if isinstance(value, str) and isinstance(expected, str):
        return value.lower() == expected.lower()
    return (list(value) if isinstance(value, tuple) else value) == expected


def _other_scaling(job: Job, model: Architecture) -> Iterator[ModelDifference]:
    """The two name their kinds and keys differently, so the rates at which they turn are compared."""
    method = job.model.rope.kind
    with suppress(TypeError, ValueError, LookupError, ArithmeticError):  # which the trainer refuses by itself
        rates, factor = legacy_rope(job, model.rope).rates(1)
        own_rates, own_factor = model.rope.rates(1)
        if not all(map(isclose, [*rates, factor], [*own_rates, own_factor])):
            scaling = to_yaml(dict(model.rope.scaling)) if model.rope.scaling else "none"
            message = (
                f"`{method.name}` and `scaling_factor` do not give the weights' own RoPE scaling, which is {scaling}"
            )
            yield ModelDifference(method if method.given else job.model.rope.scaling, message, {})


def legacy_rope(job: Job, rope: RotaryEmbedding) -> RotaryEmbedding:
    method = str(job.model.rope.kind.if_known())
    written: Any = job.model.rope.scaling.if_known()
    if method == "NTK":
        return replace(rope, base=rope.base * written, scaling={})
    if method not in LEGACY_SCALINGS:
        return replace(rope, scaling={})
    scaling = written if isinstance(written, Mapping) else {"factor": written}
    return replace(rope, scaling={**scaling, "rope_type": LEGACY_SCALINGS[method]})
