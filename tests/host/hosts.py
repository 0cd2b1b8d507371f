"""Made-up hosts, as values and as files."""

from msctx.host.npu_smi import Npu
from msctx.host.topology import Host, NumaNode


def host_of(cores_by_socket, device_nodes, threads=1):
    """`cores_by_socket` lists each socket's nodes by their number of cores."""
    sockets = [socket for socket, nodes in enumerate(cores_by_socket) for _ in nodes]
    counts = [count for nodes in cores_by_socket for count in nodes]
    nodes, first = [], 0
    for node, count in enumerate(counts):
        cores = tuple(
            tuple(core + thread * sum(counts) for thread in range(threads)) for core in range(first, first + count)
        )
        distances = {
            other: 10 if other == node else 12 if socket == sockets[node] else 24
            for other, socket in enumerate(sockets)
        }
        nodes.append(NumaNode(node, sockets[node], cores, distances))
        first += count
    return Host(tuple(nodes), tuple(Npu(index, "910B3", node=node) for index, node in enumerate(device_nodes)))


A2 = host_of([[24, 24]] * 4, [6, 6, 4, 4, 0, 0, 2, 2])


def npu_smi_table(count, used=3000, total=65536, process=None):
    rows = [
        f"| {n} 910B3 | OK | 90 40 0 / 0 |\n| 0 | 0000:C{n}:00.0 | 0 0 / 0 {used}/ {total} |\n" for n in range(count)
    ]
    users = f"| NPU Chip | Process id | Process name | Process memory(MB) |\n| 0 0 | {process} | alice-job | 99 |\n"
    return "".join(rows) + (users if process else "")


def write_host(root, host, extra=()):
    files = {"npu-smi/info.txt": npu_smi_table(len(host.devices))}
    cpus = []
    for node in host.nodes:
        own = [cpu for core in node.cores for cpu in core]
        cpus += own
        files[f"sys/devices/system/node/node{node.id}/cpulist"] = ",".join(map(str, own))
        files[f"sys/devices/system/node/node{node.id}/distance"] = " ".join(map(str, node.distances.values()))
        for core in node.cores:
            for cpu in core:
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = ",".join(map(str, core))
                files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = str(node.socket)
    files["sys/devices/system/cpu/online"] = ",".join(map(str, cpus))
    for device in host.devices:
        files[f"sys/bus/pci/devices/0000:c{device.id}:00.0/numa_node"] = str(-1 if device.node is None else device.node)
    for name, text in {**files, **dict(extra)}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def fake_npu_smi(folder, output, status=0):
    """Variables under which `npu-smi` prints `output`, and logs how it was called."""
    (folder / "output.txt").write_text(output)
    program = folder / "npu-smi"
    program.write_text(f'#!/bin/sh\ncd "${{0%/*}}"; echo "$LC_ALL $*" >> calls.txt; cat output.txt; exit {status}\n')
    program.chmod(0o755)
    (folder / "libascendcl.so").touch()
    return {"PATH": f"{folder}:/usr/bin:/bin", "LD_LIBRARY_PATH": str(folder)}
