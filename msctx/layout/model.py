"""The shape of a MindFormers model, under whichever names its config uses."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msctx.config import Config, UnknownValue
from msctx.config.document import read_text
from msctx.config.kinds import FLAG, NATURAL
from msctx.diagnostics import ConfigError

ALIASES = {
    "layers": ("num_layers", "num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_heads", "num_attention_heads", "n_head"),
    "kv_heads": ("n_kv_heads", "num_key_value_heads", "num_query_groups", "multi_query_group_num"),
    "head_size": ("head_dim", "kv_channels"),
    "ffn": ("intermediate_size", "ffn_hidden_size"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "sequence": ("seq_length",),
    "experts": ("num_experts", "n_routed_experts", "num_moe_experts", "expert_num"),
    "chosen_experts": ("num_experts_per_tok", "moe_router_topk", "num_experts_chosen"),
    "expert_ffn": ("moe_intermediate_size", "moe_ffn_hidden_size"),
    "shared_experts": ("n_shared_experts", "shared_expert_num"),
    "expert_groups": ("n_group", "moe_router_num_groups"),
    "chosen_groups": ("topk_group", "moe_router_group_topk"),
    "dense_layers": ("first_k_dense_replace",),
    "extra_predictions": ("num_nextn_predict_layers", "mtp_num_layers", "mtp_depth"),
    "parameter_type": ("params_dtype", "param_init_type"),
    "family": ("model_type", "type"),
}
_MOST = {"layers": 10_000, "pp_interleave_num": 64}  # keeps the lists of chunks small


class Model:
    """Figures by msctx's name (see ALIASES) or by their own. A missing one raises UnknownValue."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._section = "model" if config.is_pynative_file else "model.model_config"

    @property
    def is_described(self) -> bool:
        """False for a user's own network, which MindFormers' rules do not bind."""
        return any(key in self._config for key in (self._section, "pretrained_model_dir", "trainer.type"))

    @property
    def family(self) -> str:
        return str(self.value("family", "")).lower().removesuffix("config")

    @property
    def has_latent_attention(self) -> bool:
        return self.flag("multi_latent_attention", default=self.value("kv_lora_rank") is not None)

    def key(self, name: str) -> str:
        """The key that gives a figure; failing that, the key that would override config.json's."""
        aliases = ALIASES.get(name, (name,))
        keys = [f"{section}.{alias}" for section in (self._section, "moe_config") for alias in aliases]
        stored = next((alias for alias in aliases if alias in self.stored), aliases[0])
        return next((key for key in keys if key in self._config), f"{self._section}.{stored}")

    def value(self, name: str, default: Any = None) -> Any:
        key = self.key(name)
        value = self._config[key] if key in self._config else self.stored.get(key.rpartition(".")[2])
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        with suppress(ValueError):
            count: int = NATURAL.parse(self.value(name, default))
            if (count or default == 0) and count <= _MOST.get(name, count):
                return count
        raise UnknownValue(self.key(name))

    def flag(self, name: str, default: bool = False) -> bool:
        with suppress(ValueError):
            return bool(FLAG.parse(self.value(name, default)))
        raise UnknownValue(self.key(name))

    def heads(self) -> int:
        return self.count("heads")

    def sequence(self) -> int:
        """mcore files often give the length to the dataset alone."""
        loader = (self._config[f"train_dataset.data_loader.{key}"] for key in ("config.seq_length", "seq_length"))
        return self.count("sequence", next(filter(None, loader), None))

    def kv_heads(self) -> int:
        grouped = self.flag("multi_query_attention", default=True)
        return self.count("kv_heads") if grouped and self.value("kv_heads") else self.count("heads")

    def experts(self) -> int:
        """0 for a dense model. MindFormers' legacy files say so with one expert."""
        has_some = self.value("expert_ffn") is not None or "moe" in self.family or "deepseek" in self.family
        if self.value("experts") is None and (has_some or self.value("layers") is None):
            raise UnknownValue(self.key("experts"))
        experts = self.count("experts", 0)
        return experts if experts > 1 else 0

    def ffn(self) -> int:
        """Legacy Llama derives the feed-forward size where none is given."""
        if self.value("ffn") is not None or self.family != "llama":
            return self.count("ffn")
        size, step = 4 * self.count("hidden"), self.count("multiple_of", 256)
        multiplier = self.value("ffn_dim_multiplier")
        if isinstance(multiplier, int | float) and 0 < multiplier < 100:
            size = int((multiplier + 0.01) * size)
        return -(-(2 * size // 3) // step) * step

    @cached_property
    def stored(self) -> Mapping[str, Any]:
        """The config.json of `pretrained_model_dir`, from the working folder or beside the config."""
        if not (folder := self._config["pretrained_model_dir"]):
            return {}
        for root in (Path(), Path(self._config.path or ".").parent):
            with suppress(ConfigError, ValueError, RecursionError):
                if isinstance(stored := json.loads(read_text(root / folder / "config.json")), dict):
                    return stored
        return {}
