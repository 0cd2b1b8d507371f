"""Who takes part in a launch, and where they meet."""

import ipaddress
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from msctx.diagnostics import SetupError
from msctx.host.rank_table import RankTable
from msctx.run.launch.schedulers import Allocation

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8118

_NO_ALLOCATION = Allocation()
_reserved: dict[int, socket.socket] = {}


@dataclass(frozen=True)
class HostGroup:
    workers: int
    nodes: int = 1
    node_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int = DEFAULT_PORT
    host_names: tuple[str, ...] = ()  # known only from a rank table
    scheduler: str | None = None  # such as Slurm
    scheduler_is_apart: bool = False  # MindSpore's scheduler runs on a host that has no ranks

    @property
    def hosts_scheduler(self) -> bool:
        return self.node_rank == 0 and not self.scheduler_is_apart

    @property
    def local_workers(self) -> int:
        return self.workers // self.nodes

    @property
    def place(self) -> str:
        master = f"{self.master_addr}:{self.master_port}"
        return f"{self.scheduler or 'no scheduler'}: node {self.node_rank} of {self.nodes}, master {master}"

    def ranks_of(self, node: int) -> range:
        return range(node * self.local_workers, (node + 1) * self.local_workers)

    def name_of(self, node: int) -> str:
        name = self.master_addr if node == 0 else None
        if self.host_names:
            name = self.host_names[node]
        return f"node {node}" + (f" ({name})" if name else "")


def make_cluster(
    workers: int, table: RankTable | None = None, allocation: Allocation = _NO_ALLOCATION, **flags: Any
) -> HostGroup:
    """Flags win over the scheduler's variables, and those over the table. Refuses what does not go together."""
    place = _with_flags(allocation, workers, flags)
    names = tuple(server.address for server in table.servers) if table else ()
    if table:
        _refuse_disagreement(table, workers, place.nodes)
        place = _with_table(place, table, is_rank_flagged=flags.get("node_rank") is not None)
    nodes = place.nodes or 1
    node_rank = place.node_rank
    if workers % nodes:
        raise SetupError(f"{workers} workers do not divide among {nodes} nodes; msrun needs equal nodes")
    if nodes > 1 and (node_rank is None or place.master_addr is None):
        missing = "--node-rank" if node_rank is None else "--master-addr"
        raise SetupError(f"a job on {nodes} nodes needs {missing}")
    if (node_rank or 0) >= nodes:
        raise SetupError(f"--node-rank is {node_rank}, but the job has {nodes} node(s); set --nodes")
    address = place.master_addr or LOOPBACK
    port = place.master_port or DEFAULT_PORT
    cluster = HostGroup(workers, nodes, node_rank or 0, address, port, names, place.scheduler, place.scheduler_is_apart)
    return cluster if nodes > 1 or place.scheduler_is_apart else _with_free_port(cluster, place.master_port)


def _with_flags(allocation: Allocation, workers: int, flags: Mapping[str, Any]) -> Allocation:
    given = {name: value for name, value in flags.items() if value is not None}
    if allocation.refusal and "node_rank" not in given:
        raise SetupError(allocation.refusal)
    if allocation.doubt and workers > 1 and "nodes" not in given:
        raise SetupError(f"{allocation.scheduler}: {allocation.doubt}; or give --nodes, --node-rank and --master-addr")
    is_alone = workers == 1 or given.get("nodes", allocation.nodes) == 1
    if is_alone and not allocation.scheduler_is_apart:  # whichever of the scheduler's nodes this is
        allocation = Allocation(allocation.scheduler, master_port=allocation.master_port)
    return replace(allocation, **given)


def _with_table(place: Allocation, table: RankTable, *, is_rank_flagged: bool) -> Allocation:
    names = [server.address for server in table.servers]
    own = [node for node, name in enumerate(names) if name in _own_addresses()]
    if own and place.node_rank not in (None, *own) and not is_rank_flagged:
        raise SetupError(
            f"{place.scheduler} makes this node {place.node_rank}, but the {table} has it as server {own[0]}"
        )
    node_rank = next(iter(own), None) if place.node_rank is None else place.node_rank
    master_addr = place.master_addr or (names[0] if len(names) > 1 and _is_address(names[0]) else None)
    return replace(place, nodes=len(names), node_rank=node_rank, master_addr=master_addr)


def with_usable_address(cluster: HostGroup) -> HostGroup:
    """msrun starts the scheduler on whichever host has the master's address on an interface, whatever its node rank."""
    address = resolved(cluster.master_addr)
    if ipaddress.ip_address(address).is_loopback and cluster.nodes > 1 and address not in _own_addresses():
        address = _outward_address(cluster)
        cluster = replace(cluster, master_addr=address)
    with master_socket(cluster, socket.SOCK_STREAM) as probe:
        is_here = _can_bind(probe, address, 0)
    if is_here != cluster.hosts_scheduler:
        raise SetupError(
            f"--master-addr {cluster.master_addr} is {'' if is_here else 'not '}an address of this host, "
            f"which is node {cluster.node_rank}; it must be node 0's alone"
        )
    if is_here and address not in _own_addresses():  # such as 127.0.1.1
        cluster = replace(cluster, master_addr=LOOPBACK)
    with master_socket(cluster, socket.SOCK_STREAM) as probe:
        if is_here and not (_can_bind(probe, address, cluster.master_port) and _reserve(cluster.master_port)):
            raise SetupError(f"port {cluster.master_port} is in use; give every node another --master-port")
    return cluster


def resolved(name: str) -> str:
    try:
        return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--master-addr {name} does not resolve: {error}") from error


def _outward_address(cluster: HostGroup) -> str:
    """Debian gives a host's own name the address 127.0.1.1, where no other host can reach it."""
    entries = (entry for each in psutil.net_if_addrs().values() for entry in each if entry.family == socket.AF_INET)
    outward = [entry.address for entry in entries if not entry.address.startswith("127.")]
    if cluster.node_rank == 0 and len(outward) == 1 and not _is_address(cluster.master_addr):
        return outward[0]
    choices = f" ({', '.join(outward)})" if cluster.node_rank == 0 and outward else ""
    raise SetupError(
        f"--master-addr {cluster.master_addr} is {resolved(cluster.master_addr)} here, which other hosts cannot "
        f"reach; give node 0's own address{choices}"
    )


def master_socket(cluster: HostGroup, kind: socket.SocketKind) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in resolved(cluster.master_addr) else socket.AF_INET, kind)


def _with_free_port(cluster: HostGroup, wanted: int | None) -> HostGroup:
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
        raise SetupError(f"the {table} has {table.size} ranks, but the job has {workers} workers")
    if nodes not in (None, len(table.servers)):
        raise SetupError(f"the {table} has {len(table.servers)} servers, but the job has {nodes} nodes (--nodes)")
    if len(sizes) > 1:
        raise SetupError(f"the servers of the {table} have {sizes[0]} to {sizes[-1]} devices; msrun needs equal nodes")


def _own_addresses() -> set[str]:
    return {socket.gethostname(), *(entry.address for entries in psutil.net_if_addrs().values() for entry in entries)}


def _is_address(text: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False
