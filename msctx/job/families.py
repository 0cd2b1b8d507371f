"""One record for each family of models. No other code knows a model's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BIAS_CALLBACK = "TopkBiasBalanceCallback"  # moves the bias with which a router balances its experts

# The linear layers of a decoder layer, by their role.
MCORE_LAYERS = {
    "query key value": "linear_qkv",
    "output": "linear_proj",
    "up": "linear_fc1",
    "down": "linear_fc2",
    "latent": "linear_qkv",
    "latent query": "linear_qb",
    "latent key value": "linear_kvb",
}
PYNATIVE_QKV = (
    "model.decoder.layers.0.self_attention.linear_qkv"  # the whole name, which LoRA's pattern is held against
)
# Without `mla_qkv_concat`, latent attention has these instead.
MCORE_LATENT_LAYERS = {
    "latent": "linear_kv_down_proj",
    "latent query": "linear_q_up_proj",
    "latent key value": "linear_kv_up_proj",
}
_LLAMA_LAYERS = {"query": "wq", "key": "wk", "value": "wv", "output": "wo", "gate": "w1", "down": "w2", "up": "w3"}
_TELECHAT_LAYERS = _LLAMA_LAYERS | {"key": "wk_v", "value": "wk_v"}
_GLM_LAYERS = {
    **dict.fromkeys(("query", "key", "value"), "query_key_value"),
    "output": "dense",
    "gate": "dense_h_to_4h",
    "up": "dense_h_to_4h",
    "down": "dense_4h_to_h",
}
_GPT_LAYERS = {"query": "dense1", "key": "dense2", "value": "dense3", "output": "projection", "up": "mapping"}


@dataclass(frozen=True)
class Family:
    name: str  # `model_type`; or a legacy config's `type` in lower case, without "config"
    sized_in: tuple[str, ...] = ()  # the dialects in which `estimate` knows how it is built
    defaults: Mapping[str, Any] = field(default_factory=dict)  # by field: what its code builds, where no table tells
    architecture: str = ""  # the class of its language model
    is_gated: bool = True  # False: a plain feed-forward layer, biases, layer norms and learned positions
    legacy_layers: Mapping[str, str] = field(default_factory=lambda: _LLAMA_LAYERS)  # by their role, for LoRA
    training_keys: Mapping[str, Any] = field(default_factory=dict)  # what mcore needs beyond config.json to train it
    predicts: bool = True  # False: mcore can only train it
    in_pynative: bool = False  # whether MindFormers 2's PyNative trainer has the model
    pynative_pipeline: bool = True
    pynative_converts_weights: bool = False  # whether that class can load Hugging Face's weights, since 2.1
    has_experts: bool = False
    has_dense_layers: bool = True  # False: only where the config asks for some
    balances_on_request: bool = False  # transformers adds its auxiliary loss only under `output_router_logits`
    has_kv_heads: bool = True
    has_qkv_bias: bool = False  # always, though neither its config.json nor mcore's class says so
    has_only_qkv_bias: bool = False  # where its config.json says `attention_bias`
    # The rest is about legacy models, each of which has code of its own.
    has_output_bias: bool = False  # unless its config says otherwise
    in_mcore: str = ""  # the family that trains the same model there
    is_tested: bool = False  # whether the rules were confirmed on it
    shares_layer_placement: bool = False
    copies_kv_heads: bool = False  # where the tensor degree is a multiple of their number
    derives_ffn: bool = False
    shifts_labels: bool = True

    @property
    def is_known(self) -> bool:
        return self.name in FAMILIES


_MCORE = ("mcore", "pynative")
_LEGACY = ("legacy",)
_BOTH = ("legacy", "mcore")
_QK_NORM = {"qk_layernorm": True}
_ROPE = {"position_embedding_type": "rope", "use_contiguous_weight_layout_attention": False}
_EXPERTS: dict[str, Any] = {"moe_grouped_gemm": True, "router_dense_type": "float32"}
_QWEN3_MOE_TRAINING = {
    **_ROPE,
    **_EXPERTS,
    "routed_scaling_factor": 1.0,
    "moe_router_pre_softmax": True,
    "moe_router_load_balancing_type": "gbs_aux_loss",
    "moe_aux_loss_coeff": 0.001,
}
_LATENT_TRAINING = {
    **_EXPERTS,
    "qk_layernorm": True,
    "mla_qkv_concat": False,
    "mtp_loss_factor": 0.3,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.0001,
}
_QKV_BIAS = {"add_qkv_bias": True}
_GPT = {"tie_word_embeddings": True}

# fmt: off
FAMILIES = {
    family.name: family
    for family in (
        Family("", is_tested=True, shares_layer_placement=True),
        Family("llama", _BOTH, {}, "LlamaForCausalLM", is_tested=True, shares_layer_placement=True, derives_ffn=True),
        Family("chatglm2", _LEGACY, _QKV_BIAS, "ChatGLM2ForConditionalGeneration",
               legacy_layers=_GLM_LAYERS, shares_layer_placement=True, copies_kv_heads=True, shifts_labels=False),
        Family("telechat", _BOTH, {}, "TelechatForCausalLM", legacy_layers=_TELECHAT_LAYERS, derives_ffn=True,
               has_output_bias=True, in_mcore="telechat3"),
        Family("deepseekv3", _LEGACY, _QK_NORM, "DeepseekV3ForCausalLM", has_experts=True, in_mcore="deepseek_v3"),
        Family("gpt2", _LEGACY, _GPT, "GPT2LMHeadModel", is_gated=False, legacy_layers=_GPT_LAYERS),
        Family("pangualpha", _LEGACY, _GPT, "PanguAlphaHeadModel", is_gated=False, legacy_layers=_GPT_LAYERS),
        Family("qwen2", _MCORE, {}, "Qwen2ForCausalLM", has_qkv_bias=True),
        Family("qwen3", _MCORE, _QK_NORM, "Qwen3ForCausalLM", training_keys=_ROPE, in_pynative=True,
               pynative_pipeline=False),
        Family("qwen3_moe", _MCORE, _QK_NORM, "Qwen3MoeForCausalLM", training_keys=_QWEN3_MOE_TRAINING,
               has_experts=True, has_dense_layers=False, balances_on_request=True),
        Family("deepseek_v3", _MCORE, {}, "DeepseekV3ForCausalLM", training_keys=_LATENT_TRAINING, has_experts=True,
               in_pynative=True),
        Family("deepseek_v4", has_experts=True, has_kv_heads=False, in_pynative=True, pynative_converts_weights=True),
        Family("telechat3", _MCORE, {}, "TeleChat3ForCausalLM", training_keys=_ROPE),
        Family("telechat3_moe", _MCORE, {}, "TeleChat3MoeForCausalLM", training_keys=_LATENT_TRAINING, predicts=False,
               has_experts=True, has_dense_layers=False),
        Family("glm4", _MCORE, {}, "Glm4ForCausalLM", has_only_qkv_bias=True),
        Family("glm4_moe", _MCORE, {}, "Glm4MoeForCausalLM", has_experts=True, has_dense_layers=False,
               has_only_qkv_bias=True),
    )
}
# fmt: on

# By dialect and family: the kinds of training whose estimate has been compared with MindSpore's dry run.
COMPARED = {
    ("legacy", "llama"): {"AdamW", "LoRA"},
    ("mcore", "qwen3"): {"AdamW", "LoRA", "optimizer swap", "activation swap"},
    ("mcore", "qwen3_moe"): {"AdamW"},
    ("mcore", "deepseek_v3"): {"AdamW", "Muon"},
}
# Hugging Face's families that legacy Llama can build, and what it must be told for each.
AS_LEGACY_LLAMA: dict[str, dict[str, Any]] = {"llama": {}, "qwen2": {"qkv_has_bias": True}}


def family_called(model_type: object) -> Family:
    """A family without a record gets only what its name says."""
    name = str(model_type or "").lower().removesuffix("config")
    guessed = Family(name, has_experts="moe" in name or "deepseek" in name, has_dense_layers="moe" not in name)
    return FAMILIES.get(name, guessed)
