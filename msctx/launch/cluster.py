"""Who takes part in a launch, and where they meet."""

import ipaddress
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from msctx.diagnostics import SetupError
from msctx.host.rank_table import RankTable

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8118

_reserved: dict[int, socket.socket] = {}


@dataclass(frozen=True)
class Cluster:
    workers: int
    nodes: int = 1
    node_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int = DEFAULT_PORT
    host_names: tuple[str, ...] = ()  # known only from a rank table

    @property
    def local_workers(self) -> int:
        return self.workers // self.nodes

    def ranks_of(self, node: int) -> range:
        return range(node * self.local_workers, (node + 1) * self.local_workers)

    def name_of(self, node: int) -> str:
        name = self.host_names[node] if self.host_names else self.master_addr if node == 0 else None
        return f"node {node}" + (f" ({name})" if name else "")


def make_cluster(
    workers: int,
    table: RankTable | None = None,
    *,
    nodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
) -> Cluster:
    """Fill in what the flags leave open, and refuse what does not go together."""
    names = tuple(server.address for server in table.servers) if table else ()
    if table:
        _refuse_disagreement(table, workers, nodes)
        nodes = len(names)
        if node_rank is None:
            node_rank = next((node for node, name in enumerate(names) if name in _own_addresses()), None)
        master_addr = master_addr or (names[0] if nodes > 1 and _is_address(names[0]) else None)
    nodes = nodes or 1
    if workers % nodes:
        raise SetupError(f"{workers} workers do not divide among {nodes} nodes; msrun needs equal nodes")
    if nodes > 1 and (node_rank is None or master_addr is None):
        missing = "--node-rank" if node_rank is None else "--master-addr"
        raise SetupError(f"a job on {nodes} nodes needs {missing}")
    if (node_rank or 0) >= nodes:
        raise SetupError(f"--node-rank is {node_rank}, but the job has {nodes} node(s); set --nodes")
    cluster = Cluster(workers, nodes, node_rank or 0, master_addr or LOOPBACK, master_port or DEFAULT_PORT, names)
    return cluster if nodes > 1 else _with_free_port(cluster, master_port)


def refuse_unusable_address(cluster: Cluster) -> None:
    """msrun starts the scheduler on whichever host has the master's address, whatever its node rank."""
    with master_socket(cluster, socket.SOCK_STREAM) as probe:
        is_here = _can_bind(probe, cluster.master_addr, 0)
    if is_here != (cluster.node_rank == 0):
        raise SetupError(
            f"--master-addr {cluster.master_addr} is {'' if is_here else 'not '}an address of this host, "
            f"which is node {cluster.node_rank}; it must be node 0's alone"
        )
    with master_socket(cluster, socket.SOCK_STREAM) as probe:
        is_free = _can_bind(probe, cluster.master_addr, cluster.master_port) and _reserve(cluster.master_port)
        if is_here and not is_free:
            raise SetupError(f"port {cluster.master_port} is in use; give every node another --master-port")


def master_socket(cluster: Cluster, kind: socket.SocketKind) -> socket.socket:
    try:
        return socket.socket(socket.getaddrinfo(cluster.master_addr, None)[0][0], kind)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--master-addr {cluster.master_addr} does not resolve: {error}") from error


def _with_free_port(cluster: Cluster, wanted: int | None) -> Cluster:
    """Two jobs that start together would both find a fixed default free, so let the kernel choose."""
    for port in (wanted or 0, 0, 0):
        with master_socket(cluster, socket.SOCK_STREAM) as probe:
            if _can_bind(probe, cluster.master_addr, port) and _reserve(probe.getsockname()[1]):
                return replace(cluster, master_port=probe.getsockname()[1])
    return cluster


def _reserve(port: int) -> bool:
    """The scheduler takes its port only seconds after our test. Until we exit, other launches pass this one over."""
    if port not in _reserved and sys.platform == "linux":
        marker = socket.socket(socket.AF_UNIX)
        try:
            marker.bind(f"\0msctx-port-{port}")
        except OSError:
            marker.close()
            return False
        _reserved[port] = marker
    return True


def _can_bind(probe: socket.socket, address: str, port: int) -> bool:
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        probe.bind((address, port))
    except OSError:
        return False
    return True


def _refuse_disagreement(table: RankTable, workers: int, nodes: int | None) -> None:
    sizes = sorted({len(server.devices) for server in table.servers})
    if table.size != workers:
        raise SetupError(f"the rank table has {table.size} ranks, but the job has {workers} workers")
    if nodes not in (None, len(table.servers)):
        raise SetupError(f"the rank table has {len(table.servers)} servers, but --nodes is {nodes}")
    if len(sizes) > 1:
        raise SetupError(f"the rank table's servers have {sizes[0]} to {sizes[-1]} devices; msrun needs equal nodes")


def _own_addresses() -> set[str]:
    return {socket.gethostname(), *(entry.address for entries in psutil.net_if_addrs().values() for entry in entries)}


def _is_address(text: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False
