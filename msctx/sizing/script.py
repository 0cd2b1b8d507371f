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
class NetworkDetail:
    """What a search needs to know of a network, to predict its other layouts."""

    entry: str | None = None  # its name under `msctx.sharding.networks`
    has_styles: bool = False
    layers: Sequence[str] = ()  # patterns of the cells that are worth recomputing
    samples: int = 0  # the first dim of its first argument, over a step's calls
    forward_operations: float = 0
    weights_without_zero: int = 0
    gradients_without_zero: int = 0
    gathered: int = 0  # the bytes of the weights that ZeRO has split, in the type that the layers compute in


@dataclass(frozen=True)
class StepMemory:
    """Bytes on the device in the second step, without fragmentation."""

    resident: int = 0  # as the first network is called
    passes: int = 0  # the peak outside the optimizers
    update: int = 0  # and inside them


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
    detail: NetworkDetail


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
    backward_passes: int
    memory: StepMemory

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> "StepProfile":
        parts = {
            "networks": [
                NetworkUse(**each | {"detail": NetworkDetail(**each["detail"])}) for each in found["networks"]
            ],
            "memory": StepMemory(**found["memory"]),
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
