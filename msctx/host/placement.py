"""Which cores and memory each rank gets: a pure function of the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from msctx.host.cpulist import format_list
from msctx.host.npu_smi import Npu
from msctx.host.topology import Core, Host, NumaNode

T = TypeVar("T")


@dataclass(frozen=True)
class CpuAssignment:
    local_rank: int
    device: int | None
    cpus: tuple[int, ...]
    nodes: tuple[int, ...]  # to take memory from


@dataclass(frozen=True)
class HostPlacement:
    assignments: tuple[CpuAssignment, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def bind_file(self) -> dict[str, Any]:
        """The file that `msrun --bind_numa` reads."""
        assignments = {
            f"device{assignment.local_rank if assignment.device is None else assignment.device}": assignment
            for assignment in self.assignments
        }
        return {
            "bind_config": {"bind_cpu_mode": "cpu", "bind_memory_mode": "numa"},
            "bind_cpu": {name: {"main": format_list(assignment.cpus)} for name, assignment in assignments.items()},
            "bind_memory": {
                name: assignment.nodes[0] if len(assignment.nodes) == 1 else format_list(assignment.nodes)
                for name, assignment in assignments.items()
            },
        }


def place(host: Host, ranks: int, visible: Sequence[Npu] | None = None) -> HostPlacement:
    """Place `ranks` local ranks, which take the `visible` devices in order.

    Every device of the host gets a share, used or not, so that two jobs never choose the same cores.
    Where devices 0 and 1 sit on node 6, whose socket also has node 7, they get nodes 6 and 7.
    """
    used = list(host.devices if visible is None else visible)[:ranks]
    nodes = [node for node in host.nodes if node.cores]
    cores = [core for node in nodes for core in node.cores]
    notes = []
    warnings = list(host.notes)
    if len(used) < ranks:
        if used:
            warnings.append(
                f"{ranks} ranks have only {len(used)} visible devices: the cores are divided evenly, node by node"
            )
        else:
            notes.append("no Ascend device was found: the cores are divided evenly, node by node")
        planned = mine = [Npu(index) for index in range(ranks)]
    else:
        planned = list(host.devices)
        mine = used
        if unknown := [device.id for device in used if device.node is None]:
            notes.append(
                f"the node of devices {format_list(unknown)} is unknown: the cores are divided evenly, node by node"
            )
        if ranks <= len(cores) < len(planned):
            warnings.append(f"{len(cores)} cores cannot serve all {len(planned)} devices: jobs may collide")
            planned = mine

    if len(cores) < ranks:
        warnings.append(f"{ranks} ranks must share {len(cores)} cores")
        shares = {device.id: [cores[index * len(cores) // ranks]] for index, device in enumerate(mine)}
    elif all(device.node is None for device in planned):
        shares = {device.id: part for device, part in zip(planned, _slices(nodes, len(planned)), strict=True)}
    else:
        shares = _near_devices(host, planned)

    assignments = []
    for rank, device in enumerate(mine):
        cpus = tuple(sorted(cpu for core in shares[device.id] for cpu in core))
        assignments.append(
            CpuAssignment(rank, used[rank].id if rank < len(used) else None, cpus, memory_nodes(host, cpus))
        )
    return HostPlacement(tuple(assignments), tuple(notes), tuple(warnings))


def memory_nodes(host: Host, cpus: Sequence[int]) -> tuple[int, ...]:
    """The nodes of these CPUs; for one without usable memory, the nearest that has some."""
    wanted = set(cpus)
    homes = [node for node in host.nodes if any(core[0] in wanted for core in node.cores)]
    banks = [node for node in host.nodes if node.has_memory] or homes
    return tuple(sorted({(home if home in banks else min(banks, key=home.distance)).id for home in homes}))


def _slices(nodes: list[NumaNode], ranks: int) -> list[list[Core]]:
    """Whole nodes for each rank, or whole ranks for each node."""
    if ranks < len(nodes):
        return [[core for node in part for core in node.cores] for part in _split(nodes, ranks)]
    tenants = [1] * len(nodes)
    for _ in range(ranks - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda index: len(nodes[index].cores) / (tenants[index] + 1))
        tenants[roomiest] += 1
    return [part for node, count in zip(nodes, tenants, strict=True) for part in _split(node.cores, count)]


def _near_devices(host: Host, devices: list[Npu]) -> dict[int, list[Core]]:
    node_by_id = {node.id: node for node in host.nodes}
    sockets: dict[int | None, list[NumaNode]] = {}
    for node in host.nodes:
        if node.cores:
            sockets.setdefault(node.socket, []).append(node)
    size = {socket: sum(len(node.cores) for node in nodes) for socket, nodes in sockets.items()}
    home = {device.id: None if device.node is None else node_by_id[device.node] for device in devices}

    def distance(device: int, node: NumaNode) -> int:
        own = home[device]
        return own.distance(node) if own else 0

    # A device leaves its socket only when that has no core left for it.
    tenants: dict[int | None, list[int]] = {socket: [] for socket in sockets}
    homeless: list[int] = []
    # Those whose own node has cores stay first.
    for device, own in sorted(home.items(), key=lambda pair: not (pair[1] and pair[1].cores)):
        has_room = own is not None and len(tenants.get(own.socket, ())) < size.get(own.socket, 0)
        (tenants[own.socket] if own and has_room else homeless).append(device)
    for device in homeless:
        own = home[device]
        offers = {
            socket: (
                size[socket] // (len(tenants[socket]) + 1),
                -min(distance(device, node) for node in nodes),
            )
            for socket, nodes in sockets.items()
            if len(tenants[socket]) < size[socket]
        }
        # A node without CPUs belongs to the nearest socket; any other guest goes where there is most room.
        nearest_first = own is not None and own.socket is None
        tenants[max(offers, key=lambda s: offers[s][:: -1 if nearest_first else 1])].append(device)

    shares: dict[int, list[Core]] = {device: [] for device in home}
    for socket, members in tenants.items():
        free = {node.id: list(node.cores) for node in sockets[socket]}
        quotas = dict(zip(members, map(len, _split(range(size[socket]), len(members))), strict=True))
        pairs = [(device, node) for device in members for node in sockets[socket]]
        for device, node in sorted(pairs, key=lambda pair: (home[pair[0]] is not pair[1], distance(*pair))):
            wanted = quotas[device] - len(shares[device])
            shares[device] += free[node.id][:wanted]
            del free[node.id][:wanted]
    return shares


def _split(items: Sequence[T], parts: int) -> list[list[T]]:
    """Runs whose lengths differ by one at most, the longer ones first."""
    lengths = (len(items[part::parts]) for part in range(parts))  # as if they were dealt out in turn
    return [list(items[start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]
