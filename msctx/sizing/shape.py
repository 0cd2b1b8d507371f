"""A decoder, as plain numbers, and the weights that follow."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msctx.diagnostics import to_yaml
from msctx.dialects import Custom, Legacy
from msctx.job import Job
from msctx.job.families import FAMILIES
from msctx.job.sections import Model, Setting
from msctx.sizing.cluster import cluster_of
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.training import Training, training_of

_BYTES = {"float32": 4, "fp32": 4, "float16": 2, "fp16": 2, "bfloat16": 2, "bf16": 2}


@dataclass(frozen=True)
class Weight:
    """A matrix, or a vector where `columns` is 1. `split` is the side or axis that is divided among ranks."""

    rows: int
    columns: int = 1
    split: Literal["rows", "columns", "experts", "experts and width", "none"] = "none"
    role: str = ""  # of a linear layer, as `models` names them

    @property
    def count(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class LatentShape:
    query_rank: int
    kv_rank: int
    rotary: int
    plain: int
    value: int


@dataclass(frozen=True)
class ExpertShape:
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
    latent: LatentShape | None = None
    experts: ExpertShape | None = None
    mtp_layers: int = 0
    tied: bool = False
    head_norms: bool = False
    qkv_bias: bool = False
    float32_residual: bool = False
    fused_activation: bool = False
    flash_attention: bool = True
    compressed_mask: bool = False
    embedding_is_sharded: bool = True
    gated: bool = True
    training: Training = field(default_factory=Training)
    # Published runs of legacy models needed less than today's dry run plans: their releases copied no weights
    # for each micro batch, kept fewer logits, and honoured selective recomputation. This sizes such a run.
    as_published: bool = False
    pynative: bool = False  # MindFormers 2's trainer, which shards by FSDP
    memory_factor: float = 1  # from measurements

    def layer_weights(self, with_experts: bool) -> list[Weight]:
        norms = [Weight(self.hidden)] * 2
        if not self.gated:
            plain = [Weight(self.ffn, self.hidden, "rows", "up"), Weight(self.hidden, self.ffn, "columns", "down")]
            biases = [Weight(3 * self.hidden + self.ffn, 1, "rows"), *norms, *norms]
            return [*norms, *self._attention_weights(), *plain, *biases]
        if not (with_experts and self.experts):
            return norms + self._attention_weights() + _gated(self.hidden, self.ffn, split=True, fused=self.mcore)
        count = self.experts.count
        ffn = self.experts.ffn
        shared = self.experts.shared_ffn
        routed = [Weight(count * self.hidden, 2 * ffn, "experts"), Weight(count * ffn, self.hidden, "experts")]
        if not self.mcore:
            routed = [Weight(count, ffn * self.hidden, "experts and width")] * 3
        shared_weights = _gated(self.hidden, shared, split=False, fused=True) if shared else []
        return [*norms, *self._attention_weights(), Weight(count, self.hidden), *routed, *shared_weights]

    def adapter_weights(self, with_experts: bool) -> list[Weight]:
        """LoRA's two matrices for each layer that it names. Each is split as its side of that layer is."""
        rank = self.training.lora_rank
        adapters = []
        for weight in self.layer_weights(with_experts):
            if weight.role in self.training.adapted:
                adapters.append(Weight(rank, weight.columns, "columns" if weight.split == "columns" else "none"))
                adapters.append(Weight(weight.rows, rank, "rows" if weight.split == "rows" else "none"))
        return adapters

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
        ends += 0 if self.gated else (self.sequence + 1) * self.hidden
        return ends + sum(weight.count for weight in weights + self.mtp_weights())

    def _attention_weights(self) -> list[Weight]:
        hidden = self.hidden
        heads = self.heads
        if latent := self.latent:
            query = heads * (latent.plain + latent.rotary)
            return [
                Weight(latent.query_rank + latent.kv_rank + latent.rotary, hidden, role="latent"),
                *([Weight(latent.query_rank), Weight(latent.kv_rank)] if self.head_norms else []),
                Weight(query, latent.query_rank or hidden, "rows", "latent query"),
                Weight(heads * (latent.plain + latent.value), latent.kv_rank, "rows", "latent key value"),
                Weight(hidden, heads * latent.value, "columns", "output"),
            ]
        query = heads * self.head_size
        kv = self.kv_heads * self.head_size
        widths = {"query key value": query + 2 * kv} if self.mcore else {"query": query, "key": kv, "value": kv}
        return [
            *(Weight(width, hidden, "rows", role) for role, width in widths.items()),
            *(Weight(width, 1, "rows") for width in widths.values() if self.qkv_bias),
            *[Weight(self.head_size)] * (2 * self.head_norms),
            Weight(hidden, query, "columns", "output"),
        ]


