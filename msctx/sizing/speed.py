"""A step's time, from counts of operations and bytes. It ranks layouts; it has not been fitted to any device."""

from collections.abc import Sequence
from dataclasses import dataclass

from msctx.sizing.cluster import Cluster
from msctx.sizing.memory import MemoryModel
from msctx.sizing.shape import Shape
from msctx.sizing.stages import Stage

EFFICIENCY = 0.7  # of the peak, for compute and for links, as in Huawei's own model
MEMORY_BANDWIDTH = 1.6e12  # bytes a second
_TOUCHES = 4  # times that a kept tensor is read or written in a forward pass
_LAUNCH_SECONDS = 3e-4  # for a layer's kernels in a forward pass, however small they are
_UPDATE_BYTES = 100  # that an unfused AdamW moves for each value
_PASSES = 3  # a backward pass costs two forward passes


@dataclass(frozen=True)
class StepTime:
    compute: float
    communication: float
    bubble: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


def operations_per_token(shape: Shape) -> float:
    """Of the model itself in a training step, as MFU counts them: nothing that is recomputed, or done by two ranks."""
    forward = 2.0 * shape.vocab * shape.hidden * (1 + shape.mtp_layers)
    for with_experts in map(shape.has_experts, range(shape.layers + shape.mtp_layers)):
        matrices = [
            each for each in shape.layer_weights(with_experts) if each.columns > 1 and "experts" not in each.split
        ]
        forward += 2 * sum(each.count for each in matrices) + _attention_operations(shape)
        forward += _expert_operations(shape) * with_experts
    return _PASSES * forward


def _head_sizes(shape: Shape) -> int:
    """Of a query and a value together."""
    latent = shape.latent
    return latent.plain + latent.rotary + latent.value if latent else 2 * shape.head_size


def _attention_operations(shape: Shape) -> int:
    return shape.sequence * shape.heads * _head_sizes(shape)  # the causal half


def _expert_operations(shape: Shape) -> int:
    return 6 * shape.experts.chosen * shape.hidden * shape.experts.ffn if shape.experts else 0


