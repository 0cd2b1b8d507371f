"""The choices that decide a job's memory and speed, apart from the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from msctx.layout.job import Job
from msctx.layout.mesh import Mesh
from msctx.layout.settings import optimizer_shard_size
from msctx.layout.stages import Chunks
from msctx.sizing.shape import Shape

_OPTIMIZER = "parallel.parallel_optimizer_config"


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    micro_batch_size: int = 1
    micro_batches: int = 1
    interleave: int = 1
    sequence_parallel: bool = False
    optimizer_level: int = 0  # 0: no sharding; otherwise MindSpore's level
    shard_size: int = -1
    shard_threshold_kb: int = 64
    whole_vocabulary: bool = False
    scheduler: str = "1f1b"
    regathers: bool = False  # whether recomputation gathers sharded weights again

    @property
    def accumulates(self) -> bool:
        return self.mesh.pp > 1 or self.micro_batches > 1

    def in_flight(self, stage: int) -> float:
        """The most forward passes over all of a stage's layers that await their backward pass."""
        stages, chunks = self.mesh.pp, self.interleave
        if stages > 1 and self.scheduler == "gpipe":
            return self.micro_batches
        ahead = (stages - stage - 1) * (2 if chunks > 1 and self.scheduler == "1f1b" else 1)
        return min(self.micro_batches, (ahead + (chunks - 1) * stages + 1) / chunks)


@dataclass(frozen=True)
class Stage:
    """A stage's layers. Recomputation takes the first ones, which are the dense ones."""

    index: int
    dense: int
    with_experts: int
    recomputed: int = 0
    lightened: int = 0  # further layers that recompute their activation function alone
    regathered: int = 0  # further layers that gather their inputs again

    @property
    def layers(self) -> int:
        return self.dense + self.with_experts


def layout_of(job: Job) -> Layout:
    config = job.config
    level = int((config[f"{_OPTIMIZER}.optimizer_level"] or "level1")[-1])
    level = max(level, 2 if config[f"{_OPTIMIZER}.gradient_accumulation_shard"] else 1)
    threshold = config[f"{_OPTIMIZER}.parallel_optimizer_threshold"]
    return Layout(
        job.mesh,
        job.micro_batch_size,
        job.micro_batches,
        job.interleave if job.mesh.pp > 1 else 1,
        sequence_parallel=config["parallel_config.use_seq_parallel"],
        optimizer_level=level if job.compiler_shards and config["parallel.enable_parallel_optimizer"] else 0,
        shard_size=optimizer_shard_size(config)[1],
        shard_threshold_kb=64 if threshold is None else threshold,
        whole_vocabulary=not job.is_mcore and job.mesh.pp == 1 and config["parallel_config.vocab_emb_dp"],
        scheduler=config["parallel.pipeline_config.pipeline_scheduler"] or "1f1b",
        regathers=config["recompute_config.parallel_optimizer_comm_recompute"] is True,
    )


def stages_of(
    shape: Shape, chunks: Chunks, recompute: Any = False, select: Any = False, gathers: Any = False
) -> list[Stage]:
    """The last three are `recompute`, `select_recompute` and `select_comm_recompute`."""
    starts = list(accumulate((count for row in chunks for count in row), initial=0))
    count = len(chunks[0])
    stages = []
    for index in range(count):
        spans = (range(starts[chunk], starts[chunk + 1]) for chunk in range(index, len(starts) - 1, count))
        layers = [layer for span in spans for layer in span]
        with_experts = sum(map(shape.has_experts, layers))
        whole = min(_count_for(recompute, index), len(layers))
        partly = (max(min(_count_for(setting, index), len(layers)) - whole, 0) for setting in (select, gathers))
        stages.append(Stage(index, len(layers) - with_experts, with_experts, whole, *partly))
    return stages


def _count_for(setting: Any, stage: int) -> int:
    every = 10**6
    if isinstance(setting, Mapping):
        return max((_count_for(counts, stage) for counts in setting.values()), default=0)
    if isinstance(setting, bool) or any(isinstance(entry, str) for entry in setting):
        return every if setting else 0
    if any(isinstance(entry, list | tuple) for entry in setting):  # a row for each chunk
        return sum(_count_for(row if isinstance(row, list | tuple) else bool(row), stage) for row in setting)
    entry = setting[stage] if stage < len(setting) else 0
    return every if entry is True else int(entry)
