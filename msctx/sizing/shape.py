"""A decoder with a gated feed-forward layer and RMS norms, as plain numbers, and the weights that follow."""

from dataclasses import dataclass
from typing import Any, Literal

from msctx.diagnostics import MsctxError, spell
from msctx.layout.job import Job
from msctx.models import FAMILIES
from msctx.sections import Model, Setting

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
    mtp_layers: int = 0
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
    lower_bound: bool = False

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

    def mtp_weights(self) -> list[Weight]:
        """Beside its layer, an MTP layer has three norms and joins two hidden states."""
        return [*[Weight(self.hidden)] * 3, Weight(self.hidden, 2 * self.hidden)] * self.mtp_layers

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and (layer >= self.layers or self.experts.in_layer[layer])

    @property
    def parameters(self) -> int:
        layers = range(self.layers + self.mtp_layers)
        weights = [weight for layer in layers for weight in self.layer_weights(self.has_experts(layer))]
        ends = self.vocab * self.hidden * (1 if self.tied else 2) + self.hidden
        return ends + sum(weight.count for weight in weights + self.mtp_weights())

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
    """Raises NotUnderstood for another kind of model or job, and UnknownValue where a hyperparameter is missing."""
    _refuse_the_unknown(job)
    model, mcore = job.model, job.is_mcore
    hidden, heads, layers = model.hidden.value, model.heads.value, model.layers.value
    experts = _experts(model) if model.expert_count else None
    parameter_bytes = _bytes(model.parameter_dtype)
    return Shape(
        mcore=mcore,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=model.kv_heads.value,
        head_size=model.head_size.otherwise(max(hidden // heads, 1)),
        ffn=0 if experts and all(experts.in_layer) else model.ffn.value,
        vocab=model.vocab.value,
        sequence=model.sequence.value,
        parameter_bytes=parameter_bytes,
        embedding_bytes=_bytes(model.embedding_dtype) if model.embedding_dtype.given else parameter_bytes,
        compute_bytes=_bytes(model.compute_dtype),
        latent=_latent(model) if model.latent.enabled.value else None,
        experts=experts,
        mtp_layers=model.mtp_layers.value,
        tied=model.tied_embeddings.value,
        head_norms=model.qk_norm.value,
        qkv_bias=model.qkv_bias.value,
        float32_residual=mcore and model.float32_residual.value,
        fused_activation=model.fused_activation.value,
        flash_attention=mcore or model.flash_attention.value,
        compressed_mask=any(setting.value for setting in model.compressed_masks),
        embedding_is_sharded=mcore or model.sharded_embedding.value,
    )


def _refuse_the_unknown(job: Job) -> None:
    model, optimizer = job.model, job.optimizer
    families = [family.name for family in FAMILIES.values() if job.dialect.name in family.sized_in]
    has_legacy_experts = not job.is_mcore and model.experts.count.otherwise(0) > 1
    obstacles = {
        "the config describes no graph-mode model of MindFormers": not job.is_mindformers,
        f"run_mode is {job.task.run_mode.value}, and only training is modelled": not job.task.trains,
        f"the model is {spell(model.family.name or 'unnamed')}, and only {', '.join(families)} are modelled here": (
            model.family.name not in families
        ),
        "parameter-efficient tuning is not modelled": model.tuning.otherwise(None),
        "of the legacy routers, only TopkRouterV2 is modelled": (
            has_legacy_experts and model.experts.routing_policy.otherwise(None) != "TopkRouterV2"
        ),
        "sparse attention is not modelled": model.sparse_attention.otherwise(None),
        "swapping to the host is not modelled": job.recompute.swap.value or optimizer.swap.value,
        "a sequence pipeline is not modelled": job.pipeline.sequence_splits.value > 1,
        f"the optimizer is {spell(optimizer.name.value)}, and only Adam's state is modelled": (
            "Adam" not in str(optimizer.name.value or "Adam")
        ),
    }
    if obstacle := next((reason for reason, present in obstacles.items() if present), None):
        # A dry run cannot plan memory for the dynamic shapes of inference.
        advice = "; `msctx rehearse --memory` measures it" if job.task.trains and job.is_mindformers else ""
        raise NotUnderstood(f"no estimate: {obstacle}{advice}")


def _bytes(dtype: Setting[Any]) -> int:
    name = str(dtype.value).lower()
    if name not in _BYTES:
        raise NotUnderstood(f"no estimate: `{dtype.key}` is {spell(name)}; expected one of {', '.join(_BYTES)}")
    return _BYTES[name]


def _latent(model: Model) -> Latent:
    latent = model.latent
    sizes = (latent.query_rank, latent.kv_rank, latent.rotary_size, latent.plain_size, latent.value_size)
    return Latent(*(size.value for size in sizes))


def _experts(model: Model) -> Experts:
    experts, layers = model.experts, model.layers.value
    ffn = experts.ffn.otherwise(None) or model.ffn.value
    pattern = experts.layer_pattern.value
    if isinstance(pattern, int) and pattern:
        in_layer = tuple(layer >= experts.dense_layers.value and layer % pattern == 0 for layer in range(layers))
    elif pattern and len(pattern) == layers:
        in_layer = tuple(map(bool, pattern))
    else:
        raise NotUnderstood(f"no estimate: `{experts.layer_pattern.key}` does not suit {layers} layers")
    shared_ffn = experts.shared.value and experts.shared_ffn.otherwise(experts.shared.value * ffn)
    # At 0 or below the buffers follow the routing, which is taken to be even.
    capacity = experts.capacity.value if experts.capacity.value > 0 else 1
    return Experts(model.expert_count, experts.per_token.value, ffn, shared_ffn, in_layer, capacity)
