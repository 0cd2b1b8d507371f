"""The model's own keys, and what its family can do."""

import re
from collections.abc import Iterator

from msctx.config import ParallelMode
from msctx.diagnostics import nearest, spell
from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.layout.job import Job
from msctx.rules.examples import MODEL
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.schema.releases import RELEASES, span

_LORA = {"pet_type": "lora", "lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0.0, "target_modules": ".*linear_qkv"}
_FROZEN = {"freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
_MCORE_LAYERS: tuple[str, ...] = ("output_layer", "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
_MCORE_LAYERS += ("experts", "gating", "eh_proj", "linear_q", "linear_k", "linear_v")
_LATENT_LAYERS: tuple[str, ...] = ("linear_qb", "linear_kvb", "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj")
_LATENT_LAYERS += ("linear_kv_down_proj", "linear_kv_up_proj")
_LORA_WEIGHTS = ("mindpet_delta_lora_a", "mindpet_delta_lora_b", "weight", "bias")
_LEGACY_LAYERS = ("tok_embeddings", "lm_head", "wq", "wk", "wv", "wo", "w_qkv", "w1", "w2", "w3", "w_gate_hidden")


def _is_built_in(job: Job) -> bool:
    """Whether MindFormers' own code builds the model, in a release like the one that confirmed these rules."""
    architecture = job.parts.architecture
    is_own = architecture.class_name and not job.registry.is_built_in(architecture)
    return job.model.family.is_known and not is_own and job.registry.release.is_tested


@rule(
    "error",
    bad={f"{MODEL}.hiden_dropout": 0.0},
    good={f"{MODEL}.hiden_dropout": None},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def model_key(job: Job) -> Findings:
    """Qwen3 refuses a key that it does not know. Other models ignore it, so there a misspelt key is a warning."""
    part, release = job.parts.model, job.registry.release
    signature = release.signature(part.role, part.class_name or job.model.family.name)
    if not signature.defaults or job.registry.own_signature(part) or part["auto_register"].given:
        return
    known = {*signature.defaults, *release.model_keys}
    refuses = job.is_mcore and job.model.family.refuses_unknown_keys and _is_built_in(job) and job.task.trains
    for name, setting in part.arguments.items():
        if name in known or name in job.model.stored:
            continue
        message = f"{part.class_name or job.model.family.name} has no key `{name}`"
        near = nearest(name, known - set(part.settings), cutoff=0.75 if refuses else 0.9)
        if near and (refuses or not any(name in each.model_keys for each in RELEASES.values())):
            yield renaming(setting, near, message, safe=False, confirmed=refuses)
        elif refuses:
            yield Finding(setting, message, {setting: None}, "remove it")


@rule(
    "error",
    bad={f"{MODEL}.init_method_std": 0.01},
    good={f"{MODEL}.init_method_std": None},
    dialects=(Mcore,),
    after_setup=True,
)
def model_keys_conflict(job: Job) -> Findings:
    """Two keys set one field of the model's TransformerConfig. The default of its Hugging Face name counts as one."""
    part, targets = job.parts.model, job.registry.release.model_keys
    if not _is_built_in(job):
        return
    defaults = job.registry.release.signature(part.role, job.model.family.name).defaults
    own_names = {targets[name]: name for name, value in defaults.items() if value is not None and targets.get(name)}
    for name, setting in part.arguments.items():
        own = own_names.get(targets.get(name), name)
        if own == name or name in defaults or not (name == targets[name] or job.model.family.refuses_unknown_keys):
            continue
        message = f"`{name}` and `{own}` set the same thing, and {job.model.family.name} always has `{own}`"
        if own in part.settings:
            yield Finding(setting, message, {setting: None}, "remove it", safe=part.get(own) == setting.value)
        else:
            yield renaming(setting, own, message, safe=True)


@rule(
    "error",
    bad={f"{MODEL}.model_type": "qwen2", f"{MODEL}.architectures": ["Qwen2ForCausalLM"]},
    good={f"{MODEL}.model_type": "qwen3", f"{MODEL}.architectures": ["Qwen3ForCausalLM"]},
    dialects=(Mcore,),
    after_setup=True,
)
def cannot_train(job: Job) -> Findings:
    """In this release, mcore supports this model only for inference, only for training, or not at all.

    Llama is only a legacy model.
    """
    part, release = job.parts.architecture, job.registry.release
    stored = job.model.stored.get("architectures")
    name = part.class_name or (str(stored[0]) if isinstance(stored, list) and stored else "")
    if not name or job.registry.own_signature(part) or part["auto_register"].given:
        return
    setting = part.class_setting if part.class_name else job.parts.top_level["pretrained_model_dir"]
    if not release.has(part.role, name) and release.has("models", name):
        yield Finding(setting, f"MindFormers {release.name} has no mcore {name}", advice="write a legacy config for it")
    elif job.task.run_mode.value == "predict" and not job.model.family.predicts:
        message = f"the mcore {name} of MindFormers {release.name} can only be trained"
        yield Finding(setting, message, advice="serve it with another framework", confirmed=release.name == "1.9")
    elif job.task.trains and release.model_inputs("mcore", name) is None:
        able = [each for each in RELEASES.values() if each.is_exact and each.model_inputs("mcore", name)]
        advice = f"use MindFormers {span(able)}" if able else "write a legacy config for it, or choose another family"
        yield Finding(setting, f"the mcore {name} of MindFormers {release.name} can only predict", advice=advice)


@rule("error", bad={f"{MODEL}.head_dim": 63}, good={f"{MODEL}.head_dim": 64}, dialects=GRAPH_TRAINER, after_setup=True)
def model_unsupported(job: Job) -> Findings:
    """The model does not support this value, alone or together with another of its keys."""
    if _is_built_in(job) and job.is_tested and job.task.trains:
        yield from _of_attention(job)
        yield from _of_mcore(job) if job.is_mcore else ()


def _of_attention(job: Job) -> Findings:
    model = job.model
    size = model.head_size.otherwise(None) or model.hidden.value // model.heads.value
    if job.parts.model.get("use_ring_attention") is True and job.is_mcore and job.mesh.cp == 1 and job.mesh.size > 1:
        ring = job.parts.model["use_ring_attention"]
        yield Finding(ring, "ring attention needs `context_parallel` above 1", {ring: False}, safe=True)
    if size % 2 and not model.latent.enabled.value:
        message = f"rotary embeddings (RoPE) need an even head size, but it is {size}"
        yield Finding(
            model.head_size if model.head_size.given else model.heads, message, advice="make the head size even"
        )
    if model.flash_attention.value and str(model.compute_dtype.value) in ("float32", "fp32"):
        message = "Ascend's flash attention computes in float16 or bfloat16"
        yield Finding(model.compute_dtype, message, {model.compute_dtype: "bfloat16"}, confirmed=False)


def _of_mcore(job: Job) -> Findings:
    part, model = job.parts.model, job.model
    for name, value, reason in _unsupported(job):
        if part[name].given and part.get(name) == value:
            yield Finding(part[name], f"`{name}` cannot be {spell(value)} {reason}", {part[name]: None}, "remove it")
    scaling = part.section("rope_scaling")
    if "yarn" in (scaling.get("type"), scaling.get("rope_type")) and model.family.refuses_unknown_keys:
        yield Finding(scaling.whole, "YaRN trains only with latent attention (MLA)", {scaling.whole: None}, "remove it")
    if job.parallel_mode is ParallelMode.AUTO_PARALLEL and model.flash_attention.value:
        yield Finding(
            job.parallelism.mode, "mcore's flash attention has no auto-parallel mode", {job.parallelism.mode: 1}
        )
    factor = part["mtp_loss_factor"]
    has_factor = any(part[name].given or name in model.stored for name in (factor.name, "mtp_loss_scaling_factor"))
    if model.latent.enabled.value and model.mtp_layers.given and model.mtp_layers.value and not has_factor:
        yield Finding(model.mtp_layers, f"an MTP layer needs `{factor.name}`", {factor: 0.3})
    if model.family.has_experts and model.experts.ffn.given:
        yield from _of_experts(job)


def _of_experts(job: Job) -> Findings:
    part, model = job.parts.model, job.model
    defaults = job.registry.release.signature(part.role, model.family.name).defaults
    grouped = part["moe_grouped_gemm"]
    if not grouped.otherwise(model.stored.get(grouped.name, defaults.get(grouped.name))):
        yield Finding(
            grouped if grouped.given else part.whole,
            "mcore trains experts only with `moe_grouped_gemm`",
            {grouped: True},
            safe=True,
        )
    if model.experts.per_token.otherwise(0) > model.experts.count.otherwise(2**31):
        message = f"a token cannot go to {model.experts.per_token.value} of {model.experts.count.value} experts"
        yield Finding(model.experts.per_token, message, advice="choose fewer experts for a token, or have more")


def _unsupported(job: Job) -> Iterator[tuple[str, object, str]]:
    yield "position_embedding_type", "learned_absolute", "in mcore's training"
    yield "compute_dtype", "int8", "in training"
    if job.model.latent.enabled.value:
        yield "apply_rope_fusion", True, "with latent attention (MLA)"
    if not job.model.family.has_experts and "swiglu" in str(job.parts.model.get("hidden_act")).lower():
        yield "gated_linear_unit", False, "with SwiGLU"
    if not job.model.latent.enabled.value and job.model.family.refuses_unknown_keys:
        yield "position_embedding_type", "yarn", "without latent attention (MLA)"
    if job.model.family.has_experts:
        yield "add_bias_linear", True, "in a model with experts"
    if job.model.family.refuses_unknown_keys:
        scores = [job.parts.model.get(name) for name in ("moe_router_score_function", "scoring_func")]
        yield from [] if "sigmoid" in scores else [("moe_router_enable_expert_bias", True, "without sigmoid scores")]


@rule(
    "error", bad={"optimizer.type": "Muon"}, good={"optimizer.type": "AdamW"}, dialects=GRAPH_TRAINER, after_setup=True
)
def muon_needs_latent(job: Job) -> Findings:
    """MindFormers' Muon works only on mcore models with multi-head latent attention (MLA), and float32 weights."""
    optimizer = job.parts.optimizer
    if optimizer in job.parts.used and optimizer.class_name == "Muon" and _is_built_in(job):
        defaults = job.registry.release.signature(job.parts.model.role, job.model.family.name).defaults
        if not job.is_mcore or not (job.model.latent.enabled.value or defaults.get("multi_latent_attention")):
            yield Finding(optimizer.class_setting, "Muon needs a model with latent attention (MLA)", advice="use AdamW")
        elif (dtype := job.model.parameter_dtype).value in ("bfloat16", "bf16"):
            yield Finding(dtype, "Muon cannot update bfloat16 weights", {dtype: "float32"})


@rule(
    "error",
    bad={f"{MODEL}.pet_config": _LORA},
    good={f"{MODEL}.pet_config": _LORA | _FROZEN},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def lora(job: Job) -> Findings:
    """LoRA's `target_modules` is a regular expression that must match a layer. mcore must be told what to freeze."""
    tuning = job.parts.tuning
    if tuning.role != "lora" or not _is_built_in(job) or not job.is_tested or not job.task.trains:
        return
    if job.is_mcore and not any(tuning.get(name) for name in _FROZEN):
        fix = {tuning[name]: patterns for name, patterns in _FROZEN.items()}
        yield Finding(tuning.whole, "LoRA needs `freeze_include` or `freeze_exclude`", fix)
    kept = tuning["freeze_exclude"]
    if job.is_mcore and tuning.get("freeze_include") == ("*",) and not _spares_adapters(kept.otherwise(())):
        yield Finding(kept if kept.given else tuning.whole, "every weight would be frozen", {kept: ["*lora*"]})
    targets, layers = tuning["target_modules"], _MCORE_LAYERS if job.is_mcore else _LEGACY_LAYERS
    layers += _LATENT_LAYERS if job.is_mcore and (job.model.latent.enabled.value or not job.model.hidden.given) else ()
    advice = f"write one such as '{'.*linear_qkv|.*linear_proj' if job.is_mcore else '.*wq|.*wk|.*wv'}'"
    if not targets.given:
        yield Finding(tuning.whole, "LoRA needs `target_modules`", advice=advice)
    elif isinstance(targets.value, str) and not _matches_any(targets.value, layers):
        yield Finding(targets, f"{spell(targets.value)} matches no layer of this model", advice=advice)


def _spares_adapters(patterns: object) -> bool:
    """Whether any pattern could name a weight. One that is no list is another rule's to report."""
    names = [f"decoder.layers.0.self_attention.mlp.{layer}.{end}" for layer in _MCORE_LAYERS for end in _LORA_WEIGHTS]
    words = (
        [word for pattern in patterns for word in re.findall("[a-z_]+", str(pattern))]
        if isinstance(patterns, tuple)
        else [""]
    )
    return any(word in name for word in words for name in names) or any("norm" in w or "embed" in w for w in words)


def _matches_any(pattern: str, names: tuple[str, ...]) -> bool:
    try:
        return any(re.match(pattern, name) for name in names)
    except (re.error, RecursionError, OverflowError):
        return False
