"""Patterns that choose layers or weights by name."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch

from msctx.diagnostics import some_of, to_yaml
from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.job import Job
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import FROZEN, LORA, MODEL, RATE

_ATTENTION = ("linear_qkv", "linear_proj", "linear_q", "linear_k", "linear_v")
_LATENT: tuple[str, ...] = (
    "linear_qb",
    "linear_kvb",
    "linear_q_proj",
    "linear_q_down_proj",
    "linear_q_up_proj",
    "linear_kv_down_proj",
    "linear_kv_up_proj",
)
_MLP = ("linear_fc1", "linear_fc2", "gating")
_EXPERTS = ("experts.weight1", "experts.weight2", "router.weight", "shared_experts.linear_fc1.weight")
_MCORE_LAYERS = ("output_layer", *_ATTENTION, *_MLP, "experts", "eh_proj")
_LEGACY_LAYERS = ("tok_embeddings", "lm_head", "wq", "wk", "wv", "wo", "w_qkv", "w1", "w2", "w3", "w_gate_hidden")
_LORA_WEIGHTS = ("lora_A.weight", "lora_B.weight", "mindpet_delta_lora_a", "mindpet_delta_lora_b")
_WRAPPERS = ("model", "lora_model", "network")  # a name may also begin with the cells around the model
CELLS_OF_A_LAYER = [
    "input_layernorm",
    "self_attention",
    "pre_cross_attn_layernorm",
    "cross_attention",
    "mlp",
    "pre_mlp_layernorm",
    "hidden_states_dropout",
    "add",
    "add_bias",
    "cast",
]
_NAMES_OF_HUGGING_FACE = re.compile("embed_tokens|self_attn|[qkvo]_proj|(gate|up|down)_proj|lm_head|^model")


@rule(
    "error",
    bad={"recompute_config.select_recompute": ["*.mlp"]},
    good={"recompute_config.select_recompute": ["mlp"]},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def recompute_pattern(job: Job) -> Findings:
    """The names in `select_recompute` are regular expressions, with `\\.` between a cell and what is inside it.

    One that matches no cell of an mcore layer is a warning: nothing is recomputed for it.
    """
    if not job.task.trains:
        return
    is_mcore = job.model.code.conversion and job.model.code.is_built_in
    for setting in (job.recompute.select, job.recompute.communication):
        for pattern in _texts(setting):
            parts = pattern.split(r"\.")
            if problem := next(filter(None, map(why_no_expression, parts)), None):
                message = f"{to_yaml(pattern)} is no regular expression: {problem}"
                yield Finding(setting, message, advice=r"write `.*` for any name, as in 'mlp\..*'")
            elif is_mcore and not any(re.fullmatch(parts[0], cell) for cell in CELLS_OF_A_LAYER):
                message = f"{to_yaml(pattern)} matches no cell of a layer, so it recomputes nothing"
                yield Finding(setting, message, advice="start it with self_attention or mlp", confirmed=False)


@rule(
    "error",
    bad={"grouped_lr_schedule": {"default": RATE, "grouped": [RATE | {"params": ["embed_tokens"]}]}},
    good={"grouped_lr_schedule.grouped": [RATE | {"params": ["embedding*"]}]},
    dialects=(Mcore,),
    after_setup=True,
)
def grouped_rates(job: Job) -> Findings:
    """Each group of `grouped_lr_schedule` lists `params`: parts of weights' names, or patterns with `*`.

    At least one of them must match a weight, by mcore's names and not Hugging Face's.
    """
    if not job.task.trains:
        return
    for group in job.schedule.groups:
        setting = group["params"]
        if not isinstance(setting.otherwise(None), tuple) or not setting.value:
            place = setting if setting.given else group.whole
            yield Finding(place, "a group needs a list of `params`", advice="write one such as ['embedding*']")
        elif job.model.code.is_built_in and not job.model.tuning.section.given:
            patterns = list(_texts(setting))
            if not any(each in name or fnmatch(name, each) for name in _weights(job) for each in patterns):
                is_sure = not job.model.family.has_experts or all(map(_NAMES_OF_HUGGING_FACE.search, patterns))
                advice = "write mcore's names, such as embedding*, *self_attention* or output_layer*"
                yield Finding(setting, f"{to_yaml(patterns)} matches no weight", advice=advice, confirmed=is_sure)


def _weights(job: Job) -> Iterator[str]:
    """Every name that a weight of such a model can have."""
    model = job.model
    attention = (*_ATTENTION, *(_LATENT if model.latent.enabled.value else ()), "q_layernorm", "k_layernorm")
    cells = ["input_layernorm", "pre_mlp_layernorm", *(f"self_attention.{name}" for name in attention)]
    cells += [f"mlp.{name}" for name in _MLP]
    inside = [f"{cell}.{end}" for cell in cells for end in ("weight", "bias")]
    inside += [f"mlp.{name}" for name in _EXPERTS if model.family.has_experts]
    yield from ("embedding.word_embeddings.weight", "decoder.final_layernorm.weight", "output_layer.weight")
    layers = range(model.layers.otherwise(1))
    yield from (f"decoder.layers.{layer}.{name}" for layer in layers for name in inside)
    yield from (f"mtp.layers.0.transformer_layer.{name}" for name in inside if model.mtp_layers.value)


def _texts(setting: Setting[object]) -> Iterator[str]:
    value = setting.if_known()
    return (each for each in (value if isinstance(value, tuple | Mapping) else ()) if isinstance(each, str))


def why_no_expression(pattern: str) -> str | None:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        return str(error)
    return None


@rule(
    "error",
    bad={f"{MODEL}.pet_config": LORA},
    good={f"{MODEL}.pet_config": LORA | FROZEN},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def lora(job: Job) -> Findings:
    """LoRA's `target_modules` is a regular expression that must match a layer. mcore must be told what to freeze."""
    tuning = job.model.tuning
    model = job.model
    is_tested = model.code.is_built_in and model.code.is_tested and job.registry.release.is_tested
    if not tuning.is_lora or not is_tested or not job.task.trains:
        return
    frozen = tuning.frozen
    kept = tuning.unfrozen
    targets = tuning.targets
    layers: tuple[str, ...] = _LEGACY_LAYERS
    example = ".*wq|.*wk|.*wv"
    if not tuning.freezes_by_itself:
        may_be_latent = model.latent.enabled.value or not model.hidden.is_known
        layers = _MCORE_LAYERS + (_LATENT if may_be_latent else ())
        example = ".*linear_qkv|.*linear_proj"
        if not frozen.otherwise(()) and not kept.otherwise(()):
            fix = {frozen: ["*"], kept: ["*lora*"]}
            yield Finding(tuning.section, "LoRA needs `freeze_include` or `freeze_exclude`", fix)
        if frozen.otherwise(()) == ("*",) and not _names_a_weight(job, kept.otherwise(())):
            message = "every weight would be frozen: `freeze_exclude` takes patterns with `*`, not regular expressions"
            yield Finding(kept if kept.given else tuning.section, message, {kept: ["*lora*"]})
        if not _names_a_weight(job, frozen.otherwise(())) and (frozen.given or kept.given):
            message = "`freeze_include` matches no weight, so all of them are trained; it takes patterns with `*`"
            yield Finding(frozen if frozen.given else kept, message, {frozen: ["*"]})
    if targets.state == "absent":
        yield Finding(tuning.section, "LoRA needs `target_modules`", advice=f"write one such as '{example}'")
    else:
        yield from lora_targets(targets, lambda pattern: any(map(pattern.match, layers)), example)


