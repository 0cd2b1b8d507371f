"""What the names of weights say, and the shapes that a model gives them: Hugging Face's, mcore's and legacy ones."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from msctx.config import UnknownValue
from msctx.job.sections import Model

Shape = tuple[int, ...]

# What a parameter is for, by its name.
ADAPTER = re.compile(r"lora_|mindpet|prefix_encoder|prompt_encoder")
COUNTER = re.compile(r"accu_grads|fi_accu|fi_parameter|zeros_|_cache|_device_local_|expert_load|max_logits_val")
OPTIMIZER_STATE = re.compile(r"adam_[mv]|exp_avg|moment|muon_m|^accum\.|optimizer")
TRAINING_STATE = re.compile(
    rf"{OPTIMIZER_STATE.pattern}|global_|_num$|_scale$|scale_sense|_step$|learning_rate|random_op|inv_freq"
)

_LAYER = re.compile(r"(?:model\.|decoder\.)+layers\.(\d+)\.")
_EMBEDDING = re.compile(
    r"(model\.)?(embed_tokens\.weight|tok_embeddings\.embedding_weight|embedding\.word_embeddings\.weight)"
)


def _attention_output(model: Model) -> Shape:
    latent = model.latent
    values = latent.value_size.value if latent.enabled.value else model.values_per_head
    return model.hidden.value, model.heads.value * values


def _query(model: Model) -> Shape | None:
    return None if model.latent.enabled.value else (model.heads.value * model.values_per_head, model.hidden.value)


def _key(model: Model) -> Shape | None:
    return None if model.latent.enabled.value else (model.kv_heads.value * model.values_per_head, model.hidden.value)


def _feed_forward_output(model: Model) -> Shape:
    return model.hidden.value, model.ffn.value


def _router(model: Model) -> Shape:
    return model.expert_count, model.hidden.value


# By a weight's name within its layer. Tensor parallelism splits the columns of these two, and the rows of the others.
ATTENTION_OUTPUTS = ("self_attention.linear_proj.weight", "attention.wo.weight")
FEED_FORWARD_OUTPUTS = ("mlp.down_proj.weight", "mlp.linear_fc2.weight", "feed_forward.w2.weight")
_SHAPES: dict[str, Callable[[Model], Shape | None]] = {
    **dict.fromkeys(ATTENTION_OUTPUTS, _attention_output),
    **dict.fromkeys(FEED_FORWARD_OUTPUTS, _feed_forward_output),
    **dict.fromkeys(("self_attn.q_proj.weight", "attention.wq.weight"), _query),
    **dict.fromkeys(("self_attn.k_proj.weight", "attention.wk.weight"), _key),
    "mlp.router.weight": _router,
}


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def layers_in(names: Iterable[str]) -> set[int]:
    return {layer for layer in map(layer_of, names) if layer is not None}


def name_in_layer(name: str) -> str:
    return _LAYER.sub("", name, count=1)


def whole_shape(model: Model, name: str) -> Shape | None:
    """Returns None for a weight that the table lacks, or whose sizes the config does not give."""
    with suppress(UnknownValue):
        if _EMBEDDING.fullmatch(name):
            return model.vocab.value, model.hidden.value
        if layer_of(name) is not None and (shape_in := _SHAPES.get(name_in_layer(name))):
            return shape_in(model)
    return None
