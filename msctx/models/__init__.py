"""One record for each family of models. No other code knows a model's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str  # `model_type`; or a legacy config's `type` in lower case, without "config"
    sized_in: tuple[str, ...] = ()  # the dialects in which `estimate` knows how it is built
    defaults: Mapping[str, Any] = field(default_factory=dict)  # by the first name of each hyperparameter
    has_experts: bool = False
    has_dense_layers: bool = True  # False: only where the config asks for some
    has_kv_heads: bool = True
    refuses_unknown_keys: bool = False  # in training
    # The rest is about legacy models, each of which has code of its own.
    is_tested: bool = False  # whether the rules were confirmed on it
    shares_layer_placement: bool = False
    copies_kv_heads: bool = False  # where the tensor degree is a multiple of their number
    derives_ffn: bool = False
    shifts_labels: bool = True

    @property
    def is_known(self) -> bool:
        return self.name in FAMILIES


_QWEN3 = {"qk_layernorm": True}

FAMILIES = {
    family.name: family
    for family in (
        Family("", is_tested=True, shares_layer_placement=True),
        Family("llama", ("legacy", "mcore"), is_tested=True, shares_layer_placement=True, derives_ffn=True),
        Family("chatglm2", shares_layer_placement=True, copies_kv_heads=True, shifts_labels=False),
        Family("qwen2", ("mcore",), {"qkv_has_bias": True}),
        Family("qwen3", ("mcore",), {**_QWEN3, "head_dim": 128}, refuses_unknown_keys=True),
        Family("qwen3_moe", ("mcore",), _QWEN3, has_experts=True, has_dense_layers=False, refuses_unknown_keys=True),
        Family("deepseek_v3", ("mcore",), {"qk_layernorm": True, "first_k_dense_replace": 3}, has_experts=True),
        Family("deepseek_v4", has_experts=True, has_kv_heads=False),
        Family("telechat3", ("mcore",)),
        Family("telechat3_moe", ("mcore",), has_experts=True, has_dense_layers=False),
        Family("glm4_moe", ("mcore",), has_experts=True, has_dense_layers=False),
    )
}


def family_called(model_type: object) -> Family:
    """For a family without a record, only what its name says."""
    name = str(model_type or "").lower().removesuffix("config")
    guessed = Family(name, has_experts="moe" in name or "deepseek" in name, has_dense_layers="moe" not in name)
    return FAMILIES.get(name, guessed)
