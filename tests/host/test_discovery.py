import json
import re
import tarfile

import pytest

from msctx import SetupError
from msctx.host.cpu_choice import read_choice
from msctx.host.npu_smi import parse_info, parse_topo
from msctx.host.placement import place
from msctx.host.process import Launcher, detect_process
from msctx.host.rank_table import read_rank_table
from msctx.host.topology import Sysroot, discover, visible_devices
from tests.host.hosts import A2, fake_npu_smi, host_of, npu_smi_table, write_host
from tests.support import SHARED, needs_shared

SMALL = host_of([[4], [4]], [1, 0], threads=2)


def found(tmp_path, host=SMALL, **extra):
    return discover(Sysroot(write_host(tmp_path / "host", host, extra)))


def test_a_host_is_read_as_it_was_written(tmp_path):
    host = found(tmp_path)
    assert host.nodes == SMALL.nodes
    assert [device.node for device in host.devices] == [1, 0]


def test_cpusets_offline_cpus_and_the_work_queue(tmp_path):
    files = {
        "proc/self/status": "Cpus_allowed_list:\t1-15\nMems_allowed_list:\t1",
        "sys/devices/system/cpu/online": "0-14",
        "sys/devices/virtual/workqueue/dev0_sq_send_wq/cpumask": "00000000,00000010",
        "sys/devices/virtual/workqueue/dev1_sq_send_wq/cpumask": "ffff",
    }
    first, second = place(found(tmp_path, **files), 2).assignments
    assert first.cpus == (5, 6, 7, 13, 14)
    assert (second.cpus, second.nodes) == ((1, 2, 3, 8, 9, 10, 11), (1,))


def test_npu_smi_topo_fills_in_what_sysfs_lacks(tmp_path):
    topo = {"npu-smi/topo.txt": "  NPU0 NPU1 CPU Affinity\nNPU0 X HCCS 4-7\nNPU1 HCCS X 0-7\n"}
    assert [device.node for device in found(tmp_path, host_of([[4], [4]], [None, None]), **topo).devices] == [1, None]


def test_a_snapshot_gives_the_same_placement_and_names_nobody(tmp_path):
    files = Sysroot(
        write_host(tmp_path / "host", A2, {"npu-smi/info.txt": npu_smi_table(8, process=7), "etc/hostname": "alice"})
    )
    placement = place(discover(files), 8)
    files.save(tmp_path / "copy")
    assert place(discover(Sysroot(tmp_path / "copy")), 8) == placement
    assert not any("alice" in path.read_text() for path in (tmp_path / "copy").rglob("*") if path.is_file())
    with pytest.raises(SetupError, match="exists already"):
        files.save(tmp_path / "copy")


def test_npu_smi_runs_once_in_the_c_locale_and_its_failure_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_npu_smi(tmp_path, "the device is used. ret is -8020", status=187)["PATH"])
    assert discover().notes == ("npu-smi failed with status 187: the device is used. ret is -8020",)
    assert (tmp_path / "calls.txt").read_text() == "C info\n"


def test_visible_devices():
    assert [device.id for device in visible_devices(A2.devices, {"ASCEND_RT_VISIBLE_DEVICES": "5, 4"})] == [4, 5]
    with pytest.raises(SetupError, match="0 to 7"):
        visible_devices(A2.devices, {"ASCEND_RT_VISIBLE_DEVICES": "8"})


def test_the_three_ways_to_choose_cpus(tmp_path):
    per_rank = {"device_1": {"affinity_cpu_list": ["2-3"], "module_to_cpu_dict": {"main": [0]}}}
    assert read_choice(per_rank, A2, local_rank=1, device=5).cpus == (2, 3)
    assert read_choice({"device5": ["8,9"], "device1": ["0"]}, A2, local_rank=1, device=5).cpus == (8, 9)
    (tmp_path / "bind.json").write_text(json.dumps(place(A2, 8).bind_file()))
    choice = read_choice(str(tmp_path / "bind.json"), A2, local_rank=0, device=1)
    assert (choice.cpus, choice.nodes) == (tuple(range(168, 192)), (7,))


@needs_shared
@pytest.mark.parametrize(
    ("host", "count", "name", "last_bus", "memory", "busy"),
    [
        ("atlas800-910a-fragments", 4, "910A", "0000:02:00.0", 32768, 0),
        ("a2-800i-910b4-kunpeng920-192c-8n", 8, "910B4", "0000:42:00.0", 32768, 0),
        ("a2-910b3-kunpeng920-192c-8n", 8, "910B3", "0000:42:00.0", 65536, 8),
        ("300i-duo-310p3-kunpeng920-128c-4n", 2, "310P3", "0000:83:00.0", 43693, 1),
    ],
)
def test_real_npu_smi_tables(host, count, name, last_bus, memory, busy):
    devices = parse_info((SHARED / "hosts/npu-smi" / host / "npu-smi-info.txt").read_text())
    assert (len(devices), devices[-1].name, devices[-1].bus, devices[-1].memory_mib) == (count, name, last_bus, memory)
    assert sum(bool(device.processes) for device in devices) == busy


