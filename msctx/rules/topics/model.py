"""The model's own keys, and what its family can do."""

from collections.abc import Iterator, Mapping
from typing import Any

from msctx.config import ParallelMode
from msctx.config.schema.releases import RELEASES, span
from msctx.config.tree import thaw
from msctx.diagnostics import Fix, nearest, to_yaml
from msctx.dialects import ANY_TRAINER, Mcore, PyNative
from msctx.dialects.keys.sections import Section
from msctx.dialects.keys.unread import meaning_of
from msctx.job import Job
from msctx.job.model import Model
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.rules.topics.examples import MODEL


def _is_built_in(job: Job) -> bool:
    """Whether MindFormers' own code builds the model, in a release like the one that confirmed these rules."""
    return job.model.code.is_built_in and job.registry.release.is_tested


def _keys_of(job: Job) -> dict[str, Setting[Any]]:
    code = job.model.code
    more = job.model.experts.section.arguments if code.is_compiled_mcore else {}
    return code.config.arguments | more


@rule(
    "error",
    bad={f"{MODEL}.hiden_dropout": 0.0},
    good={f"{MODEL}.hiden_dropout": None},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def model_key(job: Job) -> Findings:
    """Qwen3 refuses a key that it does not know, and up to MindFormers 1.8 every mcore model does."""
    code = job.model.code
    release = job.registry.release
    part = code.config
    signature = release.signature(part.role, part.class_name or job.model.family.name)
    if not signature.defaults or job.registry.own_signature(part) or part.own_source.given:
        return
    known = {*signature.defaults, *release.model_keys}
    is_strict = code.conversion and code.conversion.refuses(trains=job.task.trains)
    refuses = bool(is_strict) and code.is_built_in and release.since("1.7") and code.is_compiled
    for name, setting in _keys_of(job).items() if refuses else ():
        if name in known or name in job.model.stored:
            continue
        message = f"{part.class_name or job.model.family.name} has no key `{name}`"
        meaning = meaning_of(job, setting, Section(part, frozenset()))
        if near := nearest(name, known - set(part.settings), cutoff=0.9 if meaning and meaning.key else 0.75):
            yield renaming(setting, near, message)
        elif meaning and meaning.key:
            yield Finding(setting, message, advice=f"set `{meaning.key}` instead")
        else:
            yield Finding(setting, message, {setting: None}, "remove it")


@rule(
    "error",
    bad={f"{MODEL}.init_method_std": 0.01},
    good={f"{MODEL}.init_method_std": None},
    dialects=(Mcore, PyNative),
    after_setup=True,
)
def model_keys_conflict(job: Job) -> Findings:
    """Two keys set one field of the model's TransformerConfig. The default of its Hugging Face name counts as one."""
    part = job.model.code.config
    targets = job.registry.release.model_keys
    if not _is_built_in(job) or not job.model.code.conversion or not job.model.code.is_tested:
        return
    defaults = job.registry.release.signature(part.role, job.model.family.name).defaults
    is_strict = job.model.code.conversion.refuses_others_in_training
    own_names = {targets[name]: name for name, value in defaults.items() if value is not None and targets.get(name)}
    own_names |= {name: name for name in part.arguments if targets.get(name) == name and name not in own_names}
    yield from _set_by_the_trainer(job)
    for name, setting in _keys_of(job).items():
        own = own_names.get(targets.get(name), name)
        if own == name or name in defaults or not (name == targets[name] or is_strict):
            continue
        message = f"`{name}` and `{own}` set the same thing"
        if own in defaults:
            message += f", and {job.model.family.name} always has `{own}`"
        if own in part.settings:
            yield Finding(setting, message, {setting: None}, "remove it", safe=part[own].value == setting.value)
        elif name in part.settings:
            yield Finding(setting, message, Fix.renaming(setting.key, part[own].key, thaw(setting.value), safe=True))
        else:
            yield Finding(setting, message, {setting: None, part[own]: setting.value}, f"write it as `{part[own].key}`")


def _set_by_the_trainer(job: Job) -> Findings:
    """In graph mode it hands the model the keys of its parallel and recompute sections."""
    code = job.model.code
    if not code.conversion or not code.is_compiled or not job.task.trains:
        return
    fields = code.conversion.fields
    sections = job.registry.release.closed_sections
    names = ((section, name) for section in ("parallel_config", "recompute_config") for name in sections[section])
    homes = {fields[name]: f"{section}.{name}" for section, name in names if name in fields}
    for name, setting in code.config.arguments.items():
        if home := homes.get(fields.get(name, "")):
            fix = Fix({setting.key: None, home: thaw(setting.value)})
            yield Finding(setting, f"`{name}` and `{home}` set the same thing", fix, f"write it as `{home}`")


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
    part = job.model.code.architecture
    name = job.model.code.name
    release = job.registry.release
    if not name or job.registry.own_signature(part) or part.own_source.given:
        return
    setting = part.class_setting if part.class_name else job.checkpoints.model_folder
    if not release.has(part.role, name) and release.has("models", name):
        yield Finding(setting, f"MindFormers {release.name} has no mcore {name}", advice="write a legacy config for it")
    elif job.task.run_mode.value == "predict" and not job.model.family.predicts:
        message = f"the mcore {name} of MindFormers {release.name} can only be trained"
        yield Finding(setting, message, advice="serve it with another framework", confirmed=release.name == "1.9")
    elif job.task.trains and job.model.code.inputs is None:
        able = [each for each in RELEASES.values() if each.is_exact and each.model_inputs("mcore", name)]
        advice = f"use MindFormers {span(able)}" if able else "write a legacy config for it, or choose another family"
        yield Finding(setting, f"the mcore {name} of MindFormers {release.name} can only predict", advice=advice)


@rule(
    "warning",
    bad={f"{MODEL}.architectures": ["Qwen3ForCausalLM"]},
    good={f"{MODEL}.architectures": ["Qwen3MoeForCausalLM"]},
    example="moe",
    dialects=(Mcore,),
)
def model_class(job: Job) -> Findings:
    """`architectures` names a class of another family than `model_type`, so the model ignores part of its config.

    A dense class with the config of a mixture of experts runs, and trains no expert. It fails a rehearsal.
    """
    code = job.model.code
    own = code.conversion.architecture if code.conversion else ""
    if own and code.architecture.class_name not in ("", own) and job.registry.is_built_in(code.architecture):
        setting = code.architecture.class_setting
        yield Finding(setting, f"{code.name} is not the class of {job.model.family.name}", {setting: own})


@rule("error", bad={f"{MODEL}.head_dim": 63}, good={f"{MODEL}.head_dim": 64}, dialects=ANY_TRAINER, after_setup=True)
def model_unsupported(job: Job) -> Findings:
    """The model does not support this value, alone or together with another of its keys."""
    if _is_built_in(job) and job.model.code.is_tested and job.task.trains:
        yield from _of_attention(job)
        yield from _of_mcore(job) if job.model.code.is_compiled_mcore else ()
        if job.model.code.conversion and job.model.family.has_experts and job.model.experts.ffn.is_known:
            yield from _of_experts(job)


def _of_attention(job: Job) -> Findings:
    model = job.model
    size = model.values_per_head
    ring = model.compressed_masks[0]
    if ring.value and model.code.is_compiled_mcore and job.mesh.cp == 1 and job.mesh.size > 1:
        yield Finding(ring, "ring attention needs `context_parallel` above 1", {ring: False})
    if size % 2 and not model.latent.enabled.value:
        message = f"rotary embeddings (RoPE) need an even head size, but it is {size}"
        yield Finding(
            model.head_size if model.head_size.given else model.heads, message, advice="make the head size even"
        )
    if model.flash_attention.value and model.compute_dtype.if_known() in ("float32", "fp32"):
        message = "Ascend's flash attention computes in float16 or bfloat16"
        yield Finding(model.compute_dtype, message, {model.compute_dtype: "bfloat16"}, confirmed=False)


def _of_mcore(job: Job) -> Findings:
    model = job.model
    for setting, value, reason in _unsupported(job):
        if setting.given and setting.value == value:
            yield Finding(
                setting, f"`{setting.name}` cannot be {to_yaml(value)} {reason}", {setting: None}, "remove it"
            )
    yield from _of_rope_scaling(model)
    if job.parallel_mode is ParallelMode.AUTO_PARALLEL and model.flash_attention.value:
        mode = job.parallelism.mode
        yield Finding(mode, "mcore's flash attention has no auto-parallel mode", {mode: 1})
    factor = model.mtp_loss_factor
    if model.latent.enabled.value and model.layers.is_known and model.mtp_layers.value and factor.state == "absent":
        place = model.mtp_layers if model.mtp_layers.given else model.code.config.whole
        yield Finding(place, f"an MTP layer needs `{factor.name}`", {factor: 0.3})


def _of_rope_scaling(model: Model) -> Findings:
    rope = model.rope
    written = model.rope.scaling.if_known()
    if rope.scaling_kind and (rope.scaling_kind != "yarn" or not model.latent.enabled.value):
        message = f"`rope_scaling` is {rope.scaling_kind}, and mcore trains only YaRN, with latent attention (MLA)"
        advice = "set `rope_scaling: null` in the config, if this model can be trained without it"
        yield Finding(rope.scaling, message, {rope.scaling: None} if "rope_scaling" not in model.stored else {}, advice)
    elif isinstance(written, Mapping):
        if written and "factor" not in written:
            yield Finding(rope.scaling, "`rope_scaling` needs a `factor`", advice="add it")
    elif written not in (None, "None"):
        crashes = isinstance(written, int | float) and not model.latent.enabled.value  # otherwise it is passed over
        message = f"`rope_scaling` cannot be {to_yaml(written)}: it is a section with `type` and `factor`, or null"
        yield Finding(rope.scaling, message, {rope.scaling: None}, "remove it", confirmed=crashes)


def _of_experts(job: Job) -> Findings:
    experts = job.model.experts
    config = job.model.code.config
    grouped = experts.grouped_gemm
    common_names = job.registry.release.model_keys
    if not grouped.value:
        message = "mcore trains experts only with `moe_grouped_gemm`"
        if older := next(
            (
                each
                for name, each in config.settings.items()
                if common_names.get(name) == grouped.name and name != grouped.name
            ),
            None,
        ):
            message += f", and since MindFormers 1.9 this model no longer reads `{older.name}`"
            yield Finding(older, message, Fix.renaming(older.key, grouped.key, True, safe=True))
        else:
            yield Finding(grouped if grouped.given else config.whole, message, {grouped: True}, safe=True)
    if experts.per_token.otherwise(0) > experts.count.otherwise(2**31):
        message = f"a token cannot go to {experts.per_token.value} of {experts.count.value} experts"
        place = experts.per_token if experts.per_token.given else experts.count
        yield Finding(place, message, advice="choose fewer experts for a token, or have more")


def _unsupported(job: Job) -> Iterator[tuple[Setting[object], object, str]]:
    model = job.model
    yield model.rope.kind, "learned_absolute", "in mcore's training"
    yield model.compute_dtype, "int8", "in training"
    yield from ((model.field("rotary_dtype"), name, "in mcore's training") for name in ("float16", "fp16"))
    yield model.field("post_process"), False, "in training, since the model then has no output layer"
    if (
        model.code.conversion
        and "kv_lora_rank" not in model.code.conversion.defaults
        and job.model.code.config.class_name
    ):
        yield model.latent.enabled, True, "in this family"
    if not model.latent.enabled.value:
        yield model.rope.kind, "yarn", "without latent attention (MLA)"
        if model.rope.kind.if_known() == "rope":
            yield model.field("rotary_interleaved"), True, "in mcore's training"
    if not model.family.has_experts and "swiglu" in str(model.activation.if_known()).lower():
        yield model.gated, False, "with SwiGLU"
    if model.experts.score_function.if_known() == "softmax":
        yield model.experts.has_bias, True, "without sigmoid scores"
        if model.experts.has_bias.if_known() and not model.experts.has_bias.given:
            yield model.experts.score_function, "softmax", "with the router's bias, which this model has by default"
        if not model.field("moe_router_pre_softmax").if_known():
            yield model.experts.per_token, 1, "with softmax scores, unless `moe_router_pre_softmax` is on"


@rule("error", bad={"optimizer.type": "Muon"}, good={"optimizer.type": "AdamW"}, dialects=ANY_TRAINER, after_setup=True)
def muon_needs_latent(job: Job) -> Findings:
    """Muon needs a model with latent attention (MLA) that is not legacy, and in graph mode float32 weights."""
    name = job.optimizer.name
    if job.task.trains and name.if_known() == "Muon" and _is_built_in(job):
        if not job.model.code.conversion or not job.model.latent.enabled.value:
            yield Finding(name, "Muon needs a model with latent attention (MLA)", advice="use AdamW")
        elif job.model.parameter_dtype.value in ("bfloat16", "bf16") and job.model.code.is_compiled:
            dtype = job.model.parameter_dtype
            yield Finding(dtype, "Muon cannot update bfloat16 weights", {dtype: "float32"})
