"""The tensors that one forward pass keeps for its backward pass, in bytes.

Each term is a tensor that MindSpore's memory tracker shows alive at that point; none is fitted.
"""

from dataclasses import dataclass

from msctx.job.layout import Layout
from msctx.sizing.shape import Shape

FLOAT32 = 4
_ATTENTION_STATISTICS = 64  # bytes that flash attention keeps for each head and token
_COMPRESSED_MASK = 2048**2


@dataclass(frozen=True)
class SavedActivations:
    """The bytes that one layer keeps for one micro batch."""

    whole: float
    recomputed: float  # what stays of it when the layer is recomputed
    backward: float  # gradients that are alive together at the worst point of its backward pass
    backward_again: float  # the same when it is recomputed


class Activations:
    def __init__(self, shape: Shape, layout: Layout) -> None:
        self.shape = shape
        self.layout = layout
        self.mp = layout.mesh.mp
        self.tokens = layout.micro_batch_size * shape.sequence / layout.mesh.cp
        self.own_tokens = self.tokens / self.mp if layout.sequence_parallel else self.tokens
        self.size = shape.compute_bytes
        self.residual = self.own_tokens * shape.hidden * (FLOAT32 if shape.float32_residual else self.size)
        self.logits = self.tokens * shape.vocab / self.mp * FLOAT32 / layout.sequence_splits

    def layer(self, with_experts: bool) -> SavedActivations:
        attention = self._attention()
        if with_experts:
            return self._expert_layer(attention)
        # The gate, the linear half, the activation and their product; a float32 residual widens the first three.
        width = self.tokens * self.shape.ffn / self.mp
        wide = width * (FLOAT32 if self.shape.float32_residual else self.size)
        activation = 0 if self.shape.fused_activation else wide
        feed_forward = self._norm(self.tokens) + (1 + self.shape.gated) * wide + activation + width * self.size
        feed_forward += self._lora_change()
        return SavedActivations(attention + feed_forward, self._never_recomputed(), wide, 2 * wide)

    def _lora_change(self) -> float:
        """A frozen layer keeps no input. An adapter keeps it, and with dropout each has a copy and a mask."""
        shape = self.shape
        training = self.shape.training
        if not training.lora_rank:
            return 0
        inputs = {
            ("query key value", "query", "key", "value", "latent"): shape.hidden,
            ("output",): shape.heads * shape.head_size / self.mp if self.layout.mesh.cp == 1 else 0,
            ("gate", "up"): shape.hidden,
            ("down",): shape.ffn / self.mp,
        }
        roles = training.adapted & {weight.role for weight in shape.layer_weights(False)}
        change = 0.0
        for readers, width in inputs.items():
            adapters = len(roles.intersection(readers))
            kept = adapters * (self.size + 1 / 8) if training.lora_dropout else min(adapters, 1) * self.size
            change += self.tokens * width * (kept - self.size)
        return change

    def saved_by_selection(self) -> tuple[float, float]:
        """What a dense layer saves by recomputing its activation function, and by gathering its inputs again."""
        shape = self.shape
        wide = self.tokens * shape.ffn / self.mp * (FLOAT32 if shape.float32_residual else self.size)
        gathers = 2 * (self.tokens - self.own_tokens) * shape.hidden * self.size
        if shape.mcore:
            return (0 if shape.fused_activation else wide), gathers
        return (2 * wide, gathers) if shape.as_published else (0, 0)

    def loss(self) -> float:
        """The log-softmax, the one-hot labels and two products of them; an MTP layer keeps three more."""
        copies = 3.5 if self.shape.pynative else 4
        if self.shape.as_published:
            copies = 2
        copies += 3 * self.shape.mtp_layers
        mesh = self.layout.mesh
        if self.shape.mcore and mesh.cp > 1 and mesh.dp * self.layout.micro_batch_size > 1:
            copies += 3 if self.mp > 1 else 1.5  # buffers of the collectives that lay the logits out anew
        extra = self.shape.mtp_layers * 4 * self.own_tokens * self.shape.hidden * FLOAT32
        # A head that is whole on each rank makes all the logits, which are cast before they are split.
        whole = (
            self.tokens
            * self.shape.vocab
            * (self.size + FLOAT32)
            * self.layout.whole_vocabulary
            / self.layout.sequence_splits
        )
        return self._norm(self.tokens) + max(copies * self.logits, 0 if self.shape.as_published else whole) + extra

    def mask(self) -> float:
        if self.shape.compressed_mask:
            return 0
        return self.tokens * self.shape.sequence * (1 if self.shape.flash_attention else self.size)

    def constants(self) -> float:
        """The lower triangle from which every mask is made."""
        return _COMPRESSED_MASK if self.shape.compressed_mask else self.shape.sequence**2 * self.size

    def _norm(self, output_tokens: float, width: int | None = None) -> float:
        """A norm keeps its input, in mcore as float32. The next layer keeps its output, gathered over mp."""
        input_size = FLOAT32 if self.shape.mcore and not self.shape.pynative else self.size
        return (self.own_tokens * input_size + output_tokens * self.size) * (width or self.shape.hidden)

    def _attention(self) -> float:
        shape = self.shape
        cp = self.layout.mesh.cp
        heads = self.tokens * shape.heads / self.mp
        if latent := shape.latent:
            query = key = heads * (latent.plain + latent.rotary)
            value = output = heads * latent.value
            norms = self._norm(self.own_tokens) + self._norm(self.tokens, latent.query_rank + latent.kv_rank)
        else:
            query = output = heads * shape.head_size
            key = value = self.tokens * shape.kv_heads / self.mp * shape.head_size
            norms = self._norm(self.tokens) + shape.head_norms * (query + key) * FLOAT32
        # Context parallelism gathers keys and values, and needs no transposed copy of the output.
        kept = (query + (key + value) * cp + output * (2 if cp == 1 else 1)) * self.size
        scores = _ATTENTION_STATISTICS if shape.flash_attention else shape.sequence * (FLOAT32 + self.size)
        return norms + kept + heads * scores

    def _expert_layer(self, attention: float) -> SavedActivations:
        shape = self.shape
        experts = self.shape.experts
        assert experts
        routed = self.own_tokens * experts.chosen * self.size
        if not shape.mcore:
            # Each expert fills a buffer of fixed size on every tensor-parallel rank, and splits its width.
            buffers = self.tokens * experts.chosen * experts.capacity * self.size
            wide = buffers * experts.ffn / self.mp
            kept = self.residual + (self.own_tokens * FLOAT32 + buffers + routed) * shape.hidden + 4 * wide
            return SavedActivations(attention + kept, self.residual, wide, wide + 2 * buffers * shape.hidden)
        dispatched = routed * shape.hidden
        norm_and_router = 2 * self.own_tokens * shape.hidden * FLOAT32
        shared_width = 4 * experts.shared_ffn + shape.hidden if experts.shared_ffn else 0
        shared = self.own_tokens * self.size * shared_width
        # Tokens as they go to the experts and as they come back, and the first product of each expert.
        kept = attention + norm_and_router + shared + 2 * dispatched + 2 * routed * experts.ffn
        if shape.pynative:  # which keeps the experts' activation, and their product, too
            return SavedActivations(kept + 2 * routed * experts.ffn, self.residual, 2 * dispatched, 2 * dispatched)
        if self.layout.accumulates:
            return SavedActivations(kept, self._never_recomputed(), 7 * dispatched, 6 * dispatched)
        # In one graph the zeros of two gradients are made early, and what the experts exchange is never redone.
        kept += routed * experts.ffn + 2 * dispatched
        return SavedActivations(kept, self._never_recomputed() + 2 * dispatched, 2 * dispatched, 2 * dispatched)

    def _never_recomputed(self) -> float:
        """A layer's input; and within one graph, the pieces into which latent attention cuts its projections."""
        if (latent := self.shape.latent) is None or self.layout.accumulates or self.shape.pynative:
            return self.residual
        by_head = self.tokens * self.shape.heads / self.mp * (2 * latent.plain + latent.rotary + latent.value)
        return self.residual + (self.own_tokens * (latent.query_rank + latent.kv_rank) + by_head) * self.size
