"""A model's hyperparameters: from the config, then from its folder's config.json, then its family's defaults."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msctx.config import UnknownValue
from msctx.config.document import Document, read_document
from msctx.config.paths import model_folder
from msctx.diagnostics import ConfigError, Origin
from msctx.dialects.reader import Reader, default
from msctx.models import family_called
from msctx.schema.kinds import ANYTHING, BOOLEAN, COUNT, FLAG, NATURAL, Kind, either, list_of, number, whole
from msctx.sections import Setting
from msctx.sections.model import Experts, Latent, Model

# The other names of a hyperparameter, by its first.
ALIASES = {
    "num_layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("n_embd", "embedding_size"),
    "num_heads": ("num_attention_heads", "n_head"),
    "n_kv_heads": ("num_key_value_heads", "num_query_groups", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size",),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("n_routed_experts", "num_moe_experts", "expert_num"),
    "num_experts_per_tok": ("moe_router_topk", "num_experts_chosen"),
    "moe_intermediate_size": ("moe_ffn_hidden_size",),
    "n_shared_experts": ("shared_expert_num",),
    "n_group": ("moe_router_num_groups",),
    "topk_group": ("moe_router_group_topk",),
    "num_nextn_predict_layers": ("mtp_num_layers", "mtp_depth"),
    "params_dtype": ("param_init_type",),
    "model_type": ("type",),
    "qkv_has_bias": ("add_qkv_bias", "attention_bias"),
    "use_fused_swiglu": ("bias_swiglu_fusion",),
}
_MOST_LAYERS = 10_000  # keeps the lists of layers small
_CAPACITY = number("a number below 100", lambda value: value < 100)
_LAYER_PATTERN = either(NATURAL, list_of(ANYTHING)).called("a whole number, or a list with 0 or 1 for each layer")


class ModelReader:
    def __init__(self, reader: Reader, section: str, defaults: Mapping[str, Any]) -> None:
        """`defaults` are the dialect's, for what neither the config nor the family says."""
        self.reader, self.section = reader, section
        self.stored = self._read_stored()
        self.defaults: Mapping[str, Any] = {}
        self.family = family_called(self.setting("model_type").otherwise(""))
        self.defaults = {**defaults, **self.family.defaults}

    def setting(self, name: str, kind: Kind = ANYTHING, fallback: Any = None) -> Setting[Any]:
        names = (name, *ALIASES.get(name, ()))
        keys = [f"{section}.{alias}" for section in (self.section, "moe_config") for alias in names]
        if key := next((key for key in keys if key in self.reader.config), None):
            if kind is COUNT and not self.family.is_known and isinstance(self.reader.config[key], tuple):
                return default(key, None)  # a vision model may have a size for each of its stages
            return self.reader.other(key, kind)
        if stored := next((alias for alias in names if self.stored.tree.get(alias) is not None), None):
            origin = self.stored.origins.get(stored, Origin("file", "config.json"))
            return self.reader.parsed(f"{self.section}.{stored}", kind, self.stored.tree[stored], origin)
        return default(keys[0], self.defaults.get(name, fallback))

    def flag(self, name: str, fallback: bool = False) -> Setting[bool]:
        return self.setting(name, FLAG, fallback)

    def model(self, loaders_sequence: Setting[int]) -> Model:
        setting, flag = self.setting, self.flag
        layers, heads = setting("num_layers", whole(1, _MOST_LAYERS)), setting("num_heads", COUNT)
        hidden, sequence = setting("hidden_size", COUNT), setting("seq_length", COUNT)
        masks = ("use_ring_attention", "use_attn_mask_compression", "use_eod_attn_mask_compression")
        return Model(
            family=self.family,
            stored=self.stored.tree,
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=self._kv_heads(heads),
            head_size=setting("head_dim", COUNT),
            ffn=self._ffn(hidden),
            vocab=setting("vocab_size", COUNT),
            # mcore files often give the length to the dataset alone.
            sequence=sequence if sequence.given or loaders_sequence.state == "absent" else loaders_sequence,
            mtp_layers=setting("num_nextn_predict_layers", whole(0, 8), 0),
            experts=self._experts(layers),
            latent=self._latent(),
            parameter_dtype=setting("params_dtype"),
            embedding_dtype=setting("embedding_init_type"),
            compute_dtype=setting("compute_dtype", fallback="bfloat16"),
            tied_embeddings=flag("tie_word_embeddings"),
            qk_norm=flag("qk_layernorm"),
            qkv_bias=flag("qkv_has_bias"),
            float32_residual=flag("fp32_residual_connection"),
            fused_activation=flag("use_fused_swiglu"),
            flash_attention=flag("use_flash_attention"),
            compressed_masks=tuple(map(flag, masks)),
            sparse_attention=setting("experimental_attention_variant"),
            sharded_embedding=flag("parallel_optimizer"),
            tensor_parallel_3d=flag("use_3d_tensor_parallel"),
            fine_grain_interleave=setting("fine_grain_interleave", NATURAL, 1),
            sliced_inputs=flag("input_sliced_sig"),
            kv_cache=flag("use_past"),
            generation_batch=setting("batch_size", whole(-1)),
            tuning=setting("pet_config"),
            quantization=setting("quantization_config"),
            quantization_bits=setting("quantization_bit", fallback=0),
            cache_blocks=setting("num_blocks", fallback=512),
            cache_block_size=setting("block_size", fallback=16),
        )

    def _experts(self, layers: Setting[int]) -> Experts:
        setting = self.setting
        ffn = setting("moe_intermediate_size", COUNT)
        is_surely_dense = layers.state != "absent" and not ffn.given and not self.family.has_experts
        count = setting("num_experts", NATURAL, 0 if is_surely_dense else None)
        if count.name == "num_experts" and self.family.sized_in and not self.family.has_experts and not ffn.given:
            count = default(count.key, 0)  # a dense family passes this key over
        return Experts(
            count=count,
            per_token=setting("num_experts_per_tok", COUNT),
            ffn=ffn,
            shared=setting("n_shared_experts", NATURAL, 0),
            shared_ffn=setting("moe_shared_expert_intermediate_size", NATURAL),
            groups=setting("n_group", NATURAL),
            groups_per_token=setting("topk_group", NATURAL, 0),
            dense_layers=setting("first_k_dense_replace", either(whole(-1), BOOLEAN).called(NATURAL.expects), 0),
            layer_pattern=setting("moe_layer_freq", _LAYER_PATTERN, 1),
            capacity=setting("capacity_factor", _CAPACITY, 1.1),
            routing_policy=setting("routing_policy"),
            dispatcher=setting("moe_token_dispatcher_type"),
            devices_per_host=setting("npu_nums_per_device", COUNT, 8),
            load_balancing=(self.flag("enable_expert_relocation"), self.flag("print_expert_load")),
        )

    def _latent(self) -> Latent:
        kv_rank = self.setting("kv_lora_rank", COUNT)
        return Latent(
            enabled=self.flag("multi_latent_attention", kv_rank.state != "absent"),
            query_rank=self.setting("q_lora_rank", NATURAL, 0),
            kv_rank=kv_rank,
            rotary_size=self.setting("qk_rope_head_dim", COUNT),
            plain_size=self.setting("qk_nope_head_dim", COUNT),
            value_size=self.setting("v_head_dim", COUNT),
        )

    def _kv_heads(self, heads: Setting[int]) -> Setting[int]:
        kv_heads, is_grouped = self.setting("n_kv_heads", NATURAL), self.flag("multi_query_attention", True)
        if "unusable" in (kv_heads.state, is_grouped.state):
            return replace(kv_heads, state="unusable")
        return kv_heads if is_grouped.value and kv_heads.given and kv_heads.value else heads

    def _ffn(self, hidden: Setting[int]) -> Setting[int]:
        """Legacy Llama derives the feed-forward size where none is given."""
        ffn = self.setting("intermediate_size", COUNT)
        if ffn.state == "absent" and not self.family.is_gated and hidden.given:
            return default(ffn.key, hidden.value * self.setting("expand_ratio", COUNT).otherwise(4))
        if ffn.state != "absent" or not self.family.derives_ffn:
            return ffn
        multiplier = self.setting("ffn_dim_multiplier", number("a positive number", lambda value: 0 < value < 100))
        step = self.setting("multiple_of", COUNT, 256)
        try:
            size = int((multiplier.value + 0.01) * 4 * hidden.value) if multiplier.given else 4 * hidden.value
            return default(ffn.key, -(-(2 * size // 3) // step.value) * step.value)
        except UnknownValue as missing:
            return default(str(missing), None)

    def _read_stored(self) -> Document:
        """A folder that is not here may be on the cluster, but a config.json that is here must be readable."""
        folder = model_folder(self.reader.config)
        if folder is None or not os.path.lexists(folder / "config.json"):
            return Document()
        try:
            return read_document(folder / "config.json", strict_json=True)
        except ConfigError as error:
            self.reader.problems += [replace(each, key="pretrained_model_dir") for each in error.diagnostics]
            return Document()
