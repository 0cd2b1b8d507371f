"""The config.json with which transformers builds a job's model."""

from dataclasses import replace
from typing import Any

from msctx.config.tree import thaw
from msctx.diagnostics import some_of, to_yaml
from msctx.huggingface.architecture import NotCovered, architecture_of, with_defaults
from msctx.huggingface.differences import LEGACY_SCALINGS, legacy_rope, other_hyperparameters
from msctx.job import Job
from msctx.job.config_json import Stored, in_older_form
from msctx.job.families import family_called

_MCORE_FAMILIES = ("qwen3", "qwen3_moe")


def config_json_of(job: Job, base: Stored) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns it in the form that transformers 4 and 5 both read, and the values of `base` that the job has changed.

    Raises NotCovered for a model that transformers has no class for.
    """
    family = _family(job, base)
    is_new = base.get("model_type") != family
    config = {} if is_new else in_older_form(base)
    config |= {"model_type": family, "architectures": [family_called(family).architecture]}
    before = with_defaults(config)
    wanted = _sizes(job) | _rope(job, config)
    changed = {name: before[name] for name, value in wanted.items() if before[name] != value}
    config |= {name: value for name, value in wanted.items() if name in changed or is_new}
    if "num_hidden_layers" in changed:
        config.pop("layer_types", None)
    if not job.model.window.if_known() and config.get("use_sliding_window"):
        changed["use_sliding_window"] = True
        config |= {"use_sliding_window": False, "layer_types": None}
    if is_new and job.model.end_tokens.given:
        config["eos_token_id"] = thaw(job.model.end_tokens.value)
    if others := [each.message for each in other_hyperparameters(job, architecture_of(config, strict=False))]:
        raise NotCovered(f"transformers' {family} cannot be this job's model: {some_of(others)}")
    return config, {"model_type": base.get("model_type")} if is_new else changed


def _family(job: Job, base: Stored) -> str:
    """Legacy Llama also trains Qwen2, which differs in its biases."""
    code = job.model.code
    name = job.model.family.name
    if code.is_built_in and code.conversion and name in _MCORE_FAMILIES:
        return name
    if code.is_built_in and not code.conversion and name == "llama" and not job.model.expert_count:
        return "qwen2" if job.model.qkv_bias.value or base.get("model_type") == "qwen2" else "llama"
    covered = "MindFormers' own Qwen3, Qwen3-MoE and legacy Llama, which also trains Qwen2"
    raise NotCovered(f"export covers {covered}, and not {code.name or 'this model'}")


def _sizes(job: Job) -> dict[str, Any]:
    model = job.model
    sizes = {
        "vocab_size": model.vocab.value,
        "hidden_size": model.hidden.value,
        "num_hidden_layers": model.layers.value,
        "num_attention_heads": model.heads.value,
        "num_key_value_heads": model.kv_heads.value,
        "head_dim": model.values_per_head,
        "intermediate_size": model.ffn.value,
        "rms_norm_eps": model.norm_eps.value,
        "tie_word_embeddings": model.tied_embeddings.value,
    }
    if model.expert_count:
        sizes["num_experts"] = model.expert_count
        sizes["num_experts_per_tok"] = model.experts.per_token.value
        sizes["moe_intermediate_size"] = model.experts.ffn.value
        sizes["norm_topk_prob"] = bool(model.field("norm_topk_prob").if_known())
    return sizes


def _rope(job: Job, config: Stored) -> dict[str, Any]:
    """mcore trains these families with no scaling."""
    own = job.model.rope
    rope = replace(architecture_of(config, strict=False).rope, base=own.base.value, scaling={})
    if not job.model.code.conversion:
        if own.kind.if_known() not in (*LEGACY_SCALINGS, "NTK", "None", "rope", None):
            raise NotCovered(f"transformers has no RoPE like `{own.kind.name}: {to_yaml(own.kind.value)}`")
        rope = legacy_rope(job, rope)
    positions = max(own.positions.if_known() or rope.positions, job.model.sequence.value)
    return {"rope_theta": rope.base, "rope_scaling": thaw(rope.scaling) or None, "max_position_embeddings": positions}
