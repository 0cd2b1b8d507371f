"""A model's hyperparameters, under one name each, whichever names its config uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msctx.models import Family
from msctx.sections.setting import Setting


@dataclass(frozen=True)
class Experts:
    """Of a mixture of experts (MoE)."""

    count: Setting[int]  # 0 or 1 in a dense model
    per_token: Setting[int]
    ffn: Setting[int]
    shared: Setting[int]
    shared_ffn: Setting[int]
    groups: Setting[int]
    groups_per_token: Setting[int]
    dense_layers: Setting[int]
    layer_pattern: Setting[Any]
    capacity: Setting[float]
    routing_policy: Setting[Any]
    dispatcher: Setting[Any]
    devices_per_host: Setting[int]
    load_balancing: tuple[Setting[bool], ...]  # moving experts, and printing their load


@dataclass(frozen=True)
class Latent:
    """Of multi-head latent attention (MLA)."""

    enabled: Setting[bool]
    query_rank: Setting[int]
    kv_rank: Setting[int]
    rotary_size: Setting[int]
    plain_size: Setting[int]
    value_size: Setting[int]


@dataclass(frozen=True)
class Model:
    family: Family
    stored: Mapping[str, Any]  # the config.json of its folder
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
    parameter_dtype: Setting[Any]
    embedding_dtype: Setting[Any]
    compute_dtype: Setting[Any]
    tied_embeddings: Setting[bool]
    qk_norm: Setting[bool]
    qkv_bias: Setting[bool]
    float32_residual: Setting[bool]
    fused_activation: Setting[bool]
    flash_attention: Setting[bool]
    compressed_masks: tuple[Setting[bool], ...]  # ring attention is among them
    sparse_attention: Setting[Any]
    sharded_embedding: Setting[bool]
    tensor_parallel_3d: Setting[bool]
    fine_grain_interleave: Setting[int]
    sliced_inputs: Setting[bool]
    kv_cache: Setting[bool]
    generation_batch: Setting[int]
    tuning: Setting[Any]  # parameter-efficient, such as LoRA
    quantization: Setting[Any]
    quantization_bits: Setting[Any]
    cache_blocks: Setting[Any]
    cache_block_size: Setting[Any]

    @property
    def sizes(self) -> tuple[Setting[Any], ...]:
        """Those that decide the shapes of its weights."""
        experts = self.experts
        dense = (self.layers, self.hidden, self.heads, self.kv_heads, self.head_size, self.ffn, self.vocab)
        return (*dense, experts.count, experts.ffn, experts.groups, experts.dense_layers, experts.layer_pattern)

    @property
    def expert_count(self) -> int:
        """0 for a dense model. MindFormers' legacy files say so with one expert."""
        count = self.experts.count.value
        return count if count > 1 else 0
