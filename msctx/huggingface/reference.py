"""The forward pass of a Hugging Face folder in plain NumPy. It reads one tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from msctx.huggingface import names
from msctx.huggingface.architecture import Architecture, LayerKind, NotCovered
from msctx.huggingface.tensors import Array, TensorFiles


@dataclass
class Trace:
    """What a forward pass has computed, with a row for each token."""

    states: list[Array] = field(default_factory=list)  # after the embedding, and after each attention and each MLP
    logits: Array = None
    routing_margin: float = inf  # the narrowest lead of a chosen expert over the next, as a share of its score


class ReferenceModel:
    """`model` may have fewer layers or experts than the folder. The first ones are then taken."""

    def __init__(self, tensors: TensorFiles, model: Architecture) -> None:
        self._model = model
        self._tensors = tensors
        self._needed = names.shapes_of(model)
        for name, shape in self._needed.items():
            header = self._tensors.headers.get(name)
            if header is None:
                raise NotCovered(f"the folder has no {name}")
            is_router = name.endswith(f"{names.ROUTER}.weight")
            if header.shape != shape and not (is_router and header.shape[1:] == shape[1:]):
                raise NotCovered(f"{name} has the shape {header.shape}, but its config.json says {shape}")

    def forward(self, samples: Sequence[Sequence[int]], vocabulary: Sequence[int] | None = None) -> Trace:
        """Each sample attends only to itself. The logits are those of the tokens in `vocabulary`, or of all."""
        lengths = [len(sample) for sample in samples]
        trace = Trace()
        state = self._tensors.values(names.EMBEDDING, [token for sample in samples for token in sample])
        trace.states.append(state)
        for index, kind in enumerate(self._model.layers):
            layer = names.layer(index)
            state = state + self._attention(self._norm(state, f"{layer}.{names.ATTENTION_NORM}"), layer, kind, lengths)
            trace.states.append(state)
            normed = self._norm(state, f"{layer}.{names.MLP_NORM}")
            if kind.has_experts:
                state = state + self._experts(normed, layer, trace)
            else:
                state = state + self._mlp(normed, f"{layer}.{names.MLP}")
            trace.states.append(state)
        head = self._tensors.values(names.EMBEDDING if self._model.tied_embeddings else names.HEAD, vocabulary)
        trace.logits = self._norm(state, names.FINAL_NORM.removesuffix(".weight")) @ head.T
        return trace

    def _linear(self, inputs: Array, module: str) -> Array:
        outputs = inputs @ self._tensors.values(f"{module}.weight").T
        if f"{module}.bias" in self._needed:
            outputs += self._tensors.values(f"{module}.bias")
        return outputs

    def _norm(self, inputs: Array, module: str) -> Array:
        mean_square = np.square(inputs).mean(-1, keepdims=True)
        return inputs / np.sqrt(mean_square + self._model.norm_eps) * self._tensors.values(f"{module}.weight")

    def _attention(self, inputs: Array, layer: str, kind: LayerKind, lengths: list[int]) -> Array:
        model = self._model
        by_head = (len(inputs), -1, model.head_size)
        queries = self._linear(inputs, f"{layer}.{names.QUERY}").reshape(by_head)
        keys = self._linear(inputs, f"{layer}.{names.KEY}").reshape(by_head)
        values = self._linear(inputs, f"{layer}.{names.VALUE}").reshape(by_head)
        if model.qk_norm:
            queries = self._norm(queries, f"{layer}.{names.QUERY_NORM}")
            keys = self._norm(keys, f"{layer}.{names.KEY_NORM}")
        ends = np.cumsum(lengths)[:-1]
        samples = zip(np.split(queries, ends), np.split(keys, ends), np.split(values, ends), strict=True)
        outputs = np.concatenate([self._attend(*sample, kind.window) for sample in samples])
        return self._linear(outputs.reshape(len(inputs), -1), f"{layer}.{names.OUTPUT}")

    def _attend(self, queries: Array, keys: Array, values: Array, window: int | None) -> Array:
        """Each argument has the axes token, head and channel."""
        model = self._model
        keys = self._rotated(keys).repeat(model.heads // model.kv_heads, axis=1)
        values = values.repeat(model.heads // model.kv_heads, axis=1)
        scores = self._rotated(queries).transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * model.head_size**-0.5
        positions = np.arange(len(queries))
        distances = positions[:, None] - positions[None, :]
        is_visible = (distances >= 0) & (distances < (window or inf))
        weights = _softmax(np.where(is_visible, scores, np.float32(-inf)))
        return (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)

    def _rotated(self, heads: Array) -> Array:
        """Channel i and channel i + half form a pair, which turns with the position."""
        rates, factor = self._model.rope.rates(len(heads))
        angles = np.outer(np.arange(len(heads)), rates)[:, None, :]
        cosines = (factor * np.cos(angles)).astype(np.float32)
        sines = (factor * np.sin(angles)).astype(np.float32)
        first, second = np.split(heads, 2, axis=-1)
        return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)

    def _mlp(self, inputs: Array, mlp: str) -> Array:
        gate = self._linear(inputs, f"{mlp}.{names.GATE}")
        silu = gate * (0.5 + 0.5 * np.tanh(gate / 2))  # this form of the sigmoid cannot overflow
        return self._linear(silu * self._linear(inputs, f"{mlp}.{names.UP}"), f"{mlp}.{names.DOWN}")

    def _experts(self, inputs: Array, layer: str, trace: Trace) -> Array:
        model = self._model
        scores = _softmax(self._linear(inputs, f"{layer}.{names.ROUTER}")[:, : model.experts])
        order = np.argsort(-scores, axis=-1, kind="stable")
        ranked = np.take_along_axis(scores, order, axis=-1)
        chosen = order[:, : model.experts_per_token]
        weights = ranked[:, : model.experts_per_token]
        if model.experts_per_token < model.experts:
            leads = 1 - ranked[:, model.experts_per_token] / np.maximum(weights[:, -1], 1e-30)
            trace.routing_margin = min(trace.routing_margin, float(leads.min()))
        if model.normalises_top_k:
            weights = weights / weights.sum(-1, keepdims=True)
        outputs = np.zeros_like(inputs)
        for expert in np.unique(chosen):
            tokens, places = np.nonzero(chosen == expert)
            computed = self._mlp(inputs[tokens], f"{layer}.{names.expert(expert)}")
            outputs[tokens] += weights[tokens, places, None] * computed
        return outputs


def _softmax(scores: Array) -> Array:
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
