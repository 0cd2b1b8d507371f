"""A stage's peak memory: the most that is alive in any phase of a step."""

from dataclasses import dataclass

from msctx.job.layout import Layout
from msctx.sizing.activations import FLOAT32, Activations
from msctx.sizing.shape import Shape
from msctx.sizing.stages import Stage
from msctx.sizing.weights import WeightShare, shares_of, total

MIB = 2**20
FRAGMENTATION = 0.10  # the usual allowance on what is allocated anew in each step


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. `phases` is what each phase allocates beyond the weights and the accumulator."""

    weights: float
    accumulator: float
    moments: float
    phases: dict[str, float]
    cache: float = 0  # a prediction's KV cache
    dry_run_holds_moments: bool = False
    published: float | None = None  # what the passes take on a device, where published runs contradict the dry run

    @property
    def peak(self) -> float:
        """This is what MindSpore's dry run counts. MindFormers' graph never allocates the moments there."""
        static = self.static if self.dry_run_holds_moments else self.weights + self.accumulator + self.cache
        return static + max(self.phases.values())

    @property
    def passes(self) -> float:
        return max(self.phases["loss"], self.phases["backward"])

    @property
    def static(self) -> float:
        return self.weights + self.accumulator + self.moments + self.cache

    @property
    def needed(self) -> float:
        """A device holds the moments all the time, and loses some memory to fragmentation."""
        if self.published is not None:
            return self.static + self.published * (1 + FRAGMENTATION)
        return max(self.static + self.passes * (1 + FRAGMENTATION), self.peak)

    @property
    def most(self) -> float:
        """This allows for the most fragmentation of any dry run.

        The pool grows by whole GiB, so small jobs lose more.
        """
        anew = max(self.phases.values())
        fragmentation = min(0.8 * anew, 0.15 * anew + 2300 * MIB)
        return self.static + anew + fragmentation


class MemoryModel:
    """What does not depend on a stage's layers is worked out once, because a search asks many times."""

    def __init__(self, shape: Shape, layout: Layout) -> None:
        self.shape = shape
        self.layout = layout
        self.activations = Activations(shape, layout)
        self.kept = [self.activations.layer(kind) for kind in (False, shape.experts is not None)]
        shares = shares_of(shape, layout)
        self.layer_weights = shares.layers
        self.adapters = shares.adapters
        self.extra_weights = shares.mtp
        self.embedding = shares.embedding
        self.head = shares.head
        self.is_lora = shape.training.lora_rank > 0
        self.trained_layers = self.adapters if self.is_lora else self.layer_weights
        self._stage_weights: dict[tuple[bool, bool, int, int], WeightShare] = {}

    def weights(self, stage: Stage) -> WeightShare:
        key = stage.index == 0, self._is_last(stage), stage.dense, stage.with_experts
        if key not in self._stage_weights:
            self._stage_weights[key] = self._weights(stage)
        return self._stage_weights[key]

    def _weights(self, stage: Stage) -> WeightShare:
        is_first = stage.index == 0
        is_last = self._is_last(stage)
        extra_layers = self._mtp_layers(stage)
        return total(
            [
                (self.layer_weights[0], stage.dense),
                (self.layer_weights[1], stage.with_experts + extra_layers),
                (self.embedding, is_first or extra_layers > 0),
                (self.head, self._has_own_head(stage)),
                (self.extra_weights, is_last),
            ]
        )

    def trained(self, stage: Stage) -> WeightShare:
        if self.is_lora:
            return total([(self.adapters[0], stage.dense), (self.adapters[1], stage.with_experts)])
        return self.weights(stage)

    def memory(self, stage: Stage) -> Memory:
        layout = self.layout
        weights = self.weights(stage)
        trained = self.trained(stage)
        if self.shape.pynative:
            return self._under_fsdp(stage, weights, trained)
        accumulator = 0.0
        if layout.accumulates:
            accumulator = trained.bytes if layout.optimizer_level > 1 else trained.local_bytes
        passes = self._accumulating_passes if layout.accumulates else self._single_pass
        loss, backward = passes(stage, weights)
        phases = {"loss": loss, "backward": backward, "update": self._update(trained)}
        constants = self.activations.constants()
        phases = {name: (size + constants) * self.shape.memory_factor for name, size in phases.items()}
        return Memory(self._own_bytes(weights, trained), accumulator, self._moments(stage, trained), phases)

    def _own_bytes(self, weights: WeightShare, trained: WeightShare) -> float:
        """Adapters come on top of the model's weights."""
        return weights.bytes + trained.bytes if self.is_lora else weights.bytes

    def _under_fsdp(self, stage: Stage, weights: WeightShare, trained: WeightShare) -> Memory:
        """Gradients are float32, and each 16-bit weight has a float32 master copy. The update goes weight by weight."""
        layout = self.layout
        runs = self._runs(stage)
        is_last = self._is_last(stage)
        one_pass = sum(
            count * (self.kept[kind].recomputed if again else self.kept[kind].whole) for count, kind, again in runs
        )
        working = 0.0
        for _, kind, again in runs:
            recomputed = self.kept[kind].whole if again else 0
            working = max(working, self.kept[kind].backward + recomputed)
        units = [self.layer_weights[kind] for _, kind, _ in runs]
        if stage.index == 0:
            units.append(self.embedding)
        if is_last:
            units.append(self.head)
        unit = max((each.gathered_values for each in units), default=0)
        # Gathered weights may all stay. Otherwise the head does, one unit runs, and the next is fetched.
        keeps = self.shape.training.keeps_gathered
        keeps = layout.mesh.pp > 1 if keeps is None else keeps
        gathered = weights.gathered_values if keeps else self.head.gathered_values + 2 * unit
        alive = layout.in_flight(stage.index) * one_pass + gathered * self.shape.compute_bytes + self.activations.mask()
        loss = self.activations.loss() if is_last else 0
        unit_gradients = 0 if self.is_lora else unit * FLOAT32
        phases = {
            "loss": alive + loss,
            "backward": alive + working + unit_gradients,
            "update": 4 * FLOAT32 * trained.largest_values,
        }
        phases = {name: size * self.shape.memory_factor for name, size in phases.items()}
        copies = 1 if self.shape.training.muon else 2
        moments = FLOAT32 * (copies * trained.values + self._master_values(stage, trained))
        own = self._own_bytes(weights, trained)
        return Memory(own, FLOAT32 * trained.values, moments, phases, dry_run_holds_moments=True)

    def _master_values(self, stage: Stage, trained: WeightShare) -> float:
        """The embedding is float32 already, and needs no master copy."""
        if self.shape.parameter_bytes == FLOAT32:
            return 0
        if stage.index == 0 and not self.is_lora:
            return trained.values - self.embedding.values
        return trained.values

    def _moments(self, stage: Stage, trained: WeightShare) -> float:
        """Muon keeps one copy of each matrix, in its own type, and two of the embedding and the head."""
        training = self.shape.training
        if not training.muon:
            return 0 if training.swaps_optimizer else 2 * FLOAT32 * trained.values
        if self.is_lora:
            return trained.bytes
        embedding = self.embedding.bytes if stage.index == 0 else 0
        head = self.head.bytes if self._has_own_head(stage) else 0
        return trained.bytes + (embedding + head)

    def _has_own_head(self, stage: Stage) -> bool:
        return self._is_last(stage) and not (self.shape.tied and stage.index == 0)

    def _mtp_layers(self, stage: Stage) -> int:
        return self.shape.mtp_layers if self._is_last(stage) else 0

    def _is_last(self, stage: Stage) -> bool:
        return stage.index == self.layout.mesh.pp - 1

    def _runs(self, stage: Stage) -> list[tuple[int, int, bool]]:
        """The stage's layers in order, as runs of (count, kind, is recomputed)."""
        dense = min(stage.recomputed, stage.dense)
        experts = stage.recomputed - dense
        rest = stage.with_experts - experts + self._mtp_layers(stage)
        runs = [(dense, 0, True), (stage.dense - dense, 0, False), (experts, 1, True), (rest, 1, False)]
        return [run for run in runs if run[0]]

    def _saved(self, stage: Stage) -> float:
        activation, gathers = self.activations.saved_by_selection()
        return stage.select_recomputed * activation + stage.regathered * gathers

    def _cast(self, weights: WeightShare) -> float:
        """A layer computes on a copy of its weights, unless they are of the compute type and in one graph."""
        copies = self.shape.parameter_bytes != self.shape.compute_bytes or self.layout.accumulates
        if not copies or self.shape.as_published:
            return 0
        return weights.cast_values * self.shape.compute_bytes

    def _gathered(self, weights: WeightShare) -> float:
        return weights.gathered_values * self.shape.compute_bytes

    def _single_pass(self, stage: Stage, weights: WeightShare) -> tuple[float, float]:
        """One graph runs forwards, then backwards: layer by layer, activations give way to gradients."""
        level = self.layout.optimizer_level
        runs = self._runs(stage)

        def kept(kind: int, recomputed: bool) -> float:
            own = self.layer_weights[kind]
            gathered = 0 if level == 3 or (recomputed and self.layout.regathers) else self._gathered(own)
            return gathered + (self.kept[kind].recomputed if recomputed else self.kept[kind].whole + self._cast(own))

        def gradients(own: WeightShare) -> float:
            # What goes into a collective is not freed before the step's end.
            return own.shared_bytes + own.bytes

        alive = sum(count * kept(kind, again) for count, kind, again in runs) + self.activations.mask()
        alive -= self._saved(stage)
        if self.shape.training.swaps_optimizer:  # the graph fetches the moments before anything else
            alive += 2 * FLOAT32 * self.trained(stage).values
        loss = alive + self.activations.loss() + self._gathered(self.head) + self._cast(self.head)
        if not self.is_lora:
            alive += gradients(self.head)
        backward = gradients(self.trained(stage))
        if stage.recomputed and self.embedding.gathered_values and not self.is_lora:
            backward -= self.embedding.shared_bytes  # it comes last, when a recomputed layer's gathers have let go
        for count, kind, again in reversed(runs):
            own = self.kept[kind]
            working = own.backward_again + kept(kind, False) - kept(kind, True) if again else own.backward
            change = gradients(self.trained_layers[kind]) - kept(kind, again)
            backward = max(backward, alive + working + max(0, (count - 1) * change))
            alive += count * change
        return loss, backward

    def _accumulating_passes(self, stage: Stage, weights: WeightShare) -> tuple[float, float]:
        """Sharded weights are gathered once for the step; all else is kept for each micro batch in flight."""
        layout = self.layout
        runs = self._runs(stage)
        is_last = self._is_last(stage)
        level = layout.optimizer_level
        size = self.shape.compute_bytes

        def kept(kind: int) -> float:
            own = self.layer_weights[kind]
            shards = own.bytes if level == 3 else 0
            experts = own.expert_values * size if self.shape.mcore else 0
            return self.kept[kind].whole + max(self._cast(own), experts) + shards

        one_pass = sum(count * (self.kept[kind].recomputed if again else kept(kind)) for count, kind, again in runs)
        one_pass -= self._saved(stage)
        in_flight = layout.in_flight(stage.index)
        masks = self.activations.mask() * (in_flight * layout.interleave + 1)
        gathered = self._gathered(weights) if level < 3 else 0
        if stage.index == 0 and level < 3:  # the embedding is gathered in its own type, until the last forward pass
            is_alive = layout.micro_batches > in_flight or is_last
            table_size = self.shape.embedding_bytes if is_alive else 0
            gathered += self.embedding.gathered_values * (table_size - size)
        alive = in_flight * one_pass + masks + gathered
        loss = alive + self.activations.loss() + self._cast(self.head) if is_last else 0

        largest = max((self.layer_weights[kind].largest_local_values for _, kind, _ in runs), default=0)
        working = freed = 0.0
        for count, kind, again in reversed(runs):  # each run's last layer, when the runs after it have gone
            own = self.kept[kind]
            working = max(working, (own.backward_again + kept(kind) if again else own.backward) - freed)
            freed += count * (own.recomputed if again else kept(kind))
        if level == 3:
            working = max(working, largest * (size + FLOAT32))
        working += 2 * self.activations.residual
        # The embedding's gradient is dense, and comes when this micro batch's activations have gone.
        ends = [
            self.embedding.local_bytes - one_pass if stage.index == 0 else 0,
            self.head.local_bytes * (1 + size / self.shape.parameter_bytes) if is_last else 0,
        ]
        if level == 2:
            ends.append(weights.local_bytes + weights.bytes - one_pass)
        return loss, alive + (working if self.is_lora else max(working, *ends))

    def _update(self, weights: WeightShare) -> float:
        """MindFormers' AdamW is made of separate operators, and each runs across all weights before the next.

        So the clipped gradients and one product are alive for all weights at once. In a pipeline so are a second
        product, copies of both moments, and the weights cast to float32. Swapped moments come to the device
        all at once. Muon goes weight by weight.
        """
        every = weights.values * FLOAT32
        largest = weights.largest_values * FLOAT32
        casts = self.shape.parameter_bytes != FLOAT32
        if self.shape.training.muon:
            return every + 2 * largest
        if self.shape.training.swaps_optimizer and self.layout.mesh.pp == 1:
            return 4 * every
        if self.layout.mesh.pp > 1:
            return (5 + casts) * every + (1 + casts) * largest
        return (1 if casts and self.layout.accumulates else 2) * every + 2 * largest
