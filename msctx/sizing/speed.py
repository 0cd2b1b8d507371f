"""A step's time, from counts of operations and bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from msctx.sizing.cluster import Cluster
from msctx.sizing.links import Links
from msctx.sizing.memory import MemoryModel
from msctx.sizing.rates import MEMORY_BANDWIDTH
from msctx.sizing.shape import Shape
from msctx.sizing.stages import Stage

_UPDATE_BYTES = 100  # that an unfused AdamW moves for each value
_SWAPPED_BYTES = 16
_HOST_BANDWIDTH = 2e10  # both moments, in and out, over PCIe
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
    """Counts a training step as MFU does: nothing that is recomputed, or done by two ranks."""
    forward = 2.0 * shape.vocab * shape.hidden * (1 + shape.mtp_layers)
    for with_experts in map(shape.has_experts, range(shape.layers + shape.mtp_layers)):
        matrices = [
            each for each in shape.layer_weights(with_experts) if each.columns > 1 and "experts" not in each.split
        ]
        forward += 2 * sum(each.count for each in matrices) + _attention_operations(shape)
        forward += _expert_operations(shape) * with_experts
    return _PASSES * forward


def _head_sizes(shape: Shape) -> int:
    """Adds the sizes of a query and a value."""
    latent = shape.latent
    return latent.plain + latent.rotary + latent.value if latent else 2 * shape.head_size


def _attention_operations(shape: Shape) -> int:
    return shape.sequence * shape.heads * _head_sizes(shape)  # the causal half


def _expert_operations(shape: Shape) -> int:
    return 6 * shape.experts.chosen * shape.hidden * shape.experts.ffn if shape.experts else 0


class TimeModel:
    """Costs are pairs of seconds for one micro batch: compute, and communication."""

    def __init__(self, memory: MemoryModel, cluster: Cluster) -> None:
        self.memory = memory
        self.cluster = cluster
        self.rates = cluster.rates
        self.links = Links(cluster)
        self.shape = memory.shape
        self.layout = memory.layout
        self.mesh = memory.layout.mesh
        self._peak = cluster.tflops * 1e12 / cluster.compute_factor
        self._memory_bandwidth = MEMORY_BANDWIDTH / cluster.compute_factor
        self.forward = [self._layer(kind) for kind in (0, 1)]
        activations = memory.activations
        self._hand_over = 0.0
        if self.mesh.pp > 1:  # each chunk sends forwards and backwards, so VPP pays only where a chunk takes long
            sending = activations.residual / self.links.bandwidth(self.mesh.size, 2)
            waiting = self.rates.hand_over_seconds * cluster.overhead_factor
            self._hand_over = 2 * self.layout.interleave * (sending + waiting)
        head = 2 * activations.tokens * memory.head.largest_local_values / (self._peak * self.rates.matrix)
        self.head = _PASSES * (head + self.rates.touches * activations.logits / self._memory_bandwidth)

    def micro_batch(self, stage: Stage) -> tuple[float, float]:
        is_last = stage.index == self.mesh.pp - 1
        extra = self.shape.mtp_layers if is_last else 0
        again = min(stage.recomputed, stage.dense)
        passes = (_PASSES * stage.dense + again, _PASSES * (stage.with_experts + extra) + stage.recomputed - again)
        compute = sum(count * cost[0] for count, cost in zip(passes, self.forward, strict=True))
        # A backward pass communicates as much as a forward pass, not twice.
        exchanges = (passes[0] - stage.dense, passes[1] - stage.with_experts - extra)
        communication = sum(count * cost[1] for count, cost in zip(exchanges, self.forward, strict=True))
        if is_last:
            compute += (1 + extra) * self.head
        return compute, communication + self._beside_the_layers(stage)

    def _beside_the_layers(self, stage: Stage) -> float:
        """A micro batch goes to the next stage; above level 1, its gradients are scattered."""
        seconds = self._hand_over
        level = self.layout.optimizer_level
        if level > 1:
            regathered = 2 * self.memory.weights(stage).gathered_values * self.shape.compute_bytes if level == 3 else 0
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
        shape = self.shape
        layout = self.layout
        stages = self.mesh.pp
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
        weights = self.memory.weights(stage)
        level = self.layout.optimizer_level
        trained = self.memory.trained(stage) if self.memory.is_lora else weights
        gathered = weights.gathered_values * self.shape.compute_bytes
        exchanged = {0: 2 * trained.shared_bytes, 1: trained.shared_bytes + gathered, 2: gathered, 3: 0}[level]
        update = trained.values * _UPDATE_BYTES / self._memory_bandwidth
        if self.shape.training.swaps_optimizer:
            update += trained.values * _SWAPPED_BYTES / _HOST_BANDWIDTH
        return update + self.rates.step_seconds * self.cluster.overhead_factor, self._over_holders(exchanged)

    def _layer(self, kind: int) -> tuple[float, float]:
        shape = self.shape
        mesh = self.mesh
        activations = self.memory.activations
        rates = self.rates
        weights = self.memory.layer_weights[kind]
        tokens = activations.tokens
        matrices = weights.gathered_values + weights.cast_values
        at_peak = 2 * tokens * (matrices - weights.expert_values) / rates.matrix
        at_peak += tokens * _attention_operations(shape) / mesh.mp / rates.attention
        seconds = self.links.seconds(4 * tokens * shape.hidden * shape.compute_bytes, mesh.mp, mesh.mp)
        keys_and_values = shape.heads * _head_sizes(shape) if shape.latent else 2 * shape.kv_heads * shape.head_size
        gathered = tokens * mesh.cp * keys_and_values / mesh.mp * shape.compute_bytes
        seconds += self.links.seconds(gathered, mesh.cp, mesh.cp * mesh.mp)
        if kind and (experts := shape.experts):
            routed = activations.own_tokens * (1 if shape.mcore else experts.capacity)
            at_peak += routed * _expert_operations(shape) / rates.experts
            seconds += self._all_to_all(2 * routed * experts.chosen * shape.hidden * shape.compute_bytes)
        moved = rates.touches * self.memory.kept[kind].whole + weights.expert_values * shape.compute_bytes
        fixed = rates.layer_seconds * self.cluster.overhead_factor
        if kind and shape.experts:
            fixed *= 2
        return at_peak / self._peak + moved / self._memory_bandwidth + fixed, seconds

    def _over_holders(self, size: float) -> float:
        holders = self.mesh.dp * self.mesh.cp
        return self.rates.exposed * self.links.seconds(size, holders, holders * self.mesh.mp)

    def _all_to_all(self, size: float) -> float:
        """Each card sends a part to each other one: to those on other hosts, through its own link."""
        ranks = self.mesh.ep
        stride = 1 if self.shape.mcore else self.mesh.mp
        near = min(ranks, max(self.cluster.devices_per_node // stride, 1))
        within = size * (near - 1) / ranks / self.links.within_host(near) if near > 1 else 0
        return max(within, size * (ranks - near) / ranks / self.links.between_hosts)
