"""The choices that decide a job's memory and speed, apart from the model."""

from dataclasses import dataclass

from msctx.job.mesh import Mesh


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
    sequence_splits: int = 1
    dense_shard_size: int | None = None  # in place of `shard_size`, for all but the routed experts

    @property
    def accumulates(self) -> bool:
        return self.mesh.pp > 1 or self.micro_batches > 1

    def in_flight(self, stage: int) -> float:
        """The most forward passes over all of a stage's layers that await their backward pass."""
        stages = self.mesh.pp
        chunks = self.interleave
        if stages > 1 and self.scheduler == "gpipe":
            return self.micro_batches
        ahead = (stages - stage - 1) * (2 if chunks > 1 and self.scheduler == "1f1b" else 1)
        pieces = (ahead + (chunks - 1) * stages) / chunks / self.sequence_splits  # a sequence goes through in pieces
        return min(self.micro_batches, pieces + 1 / chunks)
