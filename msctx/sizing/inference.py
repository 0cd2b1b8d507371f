"""A prediction's memory and speed: the weights, the KV cache, and the reading of one longest prompt."""

from collections.abc import Mapping
from dataclasses import dataclass

from msctx.job import Job
from msctx.sizing.activations import FLOAT32
from msctx.sizing.cluster import Cluster
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.memory import Memory
from msctx.sizing.rates import EFFICIENCY, MEMORY_BANDWIDTH
from msctx.sizing.shape import Shape, Weight
from msctx.sizing.speed import StepTime
from msctx.sizing.stages import Stage

_BITS = {"int8": 8, "int4": 4, "8": 8, "4": 4}
_COLLECTIVE_SECONDS = 2e-5  # a small one waits for the links' latency, not their bandwidth


@dataclass(frozen=True)
class Serving:
    """The capacity of one group of ranks that share a copy of the attention layers."""

    cache_tokens: int  # as the config sizes the KV cache
    tokens_that_fit: int
    requests_that_fit: int  # of the full sequence length


class InferenceModel:
    def __init__(self, job: Job, shape: Shape) -> None:
        self.shape = shape
        self.mesh = job.mesh
        self.bits = _weight_bits(job)
        self.whole_vocabulary = not shape.mcore and job.parallelism.whole_embedding.value and job.compiler_shards
        model = job.model
        self.batch = max(model.generation_batch.otherwise(1) // self.mesh.dp, 1)
        if not shape.mcore and not model.kv_cache.value:
            self.cache_tokens = 0
        elif shape.gated:
            self.cache_tokens = model.cache_blocks.value * model.cache_block_size.value
        else:  # older models keep a whole sequence for each request
            self.cache_tokens = self.batch * shape.sequence

    def memory(self, stage: Stage) -> Memory:
        cache = self.cache_tokens * self._token_bytes(stage)
        return Memory(self._weights(stage), 0, 0, {"loss": self._prompt(), "backward": 0}, cache=cache)

    def serving(self, stages: list[Stage], cap: float) -> Serving:
        memories = map(self.memory, stages)
        tokens = min(
            (cap - each.most + each.cache) / self._token_bytes(stage)
            for stage, each in zip(stages, memories, strict=True)
        )
        tokens = max(int(tokens), 0)
        return Serving(self.cache_tokens, tokens, tokens // self.shape.sequence)

    def token_time(self, stages: list[Stage], cluster: Cluster) -> StepTime:
        """Generating one token reads each weight that it uses once."""
        seconds = sum(self._weights(stage, used_only=True) for stage in stages) / MEMORY_BANDWIDTH / EFFICIENCY
        hops = self.mesh.mp - 1
        if self.mesh.mp > cluster.devices_per_node:
            hops *= 2
        if self.mesh.ep > 1:
            hops += 1
        return StepTime(seconds, 2 * self.shape.layers * _COLLECTIVE_SECONDS * hops**0.5, 0)

    def _weights(self, stage: Stage, *, used_only: bool = False) -> float:
        shape = self.shape
        mesh = self.mesh
        layers = sum(
            count * self._bytes(weight, used_only)
            for count, has_experts in ((stage.dense, False), (stage.with_experts, True))
            for weight in shape.layer_weights(has_experts)
        )
        copies_of_kv = 0 if shape.latent else max(mesh.mp / shape.kv_heads - 1, 0)
        layers += (
            stage.layers
            * copies_of_kv
            * self._bytes(Weight(2 * shape.kv_heads * shape.head_size, shape.hidden, "rows", "key"))
        )
        is_first = stage.index == 0
        is_last = stage.index == mesh.pp - 1
        tables = 1 if used_only or (shape.tied and mesh.pp == 1) else is_first + is_last
        parts = 1 if self.whole_vocabulary else mesh.mp
        return layers + tables * shape.vocab * shape.hidden * shape.parameter_bytes / parts

    def _bytes(self, weight: Weight, used_only: bool = False) -> float:
        shape = self.shape
        mesh = self.mesh
        is_routed = weight.split.startswith("experts")
        size = self.bits / 8 if self.bits and (weight.role or is_routed) else shape.parameter_bytes
        if is_routed and shape.experts:  # with expert parallelism they are spread over the data ranks too
            share = shape.experts.chosen / shape.experts.count if used_only else 1
            return share * weight.count * size / (mesh.mp * (mesh.dp if mesh.ep > 1 else 1))
        is_split = weight.split != "none" or weight.role in ("gate", "up", "down")
        return weight.count * size / (mesh.mp if is_split else 1)

    def _token_bytes(self, stage: Stage) -> float:
        shape = self.shape
        if shape.latent:
            values = float(shape.latent.kv_rank + shape.latent.rotary)
        else:
            values = 2 * max(shape.kv_heads / self.mesh.mp, 1) * shape.head_size
        return max(stage.layers, 1) * values * shape.compute_bytes

    def _prompt(self) -> float:
        """One layer's tensors are alive at a time, and only the last token of each request gets logits."""
        shape = self.shape
        mp = self.mesh.mp
        tokens = self.batch * shape.sequence
        tokens = min(tokens, self.cache_tokens or tokens)
        per_token = 3 * shape.ffn / mp
        if shape.experts:
            per_token = max(per_token, shape.experts.chosen * (2 * shape.hidden + 3 * shape.experts.ffn / mp))
        scores = 0 if shape.flash_attention else shape.heads / mp * shape.sequence * FLOAT32
        return (
            tokens * ((per_token + 4 * shape.hidden) * shape.compute_bytes + scores)
            + self.batch * shape.vocab * FLOAT32
        )


def _weight_bits(job: Job) -> int:
    """0 where the linear layers are not quantised. Ascend has no fp8, so such weights are loaded as bfloat16."""
    setting = job.model.quantization
    bits = job.model.quantization_bits.otherwise(0)
    section = setting.otherwise(None)
    if not isinstance(section, Mapping) or not section or section.get("quant_method") == "fp8":
        return _BITS.get(str(bits), 0)
    named = str(section.get("weight_dtype") or section.get("bits"))
    if named not in _BITS:
        raise NotUnderstood(f"no estimate: `{setting.key}` has no `weight_dtype` of int8 or int4")
    return _BITS[named]
