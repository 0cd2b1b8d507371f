"""A model's hyperparameters, under one name each, whichever names its config uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msctx.config.schema.releases import Conversion
from msctx.job.component import Component
from msctx.job.families import Family
from msctx.job.setting import Setting


@dataclass(frozen=True)
class Experts:
    """The settings of a mixture of experts (MoE)."""

    count: Setting[int]  # 0 or 1 in a dense model
    per_token: Setting[int]
    ffn: Setting[int]
    shared: Setting[int]
    shared_ffn: Setting[int]
    groups: Setting[int]
    groups_per_token: Setting[int]
    dense_layers: Setting[int]
    layer_pattern: Setting[int | tuple[object, ...]]
    capacity: Setting[float]
    routing_policy: Setting[str]
    dispatcher: Setting[str]
    devices_per_host: Setting[int]
    load_balancing: tuple[Setting[bool], ...]  # moving experts, and printing their load
    grouped_gemm: Setting[bool]
    score_function: Setting[str]
    has_bias: Setting[bool]  # which balances the load, if a callback moves it
    section: Component  # legacy models take all this from it; an mcore model adds its keys to its own


@dataclass(frozen=True)
class Rope:
    """The settings of the rotary position embedding."""

    kind: Setting[str]
    base: Setting[float]
    scaling: Setting[object]
    share: Setting[float]  # of each head
    positions: Setting[int]
    fused: Setting[bool]

    @property
    def scaling_kind(self) -> str | None:
        scaling = self.scaling.if_known()
        return scaling.get("type") or scaling.get("rope_type") if isinstance(scaling, Mapping) else None


@dataclass(frozen=True)
class Tuning:
    """Parameter-efficient tuning, such as LoRA."""

    section: Setting[object]
    is_lora: bool
    rank: Setting[int]
    alpha: Setting[float]
    dropout: Setting[float]
    targets: Setting[str]
    frozen: Setting[tuple[str, ...]]
    unfrozen: Setting[tuple[str, ...]]
    layers: tuple[tuple[str, str], ...]  # that it can adapt: the role and the name of each
    freezes_by_itself: bool


@dataclass(frozen=True)
class Code:
    """The classes that build the model, and what they do whatever the config says."""

    config: Component
    architecture: Component
    name: str  # of the architecture, also where only config.json gives it
    is_built_in: bool  # MindFormers' own, of a family that msctx knows
    is_tested: bool  # the rules about models were confirmed on this kind
    conversion: Conversion | None  # None: a legacy model, which has no TransformerConfig
    inputs: tuple[str, ...] | None  # that it trains on; empty where unknown, and None where it cannot train
    shifts_labels: bool  # unless its inputs are sliced already
    splits_vocabulary: bool  # whatever `whole_embedding` says
    stages_hold_mtp: bool  # MTP layers are dealt out to the stages with the others
    has_stages: bool = True  # False: it cannot be built for a pipeline
    is_compiled: bool = True  # False: a class written for PyNative mode, which has other limits

    @property
    def is_compiled_mcore(self) -> bool:
        return self.is_compiled and self.conversion is not None


@dataclass(frozen=True)
class Latent:
    """The settings of multi-head latent attention (MLA)."""

    enabled: Setting[bool]
    query_rank: Setting[int]
    kv_rank: Setting[int]
    rotary_size: Setting[int]
    plain_size: Setting[int]
    value_size: Setting[int]


@dataclass(frozen=True)
class Model:
    family: Family
    code: Code
    stored: Mapping[str, Setting[object]]  # the config.json of its folder
    field: Callable[[str], Setting[object]]  # any field of mcore's TransformerConfig, for the generated tables
    layers: Setting[int]
    hidden: Setting[int]
    heads: Setting[int]
    kv_heads: Setting[int]
    head_size: Setting[int]
    ffn: Setting[int]
    vocab: Setting[int]
    sequence: Setting[int]
    mtp_layers: Setting[int]
    experts: Experts
    latent: Latent
    rope: Rope
    tuning: Tuning
    parameter_dtype: Setting[str]
    embedding_dtype: Setting[str]
    compute_dtype: Setting[str]
    activation: Setting[str]
    gated: Setting[bool]
    fused_qkv: Setting[bool]
    dynamic_shapes: Setting[bool]
    mtp_loss_factor: Setting[float]
    tied_embeddings: Setting[bool]
    norm_eps: Setting[float]
    pad_token: Setting[int]  # where no mask comes with the data, it is hidden from attention
    end_tokens: Setting[object]  # at which generation stops: one, or a list
    window: Setting[object]  # of sliding attention: the tokens before and after
    layer_patterns: tuple[Setting[object], ...]  # each makes some layers differ from the others
    dropouts: tuple[Setting[float], ...]
    qk_norm: Setting[bool]
    qkv_bias: Setting[bool]
    float32_residual: Setting[bool]
    fused_activation: Setting[bool]
    flash_attention: Setting[bool]
    compressed_masks: tuple[Setting[bool], ...]  # ring attention is among them
    sparse_attention: Setting[object]
    sharded_embedding: Setting[bool]
    tensor_parallel_3d: Setting[bool]
    fine_grain_interleave: Setting[int]
    sliced_inputs: Setting[bool]
    kv_cache: Setting[bool]
    generation_batch: Setting[int]
    quantization: Setting[object]
    quantization_bits: Setting[object]
    cache_blocks: Setting[int]
    cache_block_size: Setting[int]

    @property
    def sizes(self) -> tuple[Setting[object], ...]:
        """These settings decide the shapes of the weights."""
        experts = self.experts
        dense = (self.layers, self.hidden, self.heads, self.kv_heads, self.head_size, self.ffn, self.vocab)
        return (*dense, experts.count, experts.ffn, experts.groups, experts.dense_layers, experts.layer_pattern)

    @property
    def cuts_labels(self) -> bool:
        """Most legacy models take one token more, and cut their labels from it, unless the loader has done that."""
        return self.code.shifts_labels and not self.sliced_inputs.value

    @property
    def values_per_head(self) -> int:
        """Where no head size is given, the heads share the hidden size."""
        return self.head_size.otherwise(None) or max(self.hidden.value // self.heads.value, 1)

    @property
    def config_json(self) -> dict[str, object]:
        return {name: each.value for name, each in self.stored.items()}

    @property
    def expert_count(self) -> int:
        """0 for a dense model. MindFormers' legacy files say so with one expert."""
        count = self.experts.count.value
        return count if count > 1 else 0
