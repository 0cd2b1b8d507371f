"""Three planners on the same made-up hosts."""

import timeit
from collections import Counter

from mindspore.runtime.thread_bind_core import _assemble_env_info as mindspore_planner

from msctx.host.placement import place
from msctx.system.tables import format_table
from tests.host.hosts import A2, host_of

# Each with the number of such hosts in the job.
HOSTS = {
    "A2, paired devices": (A2, 1),
    "A2, paired devices, 4 hosts": (A2, 4),
    "A2, interleaved devices": (host_of([[24, 24]] * 4, [6, 0, 6, 0, 4, 2, 4, 2]), 1),
    "x86 with SMT, 16 devices": (host_of([[52], [52]], [0] * 8 + [1] * 8, threads=2), 1),
    "2 sockets, devices 6 and 2": (host_of([[48], [48]], [0] * 6 + [1] * 2), 1),
}


def cpus_of(node):
    return sorted(cpu for core in node.cores for cpu in core)


def by_msctx(host, _hosts):
    return [assignment.cpus for assignment in place(host, len(host.devices)).assignments]


def by_mindspore(host, _hosts):
    """Its planner, given what it would have read from npu-smi, lspci and lscpu. -1 pools the nodes without a device."""
    node_of = {device.id: device.node for device in host.devices}
    pools = {}
    for node in host.nodes:
        pools.setdefault(node.id if node.id in node_of.values() else -1, []).extend(cpus_of(node))
    every = sorted(cpu for cpus in pools.values() for cpu in cpus)
    return list(mindspore_planner(list(node_of), every, True, pools, node_of).values())


def by_mindformers(host, hosts):
    """Its rule is one line: the CPU count over the world size, sliced by global rank. This is the first host."""
    share = sum(len(cpus_of(node)) for node in host.nodes) // (len(host.devices) * hosts)
    return [range(rank * share, (rank + 1) * share) for rank in range(len(host.devices))]


def score():
    rows = []
    for name, (host, hosts) in HOSTS.items():
        place_of = {cpu: (core, node.socket) for node in host.nodes for core in node.cores for cpu in core}
        cells = []
        for planner in (by_msctx, by_mindspore, by_mindformers):
            plan = planner(host, hosts)
            sockets = [{place_of[cpu][1] for cpu in cpus} for cpus in plan]
            local = sum(own == {host.nodes[d.node].socket} for own, d in zip(sockets, host.devices, strict=True))
            users = Counter(core for cpus in plan for core in {place_of[cpu][0] for cpu in cpus})
            unused = sum(len(node.cores) for node in host.nodes) - len(users)
            cells.append(f"{local}/{len(plan)}, {sum(count > 1 for count in users.values())}, {unused}")
        rows.append([name, *cells])
    print("ranks on their device's socket, cores shared, cores unused")
    print(format_table(("host", "msctx", "MindSpore", "MindFormers"), rows))
    large = host_of([[80, 80]] * 4, [device // 2 for device in range(16)])
    print(f"640 CPUs and 16 devices: {timeit.timeit(lambda: place(large, 16), number=100) * 10:.1f} ms")
