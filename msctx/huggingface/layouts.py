"""What MindFormers calls each of a model's weights, and which of Hugging Face's tensors it holds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from msctx.huggingface import names
from msctx.huggingface.architecture import Architecture
from msctx.huggingface.names import Shape
from msctx.job import Job

Array = Any
Part = Callable[[Array], Array]


@dataclass(frozen=True)
class SavedWeight:
    name: str
    shape: Shape
    parts: Mapping[str, Part]  # each takes one of Hugging Face's tensors out of the weight
    adapter_names: tuple[str, str] | None = None  # of LoRA's two matrices; each part also splits the second


@dataclass(frozen=True)
class _Naming:
    layers: str
    outer: Mapping[str, str]
    modules: Mapping[str, str]  # within a layer
    fused_attention: str
    fused_mlp: str
    adapters: tuple[str, str]


_MCORE = _Naming(
    layers="decoder.layers",
    outer={
        names.EMBEDDING: "embedding.word_embeddings.weight",
        names.FINAL_NORM: "decoder.final_layernorm.weight",
        names.HEAD: "output_layer.weight",
    },
    modules={
        names.ATTENTION_NORM: "input_layernorm",
        names.OUTPUT: "self_attention.linear_proj",
        names.QUERY_NORM: "self_attention.q_layernorm",
        names.KEY_NORM: "self_attention.k_layernorm",
        names.MLP_NORM: "pre_mlp_layernorm",
        names.ROUTER: "mlp.router",
        f"{names.MLP}.{names.DOWN}": "mlp.linear_fc2",
    },
    fused_attention="self_attention.linear_qkv",
    fused_mlp="mlp.linear_fc1",
    adapters=("lora_A.weight", "lora_B.weight"),
)
_LEGACY = _Naming(
    layers="model.layers",
    outer={
        names.EMBEDDING: "model.tok_embeddings.embedding_weight",
        names.FINAL_NORM: "model.norm_out.weight",
        names.HEAD: "lm_head.weight",
    },
    modules={
        names.ATTENTION_NORM: "attention_norm",
        names.QUERY: "attention.wq",
        names.KEY: "attention.wk",
        names.VALUE: "attention.wv",
        names.OUTPUT: "attention.wo",
        names.MLP_NORM: "ffn_norm",
        f"{names.MLP}.{names.GATE}": "feed_forward.w1",
        f"{names.MLP}.{names.UP}": "feed_forward.w3",
        f"{names.MLP}.{names.DOWN}": "feed_forward.w2",
    },
    fused_attention="attention.w_qkv",
    fused_mlp="feed_forward.w_gate_hidden",
    adapters=("mindpet_delta_lora_a", "mindpet_delta_lora_b"),
)
_ATTENTION = (names.QUERY, names.KEY, names.VALUE)
_MLP = (f"{names.MLP}.{names.GATE}", f"{names.MLP}.{names.UP}")


def saved_weights(job: Job, model: Architecture) -> list[SavedWeight]:
    """Together they hold each tensor of `names.shapes_of(model)` once."""
    naming = _MCORE if job.model.code.conversion else _LEGACY
    shapes = names.shapes_of(model)
    weights = [
        SavedWeight(saved, shapes[name], {name: _whole}) for name, saved in naming.outer.items() if name in shapes
    ]
    for index, kind in enumerate(model.layers):
        prefix = f"{naming.layers}.{index}"
        for module, members, groups in _modules(job, model, naming):
            for ending in ("weight", "bias"):
                held = [f"{names.layer(index)}.{member}.{ending}" for member in members]
                if held[0] in shapes:
                    weights.append(
                        _fused(f"{prefix}.{module}", ending, {name: shapes[name] for name in held}, groups, naming)
                    )
        if kind.has_experts:
            weights += _experts(f"{prefix}.mlp.experts", names.layer(index), model)
    return weights


def _modules(job: Job, model: Architecture, naming: _Naming) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yields each module's name, those of Hugging Face that it holds, and how often their rows alternate."""
    is_fused = naming is _MCORE or job.model.fused_qkv.value
    has_choice = job.is_mcore and not job.config.is_pynative_file
    if is_fused:
        is_contiguous = has_choice and job.model.field("use_contiguous_weight_layout_attention").if_known()
        yield naming.fused_attention, _ATTENTION, 1 if is_contiguous else model.kv_heads
        is_contiguous = has_choice and job.model.field("use_interleaved_weight_layout_mlp").if_known() is False
        yield naming.fused_mlp, _MLP, 1 if is_contiguous else model.ffn
    for module, saved in naming.modules.items():
        if not (is_fused and module in (*_ATTENTION, *_MLP)):
            yield saved, (module,), 1


def _fused(module: str, ending: str, shapes: Mapping[str, Shape], groups: int, naming: _Naming) -> SavedWeight:
    parts: dict[str, Part] = {}
    rows = 0
    for name, shape in shapes.items():
        parts[name] = partial(_rows_of_each_group, groups, slice(rows // groups, (rows + shape[0]) // groups))
        rows += shape[0]
    first, second = (f"{module}.{name}" for name in naming.adapters)
    adapter_names = (first, second) if len(shape) == 2 else None
    return SavedWeight(f"{module}.{ending}", (rows, *shape[1:]), parts, adapter_names)


def _experts(module: str, layer: str, model: Architecture) -> Iterator[SavedWeight]:
    """The experts are stacked and transposed. The first weight holds the gate and the up projection side by side."""
    hidden = model.hidden
    width = model.expert_ffn
    first: dict[str, Part] = {}
    second: dict[str, Part] = {}
    for index in range(model.experts):
        expert = f"{layer}.{names.expert(index)}"
        rows = slice(index * hidden, (index + 1) * hidden)
        first[f"{expert}.{names.GATE}.weight"] = partial(_transposed, rows, slice(width))
        first[f"{expert}.{names.UP}.weight"] = partial(_transposed, rows, slice(width, None))
        rows = slice(index * width, (index + 1) * width)
        second[f"{expert}.{names.DOWN}.weight"] = partial(_transposed, rows, slice(None))
    yield SavedWeight(f"{module}.weight1", (model.experts * hidden, 2 * width), first)
    yield SavedWeight(f"{module}.weight2", (model.experts * width, hidden), second)


def _whole(weight: Array) -> Array:
    return weight


def _rows_of_each_group(groups: int, rows: slice, weight: Array) -> Array:
    columns = weight.shape[1:]
    return weight.reshape(groups, -1, *columns)[:, rows].reshape(-1, *columns)


def _transposed(rows: slice, columns: slice, weight: Array) -> Array:
    return weight[rows, columns].T
