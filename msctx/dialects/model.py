"""One resolved model: from its section, its folder's config.json, and the defaults in its release's table.

Hyperparameters go by the names of mcore's TransformerConfig, whichever keys give them.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, TypeVar

from msctx.config import UnknownValue
from msctx.config.document import Document, read_document
from msctx.config.paths import model_folder
from msctx.config.schema.kinds import (
    ANY_NUMBER,
    ANYTHING,
    BOOLEAN,
    COUNT,
    FLAG,
    NATURAL,
    NUMBER,
    TEXT,
    WHOLE,
    Kind,
    either,
    list_of,
    whole,
)
from msctx.config.schema.releases import RELEASES, TESTED_RELEASE, Conversion, MindFormers, releases_with
from msctx.diagnostics import ConfigError, Origin
from msctx.dialects.reader import Reader
from msctx.job.families import MCORE_LATENT_LAYERS, MCORE_LAYERS, family_called
from msctx.job.model import Code, Experts, Latent, Model, Rope, Tuning
from msctx.job.registry import Registry
from msctx.job.sections import Component, Setting
from msctx.job.setting import absent, fixed

T = TypeVar("T")

# Names that only legacy classes have. Their others are among those that mcore's table maps.
_LEGACY_NAMES = {
    "hidden_size": ("n_embd", "embedding_size"),
    "num_query_groups": ("multi_query_group_num",),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("max_position_embedding",),
}
_LAYER_PATTERNS = ("moe_layer_freq", "first_k_dense_replace", "nope_layer_interval", "window_attn_skip_freq")
_MOST_LAYERS = 10_000  # keeps the lists of layers small
_CAPACITY = ANY_NUMBER.where(lambda value: value < 100, "a number below 100")
_LAYER_PATTERN: Kind[int | tuple[object, ...]] = either(NATURAL, list_of(ANYTHING)).called(
    "a whole number, or a list with 0 or 1 for each layer"
)
_DENSE_LAYERS: Kind[int] = either(whole(-1), BOOLEAN).called(NATURAL.expects)


class ModelReader(ABC):
    sections: tuple[str, ...]  # that hold the model's keys
    class_defaults: Mapping[str, Any]  # by key
    conversion: Conversion | None = None

    def __init__(self, reader: Reader, registry: Registry, config: Component, architecture: Component) -> None:
        self.reader = reader
        self.registry = registry
        self.config = config
        self.architecture = architecture
        self.stored = self._read_stored()
        self.class_name = config.class_name or str(self.stored.tree.get("model_type") or "")
        self.family = family_called(self.class_name or config["model_type"].if_known() or config["type"].if_known())

    @abstractmethod
    def keys_of(self, field: str) -> tuple[str, ...]: ...

    @abstractmethod
    def code(self, name: str, *, is_built_in: bool) -> Code: ...

    def field(self, name: str, kind: Kind[T], fallback: T | None = None, *, reports: bool = True) -> Setting[T]:
        """Without `reports`, a wrong value is left to the rules about MindFormers' values."""
        return self._resolve(self.keys_of(name), name, kind, fallback, reports=reports)

    def own_key(self, name: str, kind: Kind[T], fallback: T | None = None) -> Setting[T]:
        """Reads a key that has no other name."""
        return self._resolve((name,), name, kind, fallback, reports=True)

    def _end_tokens(self) -> Setting[object]:
        of_generation = self.reader.read("generation_config.eos_token_id", ANYTHING)
        return of_generation if of_generation.given else self.field("eos_token_id", ANYTHING)

    def flag(self, name: str, fallback: bool = False) -> Setting[bool]:
        return self.field(name, FLAG, fallback)

    def _resolve(
        self, names: tuple[str, ...], field: str, kind: Kind[T], fallback: T | None, *, reports: bool
    ) -> Setting[T]:
        config = self.reader.config
        for section, name in product(self.sections, names):
            key = f"{section}.{name}"
            if key in config:
                given = self.reader.read(key, ANYTHING)
                if kind is COUNT and not self.family.is_known and isinstance(given.if_known(), tuple):
                    return absent(key)  # a vision model may have a size for each of its stages
                return self.reader.parsed(key, kind, given.value, given.origin, reports=reports)
        usual = field if self.conversion and field in names else names[0]
        own_name = next((name for name in names if name in self.class_defaults), usual)
        key = f"{self.config.key}.{own_name}"
        value = self.class_defaults.get(own_name)
        is_nulled = self.config.is_section and own_name in self.config.whole.value
        for name in names:
            stored = self.stored.tree.get(name)
            if stored is not None and not is_nulled:
                stored_key = f"{self.config.key}.{name}"
                return self.reader.parsed(stored_key, kind, stored, self._origin(name), reports=reports)
        if is_nulled or own_name in self.stored.tree:  # null replaces the default
            value = None
        elif self._lacks_folder and own_name in self.class_defaults and not isinstance(value, bool | str):
            return absent(key) if fallback is None else fixed(fallback, key)  # its config.json may say otherwise
        elif value is None:
            value = self.family.defaults.get(field, self._field_default(field))
        parsed = self.reader.parsed(key, kind, value, Origin("default"), reports=False).if_known()
        value = fallback if value is None or parsed is None else parsed
        return absent(key) if value is None else fixed(value, key)

    def _field_default(self, field: str) -> object:
        """A class that was not read may have defaults of its own."""
        return self.conversion.defaults.get(field) if self.conversion and self.class_defaults else None

    @property
    def _lacks_folder(self) -> bool:
        return (
            self.conversion is not None and not self.stored.tree and bool(self.reader.written("pretrained_model_dir"))
        )

    def model(self) -> Model:
        field = self.field
        flag = self.flag
        layers = field("num_layers", whole(1, _MOST_LAYERS))
        heads = field("num_attention_heads", COUNT)
        hidden = field("hidden_size", COUNT)
        masks = ("use_ring_attention", "use_attn_mask_compression", "use_eod_attn_mask_compression")
        stored = {
            name: Setting[object](f"{self.config.key}.{name}", "given", value, self._origin(name))
            for name, value in self.stored.tree.items()
        }
        return Model(
            family=self.family,
            code=self._code(),
            stored=stored,
            field=lambda name: field(name, ANYTHING, reports=False),
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=self._kv_heads(heads),
            head_size=field("kv_channels", COUNT),
            ffn=self._ffn(hidden),
            vocab=field("vocab_size", COUNT),
            sequence=self._sequence(),
            mtp_layers=field("mtp_num_layers", whole(0, 8), 0),
            experts=self._experts(layers),
            latent=self._latent(),
            rope=self._rope(),
            tuning=self._tuning(),
            parameter_dtype=field("params_dtype", TEXT, "float32" if self.conversion else "float16", reports=False),
            embedding_dtype=self.own_key("embedding_init_type", TEXT),
            compute_dtype=field("compute_dtype", TEXT, "bfloat16", reports=False),
            activation=field("hidden_act", TEXT, "", reports=False),
            gated=field("gated_linear_unit", FLAG, True, reports=False),
            fused_qkv=self.own_key("qkv_concat", FLAG, False),
            dynamic_shapes=field("is_dynamic", FLAG, False, reports=False),
            mtp_loss_factor=field("mtp_loss_scaling_factor", ANY_NUMBER, reports=False),
            tied_embeddings=flag("tie_word_embeddings"),
            norm_eps=field("layernorm_epsilon", ANY_NUMBER, reports=False),
            pad_token=field("pad_token_id", WHOLE, reports=False),
            end_tokens=self._end_tokens(),
            window=field("window_size", ANYTHING),
            layer_patterns=tuple(field(name, ANYTHING) for name in _LAYER_PATTERNS),
            dropouts=tuple(field(name, ANY_NUMBER, reports=False) for name in ("hidden_dropout", "attention_dropout")),
            qk_norm=flag("qk_layernorm"),
            qkv_bias=flag("add_qkv_bias"),
            float32_residual=flag("fp32_residual_connection"),
            fused_activation=flag("bias_swiglu_fusion"),
            flash_attention=flag("use_flash_attention"),
            compressed_masks=tuple(map(flag, masks)),
            sparse_attention=field("experimental_attention_variant", ANYTHING),
            sharded_embedding=self.own_key("parallel_optimizer", FLAG, False),
            tensor_parallel_3d=self.own_key("use_3d_tensor_parallel", FLAG, False),
            fine_grain_interleave=self.own_key("fine_grain_interleave", NATURAL, 1),
            sliced_inputs=self.own_key("input_sliced_sig", FLAG, False),
            kv_cache=self.own_key("use_past", FLAG, self.conversion is not None),
            generation_batch=self.own_key("batch_size", whole(-1)),
            quantization=self.own_key("quantization_config", ANYTHING),
            quantization_bits=self.own_key("quantization_bit", ANYTHING, 0),
            cache_blocks=field("num_blocks", COUNT, 512, reports=False),
            cache_block_size=field("block_size", COUNT, 16, reports=False),
        )

    def _code(self) -> Code:
        stored = self.stored.tree.get("architectures")
        name = self.architecture.class_name or (str(stored[0]) if isinstance(stored, list) and stored else "")
        is_own = bool(self.architecture.class_name) and not self.registry.is_built_in(self.architecture)
        return self.code(name, is_built_in=self.family.is_known and not is_own)

    def _sequence(self) -> Setting[int]:
        """No config.json of Hugging Face's has it, so mcore's default holds without the folder too."""
        return self.field("seq_length", COUNT, 4096 if self.conversion else None)

    def _experts(self, layers: Setting[int]) -> Experts:
        field = self.field
        ffn = field("moe_ffn_hidden_size", COUNT)
        is_surely_dense = layers.state != "absent" and not ffn.given and not self.family.has_experts
        count = field("num_moe_experts", NATURAL, 0 if is_surely_dense else None)
        if count.name == "num_experts" and self.family.sized_in and not self.family.has_experts and not ffn.given:
            count = fixed(0, count.key)  # a dense family passes this key over
        return Experts(
            count=count,
            per_token=field("moe_router_topk", COUNT),
            ffn=ffn,
            shared=field("shared_expert_num", NATURAL, 0),
            shared_ffn=field("moe_shared_expert_intermediate_size", NATURAL),
            groups=field("moe_router_num_groups", NATURAL),
            groups_per_token=field("moe_router_group_topk", NATURAL, 0),
            dense_layers=field("first_k_dense_replace", _DENSE_LAYERS, 0),
            layer_pattern=field("moe_layer_freq", _LAYER_PATTERN, 1),
            capacity=field("moe_expert_capacity_factor", _CAPACITY, 1.1),
            routing_policy=self.own_key("routing_policy", TEXT),
            dispatcher=field("moe_token_dispatcher_type", TEXT, reports=False),
            devices_per_host=field("npu_nums_per_device", COUNT, 8),
            load_balancing=(self.flag("enable_expert_relocation"), self.flag("print_expert_load")),
            grouped_gemm=field("moe_grouped_gemm", FLAG, False, reports=False),
            score_function=field("moe_router_score_function", TEXT, "softmax", reports=False),
            has_bias=field("moe_router_enable_expert_bias", FLAG, False, reports=False),
            section=self.reader.component("moe_config", "moe_config"),
        )

    def _latent(self) -> Latent:
        kv_rank = self.field("kv_lora_rank", COUNT)
        return Latent(
            enabled=self.flag("multi_latent_attention", kv_rank.state != "absent"),
            query_rank=self.field("q_lora_rank", NATURAL, 0),
            kv_rank=kv_rank,
            rotary_size=self.field("qk_pos_emb_head_dim", COUNT),
            plain_size=self.field("qk_head_dim", COUNT),
            value_size=self.field("v_head_dim", COUNT),
        )

    def _rope(self) -> Rope:
        return Rope(
            kind=self.field("position_embedding_type", TEXT, "rope", reports=False),
            base=self.field("rotary_base", ANY_NUMBER, reports=False),
            scaling=self.own_key("rope_scaling" if self.conversion else "scaling_factor", ANYTHING),
            share=self.field("partial_rotary_factor", ANY_NUMBER, 1.0, reports=False),
            positions=self.field("max_position_embeddings", COUNT, reports=False),
            fused=self.field("apply_rope_fusion", FLAG, False, reports=False),
        )

    def _tuning(self) -> Tuning:
        read = self.reader.read
        section = f"{self.config.key}.pet_config"
        mcore_layers = (*MCORE_LAYERS.items(), *MCORE_LATENT_LAYERS.items())
        return Tuning(
            section=read(section, ANYTHING),
            is_lora=self.reader.written(f"{section}.pet_type") == "lora",
            rank=read(f"{section}.lora_rank", COUNT, 8),
            alpha=read(f"{section}.lora_alpha", ANY_NUMBER, 16),
            dropout=read(f"{section}.lora_dropout", ANY_NUMBER, 0.01),
            targets=read(f"{section}.target_modules", TEXT),
            frozen=read(f"{section}.freeze_include", list_of(TEXT)),
            unfrozen=read(f"{section}.freeze_exclude", list_of(TEXT)),
            layers=mcore_layers if self.conversion else tuple(self.family.legacy_layers.items()),
            freezes_by_itself=not self.conversion,
        )

    def _kv_heads(self, heads: Setting[int]) -> Setting[int]:
        kv_heads = self.field("num_query_groups", NATURAL)
        is_grouped = self.own_key("multi_query_attention", FLAG, True)
        if "unusable" in (kv_heads.state, is_grouped.state):
            return replace(kv_heads, state="unusable")
        return kv_heads if is_grouped.value and kv_heads.if_known() else heads

    def _ffn(self, hidden: Setting[int]) -> Setting[int]:
        """Legacy models derive the feed-forward size where none is given."""
        ffn = self.field("ffn_hidden_size", COUNT)
        if ffn.state == "absent" and not self.family.is_gated and hidden.is_known:
            return fixed(hidden.value * (self.own_key("expand_ratio", COUNT).if_known() or 4), ffn.key)
        if ffn.state != "absent" or not self.family.derives_ffn:
            return ffn
        multiplier = self.own_key("ffn_dim_multiplier", NUMBER.where(lambda value: value < 100, "a positive number"))
        step = self.own_key("multiple_of", COUNT, 256)
        try:
            size = int((multiplier.value + 0.01) * 4 * hidden.value) if multiplier.given else 4 * hidden.value
            return fixed(-(-(2 * size // 3) // step.value) * step.value, ffn.key)
        except UnknownValue as missing:
            return absent(str(missing))

    def _origin(self, name: str) -> Origin:
        return self.stored.origins.get(name, Origin("file", "config.json"))

    def _read_stored(self) -> Document:
        """A folder that is not here may be on the cluster, but a config.json that is here must be readable."""
        folder = model_folder(self.reader.config)
        is_legacy_class = self.config.role == "config" and self.config.class_name  # which reads no folder
        if folder is None or is_legacy_class or not os.path.lexists(folder / "config.json"):
            return Document()
        try:
            return read_document(folder / "config.json", strict_json=True)
        except ConfigError as error:
            self.reader.problems += [replace(each, key="pretrained_model_dir") for each in error.diagnostics]
            return Document()


class LegacyModel(ModelReader):
    def __init__(self, reader: Reader, registry: Registry, config: Component, architecture: Component) -> None:
        super().__init__(reader, registry, config, architecture)
        self.sections = (config.key, "moe_config")
        signature = registry.signature(config)
        if signature is None and not config.own_source.given and (others := releases_with("config", config.class_name)):
            signature = others[-1].signature("config", config.class_name)
        self.class_defaults = signature.defaults if signature else {}

    def keys_of(self, field: str) -> tuple[str, ...]:
        return (*_keys_by_field(RELEASES[TESTED_RELEASE], "").get(field, (field,)), *_LEGACY_NAMES.get(field, ()))

    def code(self, name: str, *, is_built_in: bool) -> Code:
        inputs = self.registry.release.model_inputs("legacy", name) or ()
        is_tested = self.family.is_tested and bool(self.config.whole.given or self.stored.tree)
        shifts = self.family.shifts_labels
        return Code(
            self.config, self.architecture, name, is_built_in, is_tested, None, tuple(inputs), shifts, False, True
        )


class McoreModel(ModelReader):
    def __init__(self, reader: Reader, registry: Registry, config: Component, architecture: Component) -> None:
        super().__init__(reader, registry, config, architecture)
        self.release = registry.release if registry.release.since("1.6") else RELEASES[TESTED_RELEASE]
        own = registry.own_signature(config)
        is_known = self.release.has(config.role, self.class_name) and not own and not config.own_source.given
        self.known_name = self.class_name if is_known else ""
        self.conversion = self.release.conversion(self.known_name)
        self.sections = (config.key,) if reader.config.is_pynative_file else ("moe_config", config.key)
        self.class_defaults = (own or self.release.signature(config.role, self.known_name)).defaults

    def keys_of(self, field: str) -> tuple[str, ...]:
        return _keys_by_field(self.release, self.known_name).get(field, (field,))

    def code(self, name: str, *, is_built_in: bool) -> Code:
        inputs = self.registry.release.model_inputs("mcore", name)
        known = None if inputs is None else tuple(inputs)
        return Code(self.config, self.architecture, name, is_built_in, True, self.conversion, known, False, True, False)


@cache
def _keys_by_field(release: MindFormers, family: str) -> dict[str, tuple[str, ...]]:
    """A field's own name comes last, since other names are the usual ones."""
    keys: dict[str, tuple[str, ...]] = {}
    for key, field in sorted(release.conversion(family).fields.items(), key=lambda pair: pair[0] == pair[1]):
        keys[field] = (*keys.get(field, ()), key)
    return keys
