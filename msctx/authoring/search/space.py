"""The layouts that a search considers, and the settings that describe one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd
from typing import Any

from msctx.job import Job
from msctx.job.layout import Layout
from msctx.job.mesh import Mesh, divisors, is_device_count
from msctx.job.sections import Changes, Setting
from msctx.job.stages import Chunks
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib, memory_limit_mib
from msctx.sizing.shape import Shape, shape_of
from msctx.sizing.stages import Stage

_MOST_CHUNKS = 4
_MOST_SAMPLES = 8
_LEAST_TOKENS = 2048  # of a sequence on one context-parallel rank

# What can be held fixed, by a short name.
DIMENSIONS: dict[str, Callable[[Job], Setting[Any]]] = {
    "dp": lambda job: job.parallelism.dp,
    "mp": lambda job: job.parallelism.mp,
    "cp": lambda job: job.parallelism.cp,
    "pp": lambda job: job.parallelism.pp,
    "ep": lambda job: job.parallelism.ep,
    "interleave": lambda job: job.pipeline.chunks,
    "micro-batch-size": lambda job: job.batch.size,
    "micro-batches": lambda job: job.batch.micro_batches,
    "sequence-parallel": lambda job: job.parallelism.sequence_parallel,
    "recompute": lambda job: job.recompute.layers,
    "optimizer-sharding": lambda job: job.optimizer.sharded,
    "optimizer-level": lambda job: job.optimizer.level,
    "offset": lambda job: job.pipeline.offset,
}


def searched_settings(job: Job) -> list[Setting[Any]]:
    return [*(pick(job) for pick in DIMENSIONS.values()), job.batch.accumulation, job.optimizer.shard_size]


def cap_mib(job: Job, mesh: Mesh) -> float:
    """Where the card has less than the config's limit, the cap is rounded down to half a GiB."""
    cap = memory_cap_mib(job, mesh)
    return max(cap // 512 * 512, min(cap, 512)) if cap < (memory_limit_mib(job) or 0) else cap


def lower_limit(job: Job, mesh: Mesh) -> Changes:
    cap = cap_mib(job, mesh)
    return {job.device.max_memory: f"{cap / 1024:g}GB"} if cap < (memory_limit_mib(job) or 0) else {}


@dataclass(frozen=True)
class Space:
    job: Job
    shape: Shape
    global_batch: int
    fixed: Changes

    @classmethod
    def of(cls, job: Job, global_batch: int, held: Iterable[str] = ()) -> "Space":
        """`held` names the keys that keep the job's values."""
        keys = set(held) - {""}
        unset = {job.optimizer.level: "level1", job.optimizer.sharded: False, job.optimizer.shard_size: -1}
        settings = (setting for setting in searched_settings(job) if setting.key in keys)
        fixed = {setting: unset.get(setting) if setting.value is None else setting.value for setting in settings}
        return cls(job, shape_of(job), global_batch, fixed)

    def meshes(self, world_size: int | None) -> Iterator[Mesh]:
        """Yields the meshes of one size, or of every size that the global batch allows."""
        shape = self.shape
        parallelism = self.job.parallelism
        tensor = gcd(shape.heads, shape.ffn, shape.heads if shape.latent else shape.kv_heads)
        tensor = gcd(tensor, shape.vocab if shape.mcore else tensor)
        pieces = [cp for cp in divisors(shape.sequence) if cp == 1 or shape.sequence // cp >= _LEAST_TOKENS]
        for mp, cp, pp, dp in product(
            self.choices(parallelism.mp, divisors(tensor)),
            self.choices(parallelism.cp, pieces if self.job.model.flash_attention.value else [1]),
            self.choices(parallelism.pp, range(1, shape.layers + 1) if self.job.model.code.has_stages else [1]),
            self.choices(parallelism.dp, divisors(self.global_batch)),
        ):
            size = dp * mp * cp * pp
            if size == (world_size or size) and is_device_count(size):
                spread = (
                    divisors(gcd(shape.experts.count, dp * mp * (cp if shape.pynative else 1)))
                    if shape.experts
                    else [1]
                )
                yield from (Mesh(dp, mp, cp, pp, ep) for ep in self.choices(parallelism.ep, spread))

    def layouts(self, mesh: Mesh) -> Iterator[Layout]:
        job = self.job
        layers = self.shape.layers
        shard_size = self.fixed.get(job.optimizer.shard_size, -1)
        base = self._own_layout
        chunks = range(1, min(_MOST_CHUNKS, layers // mesh.pp) + 1) if mesh.pp > 1 else [1]
        splits_sequence = mesh.mp > 1 and self.shape.sequence % (mesh.mp * mesh.cp) == 0
        for (size, count), interleave, level, sequence_parallel in product(
            self._micro_batches(mesh),
            self.choices(job.pipeline.chunks, chunks),
            self._levels(mesh),
            self.choices(job.parallelism.sequence_parallel, [splits_sequence]),
        ):
            has_accumulator = level != 2 or count > 1 or job.optimizer.level in self.fixed
            if mesh.pp * interleave <= layers and has_accumulator and self._fills(mesh.pp, count, interleave):
                choices = (mesh, size, count, interleave, sequence_parallel, level, shard_size)
                yield Layout(*choices, shard_threshold_kb=base.shard_threshold_kb, regathers=base.regathers)

    def settings(self, layout: Layout, chunks: Chunks, stages: Sequence[Stage]) -> dict[str, Any]:
        """The dotted keys that turn the job into this layout."""
        job = self.job
        recomputed = None if job.recompute.layers in self.fixed else [stage.recomputed for stage in stages]
        changes = job.changes_for(layout) | job.stage_changes(chunks, recomputed)
        return job.edits(changes | lower_limit(job, layout.mesh))

    @cached_property
    def cluster(self) -> Cluster:
        return cluster_of(self.job)

    @cached_property
    def _own_layout(self) -> Layout:
        return self.job.layout

    @property
    def _fixed_count(self) -> int | None:
        count: int | None = self.fixed.get(self.job.batch.micro_batches, self.fixed.get(self.job.batch.accumulation))
        return count

    def _micro_batches(self, mesh: Mesh) -> list[tuple[int, int]]:
        """Lists each size and number of micro batches that gives the global batch."""
        samples = self.global_batch // mesh.dp
        fixed_count = self._fixed_count
        usual = [size for size in divisors(samples) if size <= _MOST_SAMPLES]
        sizes = self.choices(self.job.batch.size, [max(samples // fixed_count, 1)] if fixed_count else usual)
        pairs = ((size, fixed_count or samples // size) for size in sizes)
        return [(size, count) for size, count in pairs if size * count * mesh.dp == self.global_batch]

    def _fills(self, stages: int, micro_batches: int, interleave: int) -> bool:
        """An interleaved schedule sends micro batches through in rounds, one for each stage."""
        if interleave > 1:
            return stages > 1 and micro_batches % stages == 0
        return micro_batches >= stages or self._fixed_count is not None

    def choices(self, setting: Setting[Any], options: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[setting]] if setting in self.fixed else options

    def _levels(self, mesh: Mesh) -> list[int]:
        optimizer = self.job.optimizer
        if self.shape.pynative:
            return [3]
        levels = [int(level[-1]) for level in self.choices(optimizer.level, ["level3", "level2", "level1"])]
        wanted = self.fixed.get(optimizer.sharded, True if optimizer.level in self.fixed else None)
        if wanted is None:
            return [*levels, 0] if mesh.dp * mesh.cp > 1 else [0]
        return levels if wanted else [0]