@needs_shared
def test_every_recorded_table_gives_one_device_for_each_bus_id():
    for path in (SHARED / "hosts/npu-smi").glob("*/npu-smi-info.txt"):
        assert len(parse_info(path.read_text())) == path.read_text().count("| 0000:") > 0
    topo = {path.parent.name: parse_topo(path.read_text()) for path in (SHARED / "hosts/npu-smi").glob("*/*topo*.txt")}
    assert [cpus[0] // 24 for cpus in topo["a2-910b3-topo-paired"].values()] == [6, 6, 4, 4, 0, 0, 2, 2]
    assert (topo["a3-fragments"], len(topo["a2-box16-208c-2n-topo"][0])) == ({}, 104)


@needs_shared
@pytest.mark.parametrize("archive", sorted((SHARED / "hosts/sysfs").glob("*.tar.gz")), ids=lambda path: path.name)
def test_cores_and_sockets_agree_with_hwloc(archive, tmp_path):
    with tarfile.open(archive) as tar:
        wanted = re.compile(
            r"\.(console|xml)$|/(online|cpulist|distance|has_memory|thread_siblings_list|physical_package_id)$"
        )
        tar.extractall(
            tmp_path, [entry for entry in tar if entry.isfile() and wanted.search(entry.name)], filter="data"
        )
    (folder,) = tmp_path.iterdir()
    reading = sorted([*folder.glob("*.console"), *folder.glob("*.xml")])[0].read_text()
    objects = re.findall(r'(Package|Core|PU)(?: L#\d+ \(P#|" os_index=")(\d+)', reading)
    sockets = []
    for kind, number in objects:
        sockets += [[]] if kind == "Package" else []
        sockets[-1] += [()] if kind == "Core" else []
        if kind == "PU":
            sockets[-1][-1] += (int(number),)
    ours = {}
    for node in discover(Sysroot(folder / "root")).nodes:
        ours.setdefault(node.socket, []).extend(node.cores)
    assert sorted(sorted(cores) for cores in ours.values() if cores) == sorted(
        sorted(cores) for cores in sockets if cores
    )


def table(tmp_path, *servers, **top):
    entries = [
        {"server_id": f"192.0.2.{n}", "device": [{"device_id": str(d), "rank_id": str(r)} for r, d in ranks.items()]}
        for n, ranks in enumerate(servers)
    ]
    (tmp_path / "table.json").write_text(json.dumps({"version": "1.0", "server_list": entries, **top}))
    return str(tmp_path / "table.json")


@pytest.mark.parametrize(
    ("servers", "top", "cause"),
    [
        ([{0: 0}], {"status": "initializing"}, "initializing"),
        ([{0: 0}], {"server_count": "2"}, "server_count"),
        ([{0: 0, 2: 1}, {1: 0, 3: 1}], {}, "server after server"),
        ([{0: 0, 1: 0}], {}, "device 0 to 2 ranks"),
        ([], {"server_list": 3}, "malformed"),
    ],
)
def test_bad_rank_tables(tmp_path, servers, top, cause):
    with pytest.raises(SetupError, match=cause):
        read_rank_table(table(tmp_path, *servers, **top))


@needs_shared
def test_real_rank_tables():
    sizes = [
        read_rank_table(path).size
        for path in sorted((SHARED / "rank-tables").glob("v*.json"))
        if "NOT" not in path.name
    ]
    assert sizes == [4, 8, 8, 16]
    with pytest.raises(SetupError, match="prefill/decode"):
        read_rank_table(SHARED / "rank-tables/v1.2-prefill-decode-NOT-hccl.json")


def test_launchers(tmp_path):
    def seen(**environ):
        process = detect_process(environ)
        return process.launcher, process.rank, process.world_size, process.local_rank

    assert seen(DEVICE_ID="3", RANK_ID="5") == (Launcher.NONE, 0, 1, 0)
    assert seen(MS_ROLE="MS_WORKER", MS_WORKER_NUM="16", RANK_ID="11", DEVICE_ID="3") == (Launcher.DYNAMIC, 11, 16, 3)
    assert seen(MS_SIMULATION_LEVEL="0", RANK_SIZE="64", RANK_ID="13") == (Launcher.DRY_RUN, 13, 64, 5)
    mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in {"SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items()}
    assert seen(**mpi) == (Launcher.MPIRUN, 3, 4, 1)
    path = table(tmp_path, {0: 4, 1: 5}, {2: 4, 3: 5})
    assert seen(RANK_TABLE_FILE=path, RANK_ID="3") == (Launcher.RANK_TABLE, 3, 4, 1)
    assert detect_process({"RANK_TABLE_FILE": path, "RANK_ID": "3"}).device_id == 5
    with pytest.raises(SetupError, match="DEVICE_ID is 'x'"):
        detect_process({"DEVICE_ID": "x"})


@needs_shared
def test_the_table_of_npu_smi_25_7_is_read():
    (device,) = parse_info((SHARED / "open-faults/hosts/out.txt").read_text())
    assert (device.name, device.health, device.bus) == ("Ascend950PR", "OK", "0000:01:00.0")
    assert (device.used_mib, device.memory_mib, device.processes) == (128980, 131072, (4100, 4101))


def test_a_table_that_cannot_be_read_is_not_a_host_without_devices():
    with pytest.raises(SetupError, match="cannot read"):
        parse_info("| card zero | 0000:01:00.0 | fine |\n")
