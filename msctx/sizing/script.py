"""One step of a user's script, as a rehearsal saw it, and the time that it would take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msctx.sizing.cluster import Cluster
from msctx.sizing.links import Links
from msctx.sizing.rates import MEMORY_BANDWIDTH
from msctx.sizing.speed import StepTime

OUTSIDE = "outside"  # stands for what belongs to no sharded network


@dataclass(frozen=True)
class NetworkUse:
    """The sizes are bytes on one rank."""

    name: str
    parameters: int  # of the whole network
    model_parallel: int
    context_parallel: int
    state: str
    recomputed_cells: int
    weights: int
    gradients: int
    optimizer: int
    activations: int  # what its forward passes keep for one backward pass


@dataclass(frozen=True)
class Exchange:
    """All the collectives of one group. An all-reduce counts its bytes twice, since it goes round twice."""

    ranks: int
    span: int  # the neighbouring devices among which the ranks lie
    bytes: int


@dataclass(frozen=True)
class StepProfile:
    networks: Sequence[NetworkUse]
    matrix_operations: float
    attention_operations: float
    moved_bytes: float  # that all other operators read and write
    exchanges: Sequence[Exchange]

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> "StepProfile":
        parts = {
            "networks": [NetworkUse(**each) for each in found["networks"]],
            "exchanges": [Exchange(**each) for each in found["exchanges"]],
        }
        return cls(**{**found, **parts})

    def time_on(self, cluster: Cluster) -> StepTime:
        """Nothing overlaps, since `shard` waits for each collective."""
        rates = cluster.rates
        at_peak = self.matrix_operations / rates.matrix + self.attention_operations / rates.attention
        compute = (at_peak / (cluster.tflops * 1e12) + self.moved_bytes / MEMORY_BANDWIDTH) * cluster.compute_factor
        fixed = rates.step_seconds * cluster.overhead_factor
        return StepTime(compute + fixed, _seconds(self.exchanges, Links(cluster)), bubble=0)


def _seconds(exchanges: Iterable[Exchange], links: Links) -> float:
    return sum(links.seconds(each.bytes, each.ranks, each.span) for each in exchanges)
