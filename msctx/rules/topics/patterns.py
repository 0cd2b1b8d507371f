"""Patterns that choose layers or weights by name."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch

from msctx.diagnostics import to_yaml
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
_LORA_WEIGHTS = ("mindpet_delta_lora_a", "mindpet_delta_lora_b", "weight", "bias")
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
    yield from (f"decoder.layers.{layer}.{name}" for layer in range(model.layers.value) for name in inside)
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
        if frozen.otherwise(()) == ("*",) and not _spares_adapters(kept.otherwise(())):
            yield Finding(kept if kept.given else tuning.section, "every weight would be frozen", {kept: ["*lora*"]})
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


def _spares_adapters(patterns: tuple[str, ...]) -> bool:
    """Whether any pattern could name a weight."""
    names = [f"decoder.layers.0.self_attention.mlp.{layer}.{end}" for layer in _MCORE_LAYERS for end in _LORA_WEIGHTS]
    words = [word for pattern in patterns for word in re.findall("[a-z_]+", pattern)]
    return any(word in name for word in words for name in names) or any("norm" in w or "embed" in w for w in words)