class TimeModel:
    """Costs are pairs of seconds for one micro batch: compute, and communication. Nothing overlaps."""

    def __init__(self, memory: MemoryModel, cluster: Cluster) -> None:
        self.memory, self.cluster = memory, cluster
        self.shape, self.layout, self.mesh = memory.shape, memory.layout, memory.layout.mesh
        self.rate = cluster.tflops * 1e12 * EFFICIENCY
        self.forward = [self._layer(kind) for kind in (0, 1)]
        activations = memory.activations
        head = 2 * activations.tokens * memory.head.largest_local_values / self.rate
        self._hand_over = 0.0
        if self.mesh.pp > 1:
            self._hand_over = 2 * self.layout.interleave * activations.residual / self._bandwidth(self.mesh.size, 2)
        self.head = _PASSES * (head + _TOUCHES * activations.logits / MEMORY_BANDWIDTH)

    def micro_batch(self, stage: Stage) -> tuple[float, float]:
        is_last = stage.index == self.mesh.pp - 1
        extra = is_last * self.shape.mtp_layers
        again = min(stage.recomputed, stage.dense)
        passes = (_PASSES * stage.dense + again, _PASSES * (stage.with_experts + extra) + stage.recomputed - again)
        compute = sum(count * cost[0] for count, cost in zip(passes, self.forward, strict=True))
        # A backward pass communicates as much as a forward pass, not twice.
        exchanges = (passes[0] - stage.dense, passes[1] - stage.with_experts - extra)
        communication = sum(count * cost[1] for count, cost in zip(exchanges, self.forward, strict=True))
        return compute + is_last * (1 + extra) * self.head, communication + self._beside_the_layers(stage)

    def _beside_the_layers(self, stage: Stage) -> float:
        """A micro batch goes to the next stage; above level 1, its gradients are scattered."""
        seconds, level = self._hand_over, self.layout.optimizer_level
        if level > 1:
            regathered = 2 * self.memory.weights(stage).gathered_values * self.shape.compute_bytes * (level == 3)
            seconds += self._over_holders(self.memory.trained(stage).shared_bytes + regathered)
        return seconds

    def step(self, stages: Sequence[Stage]) -> StepTime:
        """The slowest stage sets the pace; the others add the time in which the pipeline fills and drains."""
        costs = [self.micro_batch(stage) for stage in stages]
        compute, communication = max(costs, key=sum)
        bubble = (sum(map(sum, costs)) - (compute + communication)) / self.layout.interleave
        update, exchange = max((self._once(stage) for stage in stages), key=sum)
        count = self.layout.micro_batches
        return StepTime(count * compute + update, count * communication + exchange, bubble)

    def at_least(self) -> float:
        """A bound on `step` for any split of the layers, with any recomputation."""
        shape, layout, stages = self.shape, self.layout, self.mesh.pp
        with_experts = sum(shape.experts.in_layer) if shape.experts else 0
        counts = (shape.layers - with_experts, with_experts)
        work = self.head + sum(
            n * (_PASSES * cost[0] + 2 * cost[1]) for n, cost in zip(counts, self.forward, strict=True)
        )
        # Some stage has at least the average number of the commoner kind of layer.
        share = max(counts) // stages
        average = Stage(-1, *((share, 0) if counts[0] >= counts[1] else (0, share)))
        each = work / stages + self._beside_the_layers(average)
        return each * (layout.micro_batches + (stages - 1) / layout.interleave) + sum(self._once(average))

    def _once(self, stage: Stage) -> tuple[float, float]:
        weights, level = self.memory.weights(stage), self.layout.optimizer_level
        trained = self.memory.trained(stage) if self.memory.is_lora else weights
        gathered = weights.gathered_values * self.shape.compute_bytes
        exchanged = {0: 2 * trained.shared_bytes, 1: trained.shared_bytes + gathered, 2: gathered, 3: 0}[level]
        return trained.values * _UPDATE_BYTES / MEMORY_BANDWIDTH, self._over_holders(exchanged)

    def _layer(self, kind: int) -> tuple[float, float]:
        shape, mesh, activations = self.shape, self.mesh, self.memory.activations
        weights, tokens = self.memory.layer_weights[kind], activations.tokens
        operations = 2 * tokens * (weights.gathered_values + weights.cast_values - weights.expert_values)
        operations += tokens * _attention_operations(shape) / mesh.mp
        hidden_bytes = tokens * shape.hidden * shape.compute_bytes
        seconds = self._collective(4 * hidden_bytes, mesh.mp, mesh.mp)
        keys_and_values = shape.heads * _head_sizes(shape) if shape.latent else 2 * shape.kv_heads * shape.head_size
        gathered = tokens * mesh.cp * keys_and_values / mesh.mp * shape.compute_bytes
        seconds += self._collective(gathered, mesh.cp, mesh.cp * mesh.mp)
        if kind and (experts := shape.experts):
            routed = activations.own_tokens * experts.chosen
            operations += activations.own_tokens * _expert_operations(shape)
            seconds += self._collective(2 * routed * shape.hidden * shape.compute_bytes, mesh.ep, mesh.ep)
        moved = _TOUCHES * self.memory.kept[kind].whole / MEMORY_BANDWIDTH
        return operations / self.rate + moved + _LAUNCH_SECONDS, seconds

    def _over_holders(self, size: float) -> float:
        holders = self.mesh.dp * self.mesh.cp
        return self._collective(size, holders, holders * self.mesh.mp)

    def _collective(self, size: float, ranks: int, span: int) -> float:
        """One pass round a ring of `ranks`, which lie among `span` neighbouring devices."""
        return 0 if ranks == 1 else size * (ranks - 1) / ranks / self._bandwidth(span, ranks)

    def _bandwidth(self, span: int, ranks: int) -> float:
        cluster, per_node = self.cluster, self.cluster.devices_per_node
        if span > per_node:
            # A group's members within one host share out the traffic that leaves it.
            links = max(ranks * per_node // span, 1)
            gigabytes = min(cluster.network_bandwidth * links, cluster.node_bandwidth)
        else:
            gigabytes = cluster.node_bandwidth * (1 if cluster.switched else (ranks - 1) / (per_node - 1))
        return gigabytes * 1e9 * EFFICIENCY