def lora_targets(targets: Setting[str], adapts_a_layer: Callable[[re.Pattern[str]], bool], example: str) -> Findings:
    """Both trainers take a regular expression, but each holds it against other names."""
    pattern = targets.value
    advice = f"write one such as '{example}'"
    if problem := why_no_expression(pattern):
        yield Finding(targets, f"{to_yaml(pattern)} is no regular expression: {problem}", advice=advice)
    elif not adapts_a_layer(re.compile(pattern)):
        yield Finding(targets, f"{to_yaml(pattern)} matches no layer of this model", advice=advice)
    elif "(" not in pattern:
        parts = (part for part in pattern.split("|") if not why_no_expression(part))
        idle = [part for part in parts if _NAMES_OF_HUGGING_FACE.search(part) and not adapts_a_layer(re.compile(part))]
        if idle:
            message = f"{some_of(idle)} is Hugging Face's name, and matches no layer of this model"
            yield Finding(targets, message, advice=advice, confirmed=False)


def _names_a_weight(job: Job, patterns: tuple[str, ...]) -> bool:
    """These patterns are a shell's, and must match a whole name."""
    weights = list(_weights(job))
    cells = [name.removesuffix(".weight") for name in weights]
    names = [*weights, *(f"{cell}.{adapter}" for cell in cells for adapter in _LORA_WEIGHTS)]
    return any(fnmatch(name, each) or each.startswith(_WRAPPERS) for each in patterns for name in names)
