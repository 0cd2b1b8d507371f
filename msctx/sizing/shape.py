"""A transformer's figures, and the weights that follow from them."""

from dataclasses import dataclass
from typing import Literal

from msctx.diagnostics import MsctxError, spell
from msctx.layout.job import Job
from msctx.layout.model import Model

# Decoders with a gated feed-forward layer and RMS norms, as MindFormers builds them.
_MCORE_FAMILIES = ("qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "telechat3", "telechat3_moe", "glm4_moe", "llama")
_LEGACY_FAMILIES = ("llama",)
_BYTES = {"float32": 4, "fp32": 4, "float16": 2, "fp16": 2, "bfloat16": 2, "bf16": 2}


class NotUnderstood(MsctxError):
    """No number is better than a wrong one."""


@dataclass(frozen=True)
class Weight:
    """A matrix, or a vector where `columns` is 1. `split` is the side or axis that is divided among ranks."""

    rows: int
    columns: int = 1
    split: Literal["rows", "columns", "experts", "experts and width", "none"] = "none"

    @property
    def count(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Latent:
    query_rank: int
    kv_rank: int
    rotary: int
    plain: int
    value: int


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    ffn: int
    shared_ffn: int
    in_layer: tuple[bool, ...]
    capacity: float  # legacy experts get room for this multiple of their even share of tokens


@dataclass(frozen=True)
class Shape:
    mcore: bool
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab: int
    sequence: int
    parameter_bytes: int
    embedding_bytes: int
    compute_bytes: int
    latent: Latent | None = None
    experts: Experts | None = None
    extra_predictions: int = 0
    tied: bool = False
    head_norms: bool = False
    qkv_bias: bool = False
    float32_residual: bool = False
    fused_activation: bool = False
    flash_attention: bool = True
    compressed_mask: bool = False
    embedding_is_sharded: bool = True
    # Published runs of legacy models needed less than today's dry run plans: their releases copied no weights
    # for each micro batch, kept fewer logits, and honoured selective recomputation. This sizes such a run.
    frugal: bool = False

    def layer_weights(self, with_experts: bool) -> list[Weight]:
        norms = [Weight(self.hidden)] * 2
        if not (with_experts and self.experts):
            return norms + self._attention_weights() + _gated(self.hidden, self.ffn, split=True, fused=self.mcore)
        count, ffn, shared = self.experts.count, self.experts.ffn, self.experts.shared_ffn
        routed = [Weight(count * self.hidden, 2 * ffn, "experts"), Weight(count * ffn, self.hidden, "experts")]
        if not self.mcore:
            routed = [Weight(count, ffn * self.hidden, "experts and width")] * 3
        shared_weights = _gated(self.hidden, shared, split=False, fused=True) if shared else []
        return [*norms, *self._attention_weights(), Weight(count, self.hidden), *routed, *shared_weights]

    def extra_prediction_weights(self) -> list[Weight]:
        """Beside its layer, an extra prediction has three norms and joins two hidden states."""
        return [*[Weight(self.hidden)] * 3, Weight(self.hidden, 2 * self.hidden)] * self.extra_predictions

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and (layer >= self.layers or self.experts.in_layer[layer])

    @property
    def parameters(self) -> int:
        layers = range(self.layers + self.extra_predictions)
        weights = [weight for layer in layers for weight in self.layer_weights(self.has_experts(layer))]
        ends = self.vocab * self.hidden * (1 if self.tied else 2) + self.hidden
        return ends + sum(weight.count for weight in weights + self.extra_prediction_weights())

    def _attention_weights(self) -> list[Weight]:
        hidden, heads = self.hidden, self.heads
        if latent := self.latent:
            query = heads * (latent.plain + latent.rotary)
            return [
                Weight(latent.query_rank + latent.kv_rank + latent.rotary, hidden),
                *([Weight(latent.query_rank), Weight(latent.kv_rank)] if self.head_norms else []),
                Weight(query, latent.query_rank or hidden, "rows"),
                Weight(heads * (latent.plain + latent.value), latent.kv_rank, "rows"),
                Weight(hidden, heads * latent.value, "columns"),
            ]
        query, kv = heads * self.head_size, self.kv_heads * self.head_size
        widths = [query + 2 * kv] if self.mcore else [query, kv, kv]
        return [
            *(Weight(width, hidden, "rows") for width in widths),
            *(Weight(width, 1, "rows") for width in widths if self.qkv_bias),
            *[Weight(self.head_size)] * (2 * self.head_norms),
            Weight(hidden, query, "columns"),
        ]


def _gated(hidden: int, ffn: int, *, split: bool, fused: bool) -> list[Weight]:
    up = [Weight(width, hidden, "rows" if split else "none") for width in ([2 * ffn] if fused else [ffn, ffn])]
    return [*up, Weight(hidden, ffn, "columns" if split else "none")]


def shape_of(job: Job) -> Shape:
    """Raises NotUnderstood for another kind of model or job, and UnknownValue where a figure is missing."""
    _refuse_the_unknown(job)
    model, mcore = job.model, job.is_mcore
    hidden, heads, layers = model.count("hidden"), model.heads(), model.count("layers")
    experts = _experts(model, layers) if model.experts() else None
    parameter_bytes = _bytes(model, "parameter_type", "float32" if mcore else "float16")
    masks = ("use_attn_mask_compression", "use_eod_attn_mask_compression", "use_ring_attention")
    return Shape(
        mcore=mcore,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=model.kv_heads(),
        head_size=model.count("head_size", 128 if model.family == "qwen3" else max(hidden // heads, 1)),
        ffn=0 if experts and all(experts.in_layer) else model.ffn(),
        vocab=model.count("vocab"),
        sequence=model.sequence(),
        parameter_bytes=parameter_bytes,
        embedding_bytes=_bytes(model, "embedding_init_type", f"float{8 * parameter_bytes}"),
        compute_bytes=_bytes(model, "compute_dtype", "bfloat16"),
        latent=_latent(model) if model.has_latent_attention else None,
        experts=experts,
        extra_predictions=min(model.count("extra_predictions", 0), 8),
        tied=model.flag("tie_word_embeddings"),
        head_norms=model.flag("qk_layernorm", model.family.startswith(("qwen3", "deepseek"))),
        qkv_bias=any(map(model.flag, ("qkv_has_bias", "add_qkv_bias", "attention_bias"))) or model.family == "qwen2",
        float32_residual=mcore and model.flag("fp32_residual_connection"),
        fused_activation=any(map(model.flag, ("use_fused_swiglu", "bias_swiglu_fusion"))),
        flash_attention=mcore or model.flag("use_flash_attention"),
        compressed_mask=any(map(model.flag, masks)),
        embedding_is_sharded=mcore or model.flag("parallel_optimizer"),
    )


def _refuse_the_unknown(job: Job) -> None:
    model, config = job.model, job.config
    families = _MCORE_FAMILIES if job.is_mcore else _LEGACY_FAMILIES
    obstacles = {
        "the config describes no graph-mode model of MindFormers": not job.is_mindformers,
        f"run_mode is {config['run_mode']}, and only training is modelled": not job.trains,
        f"the model is {spell(model.family or 'unnamed')}, and only {', '.join(families)} are modelled here": (
            model.family not in families
        ),
        "parameter-efficient tuning is not modelled": model.value("pet_config"),
        "of the legacy routers, only TopkRouterV2 is modelled": (
            not job.is_mcore and model.count("experts", 0) > 1 and config["moe_config.routing_policy"] != "TopkRouterV2"
        ),
        "sparse attention is not modelled": model.value("experimental_attention_variant"),
        "swapping to the host is not modelled": config["swap_config.swap"] or config["optimizer.swap"],
        "a sequence pipeline is not modelled": config["parallel_config.seq_split_num"] > 1,
        f"the optimizer is {config['optimizer.type']}, and only Adam's state is modelled": (
            "Adam" not in str(config["optimizer.type"] or "Adam")
        ),
    }
    if obstacle := next((reason for reason, present in obstacles.items() if present), None):
        raise NotUnderstood(f"no estimate: {obstacle}; `msctx rehearse --memory` measures it")


def _bytes(model: Model, name: str, default: str) -> int:
    dtype = str(model.value(name, default)).lower()
    if dtype not in _BYTES:
        raise NotUnderstood(f"no estimate: `{model.key(name)}` is {dtype}; expected one of {', '.join(_BYTES)}")
    return _BYTES[dtype]


def _latent(model: Model) -> Latent:
    sizes = map(model.count, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
    return Latent(model.count("q_lora_rank", 0), *sizes)


def _experts(model: Model, layers: int) -> Experts:
    ffn = model.count("expert_ffn") if model.value("expert_ffn") else model.ffn()
    shared = model.count("shared_experts", 0)
    pattern, dense = model.value("moe_layer_freq"), model.count("dense_layers", 0)
    if isinstance(pattern, list | tuple) and len(pattern) == layers:
        in_layer = tuple(map(bool, pattern))
    else:
        every = model.count("moe_layer_freq", 1)
        in_layer = tuple(layer >= dense and layer % every == 0 for layer in range(layers))
    shared_ffn = shared and model.count("moe_shared_expert_intermediate_size", shared * ffn)
    capacity = model.value("capacity_factor", 1.1)
    # At 0 or below the buffers follow the routing, which is taken to be even.
    capacity = capacity if isinstance(capacity, int | float) and 0 < capacity < 100 else 1
    return Experts(model.experts(), model.count("chosen_experts"), ffn, shared_ffn, in_layer, capacity)
