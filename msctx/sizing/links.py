"""How fast a cluster's devices exchange bytes."""

from dataclasses import dataclass

from msctx.sizing.cluster import Cluster
from msctx.sizing.rates import EFFICIENCY


@dataclass(frozen=True)
class Links:
    cluster: Cluster

    def seconds(self, size: float, ranks: int, span: int) -> float:
        """Times one pass round a ring of `ranks`, which lie among `span` neighbouring devices."""
        return 0 if ranks == 1 else size * (ranks - 1) / ranks / self.bandwidth(span, ranks)

    def bandwidth(self, span: int, ranks: int) -> float:
        per_node = self.cluster.devices_per_node
        if span <= per_node:
            return self.within_host(ranks)
        # A group's members within one host share out the traffic that leaves it.
        links = max(ranks * per_node // span, 1)
        return min(self.between_hosts * links, self.within_host(per_node))

    def within_host(self, ranks: int) -> float:
        return link_share(self.cluster, ranks) * self.cluster.rates.node_links / self.cluster.node_factor * 1e9

    @property
    def between_hosts(self) -> float:
        return self.cluster.network_bandwidth * EFFICIENCY / self.cluster.network_factor * 1e9


def link_share(cluster: Cluster, ranks: int) -> float:
    """The GB/s that a device has to so many of its host's devices, by the data sheet."""
    others = cluster.devices_per_node - 1
    return cluster.node_bandwidth * (1 if cluster.switched or not others else min((ranks - 1) / others, 1))