def _gated(hidden: int, ffn: int, *, split: bool, fused: bool) -> list[Weight]:
    widths = {"up": 2 * ffn} if fused else {"gate": ffn, "up": ffn}
    up = [Weight(width, hidden, "rows" if split else "none", role) for role, width in widths.items()]
    return [*up, Weight(hidden, ffn, "columns" if split else "none", "down")]


def shape_of(job: Job) -> Shape:
    """Raises NotUnderstood for another kind of model or job, and UnknownValue where a hyperparameter is missing."""
    _refuse_the_unknown(job)
    model = job.model
    mcore = job.model.code.conversion is not None
    hidden = model.hidden.value
    heads = model.heads.value
    layers = model.layers.value
    experts = _experts(model) if model.expert_count else None
    pynative = job.parallelism.dp_is == "derived"
    parameter_bytes = _bytes(model.compute_dtype if pynative else model.parameter_dtype)
    embedding_bytes = _bytes(model.embedding_dtype) if model.embedding_dtype.given else parameter_bytes
    return Shape(
        mcore=mcore,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=model.kv_heads.value,
        head_size=model.values_per_head,
        ffn=0 if experts and all(experts.in_layer) else model.ffn.value,
        vocab=model.vocab.value,
        sequence=model.sequence.value,
        parameter_bytes=parameter_bytes,
        embedding_bytes=4 if pynative else embedding_bytes,
        pynative=pynative,
        compute_bytes=_bytes(model.compute_dtype),
        latent=_latent(model) if model.latent.enabled.value else None,
        experts=experts,
        mtp_layers=model.mtp_layers.value if job.task.trains else 0,
        tied=model.tied_embeddings.value,
        head_norms=model.qk_norm.value,
        qkv_bias=model.qkv_bias.value,
        float32_residual=mcore and not pynative and model.float32_residual.value,
        fused_activation=model.fused_activation.value,
        flash_attention=mcore or model.flash_attention.value,
        compressed_mask=any(setting.value for setting in model.compressed_masks),
        embedding_is_sharded=mcore or model.sharded_embedding.value or not model.family.is_gated,
        gated=model.family.is_gated,
        training=training_of(job) if job.task.trains else Training(),
        memory_factor=cluster_of(job).memory_factor,
    )


def _refuse_the_unknown(job: Job) -> None:
    model = job.model
    trains = job.task.trains
    families = [family.name for family in FAMILIES.values() if job.dialect.name in family.sized_in]
    has_legacy_experts = isinstance(job.dialect, Legacy) and model.experts.count.otherwise(0) > 1
    obstacles = {
        "the config describes no model of MindFormers": isinstance(job.dialect, Custom),
        f"run_mode is {job.task.run_mode.value}, and only training and prediction are modelled": (
            not trains and job.task.run_mode.value != "predict"
        ),
        f"the model is {to_yaml(model.family.name or 'unnamed')}, and only {', '.join(families)} are modelled here": (
            model.family.name not in families
        ),
        "of the legacy routers, only TopkRouterV2 is modelled": (
            trains and has_legacy_experts and model.experts.routing_policy.otherwise(None) != "TopkRouterV2"
        ),
        "sparse attention is not modelled": model.sparse_attention.otherwise(None),
    }
    if obstacle := next((reason for reason, present in obstacles.items() if present), None):
        raise NotUnderstood.because(obstacle, job)


def _bytes(dtype: Setting[Any]) -> int:
    name = str(dtype.value).lower()
    if name not in _BYTES:
        raise NotUnderstood(f"no estimate: `{dtype.key}` is {to_yaml(name)}; expected one of {', '.join(_BYTES)}")
    return _BYTES[name]


def _latent(model: Model) -> LatentShape:
    latent = model.latent
    sizes = (latent.query_rank, latent.kv_rank, latent.rotary_size, latent.plain_size, latent.value_size)
    return LatentShape(*(size.value for size in sizes))


def _experts(model: Model) -> ExpertShape:
    experts = model.experts
    layers = model.layers.value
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
    return ExpertShape(model.expert_count, experts.per_token.value, ffn, shared_ffn, in_layer, capacity)
