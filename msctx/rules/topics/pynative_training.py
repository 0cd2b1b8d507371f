"""What MindFormers 2's PyNative trainer refuses only once the cluster has started, or never."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from msctx.config.schema.pynative import CALLBACKS
from msctx.diagnostics import to_yaml
from msctx.job import Job
from msctx.job.families import FAMILIES, MCORE_LATENT_LAYERS, MCORE_LAYERS
from msctx.job.sections import Setting
from msctx.job.stages import layer_range
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.patterns import CELLS_OF_A_LAYER, lora_targets, why_no_expression
from msctx.rules.topics.pynative_fields import IN_A_PYNATIVE_FILE, typed

_BALANCING = ("aux_loss", "seq_aux_loss", "global_aux_loss")


@rule(
    "error",
    bad={"model.model_type": "qwen2", "model.architectures": "Qwen2ForCausalLM"},
    good={"model.model_type": "qwen3", "model.architectures": "Qwen3ForCausalLM"},
    **IN_A_PYNATIVE_FILE,
)
def pynative_model(job: Job) -> Findings:
    """Only some models have a PyNative class. They always run flash attention, and ignore `initializer_range`."""
    model = job.model
    if model.code.is_built_in and not model.family.in_pynative:
        known = ", ".join(name for name, family in FAMILIES.items() if family.in_pynative)
        message = f"MindFormers {job.registry.release.name} has no PyNative class for {model.family.name}"
        yield Finding(model.code.config.class_setting, message, advice=f"train it in graph mode; PyNative has {known}")
        return
    if model.flash_attention.given and not model.flash_attention.value and not model.latent.enabled.value:
        message = "flash attention would run all the same, on keys of the wrong shape"
        yield Finding(model.flash_attention, message, {model.flash_attention: True})
    if model.activation.if_known() == "swiglu" and not model.fused_activation.value:
        yield Finding(model.activation, "the PyNative model has `swiglu` only fused", {model.activation: "silu"})
    if model.code.is_tested and model.rope.kind.if_known() == "yarn" and not model.latent.enabled.value:
        yield Finding(model.rope.kind, "YaRN needs latent attention (MLA)", {model.rope.kind: "rope"})
    balancing = model.field("moe_router_load_balancing_type")
    weight = model.field("moe_aux_loss_coeff")
    if model.expert_count and weight.if_known() and balancing.if_known() not in _BALANCING:
        message = f"with `{weight.name}`, the balancing must be {' or '.join(_BALANCING)}"
        yield Finding(balancing if balancing.given else weight, message, {balancing: "seq_aux_loss"})


@rule("error", bad={"training.max_norm": 0}, good={"training.max_norm": 1.0}, **IN_A_PYNATIVE_FILE)
def pynative_optimizer(job: Job) -> Findings:
    """`max_norm: 0` does not turn clipping off: it multiplies every gradient by 0.

    The optimizer gets its learning rate from `lr_scheduler`, and its `weight_decay` must be written with a point.
    """
    if not job.task.trains:
        return
    norm = typed(job, "training", "max_norm")
    if norm.value <= 0:
        advice = "write 1.0; to clip nothing, write a large number such as 1.0e+9"
        yield Finding(norm, f"every gradient would be multiplied by {to_yaml(norm.value)}", {norm: 1.0}, advice)
    rate = job.field("optimizer", "learning_rate")
    if rate.given:
        yield Finding(rate, "the optimizer takes no `learning_rate`", {rate: None}, "give it to `lr_scheduler` alone")
    decay = typed(job, "optimizer", "weight_decay")
    if type(decay.value) is int and job.optimizer.name.value == "AdamW":
        yield Finding(decay, "`weight_decay` must be written with a point", {decay: float(decay.value)}, safe=True)
    betas = typed(job, "optimizer", "betas")
    if job.optimizer.name.value == "AdamW" and (len(betas.value) != 2 or not all(0 < each < 1 for each in betas.value)):
        yield Finding(betas, "`betas` must be two numbers between 0 and 1", {betas: [0.9, 0.95]})


@rule("error", bad={"callbacks": [{"type": "MFLossMonitor"}]}, good={"callbacks": None}, **IN_A_PYNATIVE_FILE)
def pynative_callbacks(job: Job) -> Findings:
    """The callbacks of graph mode fail at the first step. The trainer logs the loss and saves by itself."""
    for index, callback in enumerate(typed(job, "callbacks").value):
        if (name := callback.get("type")) not in CALLBACKS and job.registry.release.has("callback", str(name)):
            setting = job.field("callbacks", str(index))
            yield Finding(setting, f"{name} is a callback of graph mode", {setting: None}, "remove it")


@rule("error", bad={"checkpoint.enable_save": True}, good={"checkpoint.save_path": "saves"}, **IN_A_PYNATIVE_FILE)
def pynative_checkpoint(job: Job) -> Findings:
    """Saving is on by default, and needs `save_path`.

    A `load_path` that is empty makes the trainer warn, and then train from random weights.
    """
    saves = typed(job, "checkpoint", "enable_save")
    folder = typed(job, "checkpoint", "save_path")
    if saves.value and not folder.value and job.task.trains:
        yield Finding(saves if saves.given else folder, "saving needs `save_path`", {folder: "./output/checkpoint"})
    adapters = typed(job, "checkpoint", "save_trainable_only")
    base = typed(job, "checkpoint", "base_load_path")
    if adapters.value and not (base.value or "").strip():
        yield Finding(adapters, f"it needs `{base.name}`", advice="name the folder of the frozen weights there")
    weights = job.weights
    if weights and weights.path and weights.path.is_dir() and not any(weights.path.iterdir()):
        yield Finding(
            weights.setting, f"{weights.name} is empty, so the weights would stay random", advice="correct it"
        )


@rule(
    "error",
    bad={"checkpoint.load_path": "same_model", "checkpoint.no_load_optim": True, "model.hidden_size": 512},
    good={"checkpoint.load_path": None},
    **IN_A_PYNATIVE_FILE,
)
def pynative_weights(job: Job) -> Findings:
    """Of the PyNative classes, only DeepSeek-V4's can load Hugging Face's weights, since 2.1, and never to resume."""
    model = job.model
    release = job.registry.release
    resume = job.checkpoints.resume
    if not model.code.is_built_in:
        return
    for weights in job.inputs:
        if weights.content != "weights" or not weights.path or not any(weights.path.glob("*model.safetensors*")):
            continue
        if not (model.family.pynative_converts_weights and release.since("2.1")):
            message = (
                f"the PyNative {model.family.name} of MindFormers {release.name} cannot load Hugging Face's weights"
            )
            advice = "name a save of this trainer, or load them in graph mode (`msctx migrate --to mcore`)"
            yield Finding(weights.setting, message, advice=advice)
        elif job.task.trains and job.checkpoints.resumes and weights.setting.key == job.checkpoints.load.key:
            yield Finding(weights.setting, "Hugging Face's weights hold no optimizer state", {resume: True})


@rule(
    "error",
    bad={"lora_config.target_modules": "q_proj"},
    good={"lora_config.target_modules": ".*linear_qkv"},
    **IN_A_PYNATIVE_FILE,
)
def pynative_sections(job: Job) -> Findings:
    """LoRA needs a pattern that matches a layer, a prediction its `inference`, and the profiler steps in order."""
    targets = job.model.tuning.targets
    if job.model.tuning.section.given:
        if targets.otherwise("").strip():
            yield from lora_targets(targets, _adapts_a_layer, ".*linear_qkv")
        else:
            yield Finding(targets, f"LoRA needs `{targets.name}`", advice="write one such as '.*linear_qkv'")
    if job.task.predicts and not job.field("inference").given:
        yield Finding(job.task.run_mode, "a prediction needs an `inference` section", advice="add it")
    first = typed(job, "profiler", "start_step")
    last = typed(job, "profiler", "end_step")
    if first.value > last.value > 0:
        yield Finding(first, f"the profiler would start after its `{last.name}`", {last: first.value})


def _adapts_a_layer(pattern: re.Pattern[str]) -> bool:
    layers = (*MCORE_LAYERS.values(), *MCORE_LATENT_LAYERS.values(), "linear_q", "output_layer", "experts")
    names = (f"decoder.layers.0.{cell}.{layer}" for layer in layers for cell in ("self_attention", "mlp"))
    return "linear_" in pattern.pattern or any(re.search(pattern.pattern.strip(), name) for name in names)


@rule("error", bad={"recompute.mode": "full"}, good={"recompute.full_recompute_layer": ["0-1"]}, **IN_A_PYNATIVE_FILE)
def pynative_recompute(job: Job) -> Findings:
    """The mode `full` needs a list of layers, and `select` a mapping of modules to such lists. Ranges must rise.

    It warns where nothing would be recomputed: without a mode, for a pattern that matches nothing, and on one rank.
    """
    mode = typed(job, "recompute", "mode")
    whole = typed(job, "recompute", "full_recompute_layer")
    modules = typed(job, "recompute", "select_module")
    if mode.value not in ("full", "select"):
        if (whole.value or modules.value) and not mode.given:
            message = "without `mode`, nothing is recomputed"
            written = whole if whole.value else modules
            yield Finding(written, message, {mode: "full" if whole.value else "select"}, confirmed=False)
    elif mode.value == "full" and not whole.value:
        yield Finding(mode, f"the mode `full` needs `{whole.name}`", {whole: [f"0-{job.model.layers.value - 1}"]})
    elif mode.value == "select" and not modules.value:
        yield Finding(mode, f"the mode `select` needs `{modules.name}`", advice="add it, as in `mlp: [0-3]`")
    else:
        yield from _ranges(job, whole, whole.value or ())
        yield from _modules(job, modules)
        yield from _on_one_rank(job, mode)
    communication = typed(job, "recompute_comm", "enable")
    modules = typed(job, "recompute_comm", "select_module")
    if communication.value and not modules.value:
        yield Finding(communication, f"it needs `{modules.name}`", {communication: False})


@rule(
    "error",
    bad={"swap": {"enable": True, "layer_swap": [{"layers": ["0-1"]}]}},
    good={"swap.layer_swap": [{"layers": ["0"]}]},
    **IN_A_PYNATIVE_FILE,
)
def pynative_swap(job: Job) -> Findings:
    """Swapped layers are fetched `default_prefetch` layers ahead, so the last ones cannot be swapped.

    Only the first entry of `layer_swap` counts.
    """
    if not job.recompute.swap.value:
        return
    ahead = typed(job, "swap", "default_prefetch")
    if not 0 < ahead.value < _all_layers(job):
        yield Finding(ahead, f"`{ahead.name}` must be from 1 to {_all_layers(job) - 1}", {ahead: 1})
        return
    for name, keys in (("layer_swap", ("layers",)), ("op_swap", ("op_name", "layers"))):
        setting = job.field("swap", name)
        entries = setting.value or ()
        if not isinstance(entries, tuple) or not all(
            isinstance(each, Mapping) and each.keys() >= set(keys) for each in entries
        ):
            yield Finding(setting, f"`{name}` must be a list, each with {' and '.join(keys)}", advice="write it so")
            continue
        for entry in entries:
            yield from _ranges(job, setting, entry["layers"], ahead.value)
        if name == "layer_swap" and len(entries) > 1:
            yield Finding(setting, "only its first entry counts", advice="put all the layers there", confirmed=False)
    yield from _on_one_rank(job, job.recompute.swap)


def _all_layers(job: Job) -> int:
    return job.model.layers.value + job.model.mtp_layers.value


def _ranges(job: Job, setting: Setting[Any], texts: object, ahead: int = 0) -> Findings:
    last = _all_layers(job) - 1 - ahead
    advice = "write a list such as [0-3, 5]"
    try:
        if not isinstance(texts, tuple):
            raise ValueError(f"{to_yaml(texts)} is not a list")
        ranges = list(map(layer_range, texts))
    except ValueError as error:
        yield Finding(setting, str(error), advice=advice)
        return
    if any(later.start < earlier.stop for earlier, later in pairwise(ranges)):
        yield Finding(setting, "the ranges must rise, and not overlap", advice=advice)
    elif ranges and ranges[-1][-1] > last:
        yield Finding(setting, f"layer {ranges[-1][-1]} is past the last that it can name, {last}", advice=advice)


def _modules(job: Job, setting: Setting[Any]) -> Findings:
    if setting.value is not None and not isinstance(setting.value, Mapping):
        yield Finding(setting, f"`{setting.name}` must map modules to layers", advice="write it as `mlp: [0-3]`")
        return
    for pattern, layers in (setting.value or {}).items():
        yield from _ranges(job, setting, layers)
        if job.model.family.sized_in and not _may_match(str(pattern)):
            message = f"{to_yaml(pattern)} matches no module of a layer, so it recomputes nothing"
            yield Finding(setting, message, advice="start it with self_attention or mlp", confirmed=False)


def _may_match(pattern: str) -> bool:
    """Only the first name is judged. A pattern that begins with a wildcard may match at any depth."""
    first = re.split(r"\\?\.(?=[a-z])", pattern)[0]
    is_open = first.startswith(".") or why_no_expression(first) is not None
    return is_open or any(re.fullmatch(first, cell) for cell in CELLS_OF_A_LAYER)


def _on_one_rank(job: Job, setting: Setting[Any]) -> Findings:
    if job.ranks == 1:
        yield Finding(
            setting, "on one rank the trainer ignores it", advice="count on all the activations", confirmed=False
        )
