"""The layouts that a search considers, and the settings that describe one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any

from msctx.config.tree import thaw
from msctx.layout.job import Job
from msctx.layout.mesh import DEGREE_KEYS, Mesh, divisors
from msctx.layout.settings import optimizer_shard_size, resplit
from msctx.layout.stages import Chunks, offset_for
from msctx.rules import keys
from msctx.rules.world import is_device_count
from msctx.sizing.cluster import memory_cap_mib, memory_limit_mib
from msctx.sizing.layout import Layout, Stage, layout_of
from msctx.sizing.shape import Shape, shape_of

BATCH_SIZE = "runner_config.batch_size"
OFFSET = f"{keys.MODEL}.offset"
CHUNKS = f"{keys.MODEL}.pp_interleave_num"
LEVEL = "parallel.parallel_optimizer_config.optimizer_level"
_SHARD_ACCUMULATOR = "parallel.parallel_optimizer_config.gradient_accumulation_shard"

_MOST_CHUNKS = 4
_MOST_SAMPLES = 8
_LEAST_TOKENS = 2048  # of a sequence on one context-parallel rank

# What can be held fixed, by a short name.
DIMENSIONS = {
    **DEGREE_KEYS,
    "interleave": CHUNKS,
    "micro-batch-size": BATCH_SIZE,
    "micro-batches": keys.MICRO_BATCHES,
    "sequence-parallel": keys.SEQUENCE_PARALLEL,
    "recompute": keys.RECOMPUTE,
    "optimizer-sharding": keys.SHARD_OPTIMIZER,
    "optimizer-level": LEVEL,
    "offset": OFFSET,
}


@dataclass(frozen=True)
class Space:
    job: Job
    shape: Shape
    global_batch: int
    fixed: Mapping[str, Any]  # by dotted key

    @classmethod
    def of(cls, job: Job, global_batch: int, held: Iterable[str] = ()) -> "Space":
        """`held` names the keys that keep the job's values."""
        unset = {OFFSET: 0, CHUNKS: 1, LEVEL: "level1", keys.SHARD_OPTIMIZER: False}
        values = {key: unset.get(key) if job.config[key] is None else job.config[key] for key in held}
        values |= {CHUNKS: job.model.count("pp_interleave_num", 1)} if CHUNKS in values else {}
        return cls(job, shape_of(job), global_batch, values)

    def meshes(self, world_size: int | None) -> Iterator[Mesh]:
        """Those of one size, or of every size that the global batch allows."""
        shape, experts = self.shape, self.shape.experts
        tensor = gcd(shape.heads, shape.ffn, shape.heads if shape.latent else shape.kv_heads)
        tensor = gcd(tensor, shape.vocab if shape.mcore else tensor)
        pieces = [cp for cp in divisors(shape.sequence) if cp == 1 or shape.sequence // cp >= _LEAST_TOKENS]
        degrees = product(
            self._choices(keys.MP, divisors(tensor)),
            self._choices(keys.CP, pieces if self.job.model.flag("use_flash_attention") else [1]),
            self._choices(keys.PP, range(1, shape.layers + 1)),
        )
        data_degrees = self._choices(keys.DP, divisors(self.global_batch))
        for mp, cp, pp in degrees:
            for dp in data_degrees:
                size = dp * mp * cp * pp
                if size == (world_size or size) and is_device_count(size):
                    spread = divisors(gcd(experts.count, dp * mp)) if experts else [1]
                    yield from (Mesh(dp, mp, cp, pp, ep) for ep in self._choices(keys.EP, spread))

    def layouts(self, mesh: Mesh) -> Iterator[Layout]:
        samples, left_over = divmod(self.global_batch, mesh.dp)
        base = layout_of(self.job)
        sizes = [size for size in divisors(samples) if size <= _MOST_SAMPLES]
        count = self.fixed.get(keys.MICRO_BATCHES, self.fixed.get(keys.ACCUMULATION))
        chunks = range(1, min(_MOST_CHUNKS, self.shape.layers // mesh.pp) + 1) if mesh.pp > 1 else [1]
        splits = mesh.mp > 1 and self.shape.sequence % (mesh.mp * mesh.cp) == 0
        for size, interleave, level, sequence_parallel in product(
            self._choices(BATCH_SIZE, sizes if count is None else [max(samples // count, 1)]),
            self._choices(CHUNKS, chunks),
            self._levels(mesh),
            self._choices(keys.SEQUENCE_PARALLEL, [splits]),
        ):
            batches, spare = divmod(samples, size)
            # An interleaved schedule sends micro batches through in rounds, one for each stage.
            fills = batches >= mesh.pp and (interleave == 1 or (mesh.pp > 1 and batches % mesh.pp == 0))
            if left_over or spare or count not in (None, batches) or not (fills or (count and interleave == 1)):
                continue
            if mesh.pp * interleave <= self.shape.layers and (level != 2 or batches > 1 or LEVEL in self.fixed):
                yield Layout(
                    mesh,
                    size,
                    batches,
                    interleave,
                    sequence_parallel,
                    level,
                    shard_size=self.fixed.get(optimizer_shard_size(self.job.config)[0], -1),
                    shard_threshold_kb=base.shard_threshold_kb,
                    regathers=base.regathers,
                )

    def settings(self, layout: Layout, chunks: Chunks, stages: Sequence[Stage]) -> dict[str, Any]:
        """The dotted keys that turn the job into this layout, with those that depend on them."""
        config, mesh, piped = self.job.config, layout.mesh, layout.mesh.pp > 1
        counts = [stage.recomputed for stage in stages]
        everything = all(stage.recomputed == stage.layers for stage in stages)
        values: dict[str, Any] = {key: mesh.degree(axis) for axis, key in DEGREE_KEYS.items()}
        values |= {
            BATCH_SIZE: layout.micro_batch_size,
            keys.MICRO_BATCHES: layout.micro_batches if piped else 1,
            keys.ACCUMULATION: 1 if piped else layout.micro_batches,
            keys.SEQUENCE_PARALLEL: layout.sequence_parallel,
            keys.SHARD_OPTIMIZER: layout.optimizer_level > 0,
            keys.RECOMPUTE: self.fixed.get(keys.RECOMPUTE, everything or (any(counts) and counts)),
            OFFSET: offset_for(chunks),
        }
        interleaving = {CHUNKS: layout.interleave, keys.INTERLEAVE: layout.interleave > 1, keys.SCHEDULER: "1f1b"}
        values |= interleaving if layout.interleave > 1 or "parallel.pipeline_config" in config else {}
        if layout.optimizer_level > 1 or LEVEL in config:
            values[LEVEL] = f"level{max(layout.optimizer_level, 1)}"
        # Settings that would otherwise make the job differ from the one that was sized.
        neutral = {
            "use_parallel": True,
            "micro_batch_interleave_num": 1,
            "recompute_config.select_recompute": False,
            "recompute_config.select_comm_recompute": False,
            "parallel_config.context_parallel_algo": "colossalai_cp",
        }
        neutral |= {} if self.shape.mcore else {"parallel_config.vocab_emb_dp": False}
        values |= {key: value for key, value in neutral.items() if config[key] != value}
        stale: dict[str, Any] = {"parallel.pipeline_stages": mesh.pp, "parallel.device_num": mesh.size}
        stale |= {CHUNKS: layout.interleave, optimizer_shard_size(config)[0]: layout.shard_size}
        stale |= {_SHARD_ACCUMULATOR: None if LEVEL in values else False}
        stale |= {} if layout.sequence_parallel else {f"{keys.MODEL}.fine_grain_interleave": 1}
        values |= {key: value for key, value in stale.items() if key in config}
        if config[keys.PARALLEL_MODE].name != "SEMI_AUTO_PARALLEL":
            values[keys.PARALLEL_MODE] = "SEMI_AUTO_PARALLEL"
        if (cap := memory_cap_mib(config)) < (memory_limit_mib(config) or 0):
            values["context.max_device_memory"] = f"{cap / 1024:g}GB"
        if isinstance(strategy := config[keys.DATASET_STRATEGY], tuple):
            values[keys.DATASET_STRATEGY] = resplit(strategy, mesh.dp)
        return dict(thaw(values))

    def _choices(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[key]] if key in self.fixed else options

    def _levels(self, mesh: Mesh) -> list[int]:
        levels = [int(level[-1]) for level in self._choices(LEVEL, ["level3", "level2", "level1"])]
        wanted = self.fixed.get(keys.SHARD_OPTIMIZER, True if LEVEL in self.fixed else None)
        if wanted is None:
            return [*levels, 0] if mesh.dp * mesh.cp > 1 else [0]
        return levels if wanted else [0]
