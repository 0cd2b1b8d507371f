"""What `doctor` and `launch` find on a host, and MindSpore's fault tolerance."""

import json
import os

import pytest

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.host.npu_smi import Npu
from msctx.host.process import Launcher, detect_process
from msctx.host.topology import Host
from msctx.job.mesh import INFERENCE_ORDER, Mesh
from msctx.run.launch.preflight import Needs, problems, warnings
from tests.host.test_discovery import table
from tests.run.launch.jobs import CPU
from tests.support import msctx, output_of, write_yaml

SOURCED = {"ASCEND_HOME_PATH": "/cann", "LD_LIBRARY_PATH": "/cann/lib64"}
EIGHT = {"run_mode": "train", "use_parallel": True, "parallel_config": {"data_parallel": 8}}
FLASH = {"model": {"model_config": {"use_flash_attention": True}}}


def host(name="910B3", busy=()):
    cards = (Npu(n, name, memory_mib=65536, used_mib=3400, processes=(9,) * (n in busy)) for n in range(8))
    return Host((), tuple(cards))


def found(tree=EIGHT, cards=None, **environ):
    job = make_job(read_config(tree))
    return list(problems(Needs(job, job.world_size, min(job.world_size, 8)), cards or host(), SOURCED | environ))


def test_an_idle_healthy_host_is_never_refused():
    assert found(HCCL_CONNECT_TIMEOUT="7200", HCCL_SOCKET_IFNAME="=lo", HCCL_EXEC_TIMEOUT="0") == []
    assert found(cards=Host((), host().devices, notes=("npu-smi info -t topo failed",))) == []
    assert found({"context": {"device_id": 3}}, host(busy=[0])) == []
    assert found(HCCL_IF_IP="127.0.0.1", HCCL_SOCKET_IFNAME="bond9", HCCL_INTRA_PCIE_ENABLE="0") == []
    assert found(cards=host("910A"), HCCL_RDMA_TIMEOUT="22") == []
    assert found(EIGHT | FLASH) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"LD_LIBRARY_PATH": ""}, "set_env.sh"),
        ({"HCCL_CONNECT_TIMEOUT": "60"}, "120 to 7200"),
        ({"HCCL_SOCKET_IFNAME": "nosuch0"}, "no such interface"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "1,0,2,3,4,5,6,7"}, "ascending"),
        ({"ASCEND_RT_VISIBLE_DEVICES": ""}, "ASCEND_RT_VISIBLE_DEVICES is '', which leaves no device"),
        ({"HCCL_RDMA_TIMEOUT": "22"}, "5 to 20"),
        ({"HCCL_RDMA_TC": "130"}, "a multiple of 4"),
        ({"tree": EIGHT | FLASH, "cards": host("910ProA")}, "cannot train with flash attention"),
        ({"cards": host("310P3")}, "inference card"),
        ({"tree": {"context": {"device_id": 9}}}, "no device 9"),
        ({"tree": {"context": {"device_id": 3}}, "cards": host(busy=[3])}, "device 3"),
        ({"tree": EIGHT | {"train_dataset": {"num_parallel_workers": os.cpu_count() + 1}}}, "CPUs"),
        ({"tree": EIGHT | {"parallel_config": {"data_parallel": 256}}, "MS_NODE_TIMEOUT": "30"}, "too short"),
    ],
)
def test_each_problem_is_found(arguments, cause):
    (problem,) = found(**arguments)
    assert cause in problem


def test_a_first_generation_host_takes_only_some_sizes():
    found = ["".join(warnings(Needs(None, n, n), host("910ProB"), {})) for n in (4, 6)]
    assert ["1, 2, 4 or 8" in each for each in found] == [False, True]


def test_a_large_job_and_restarts_get_their_variables(job):
    flags = ("--workers", 256, "--nodes", 32, "--node-rank", 0, "--master-addr", "a", "--dry-run", "--format", "json")
    result = msctx("launch", *flags, "--", "train.py", cwd=job, env={"MS_ENABLE_TFT": "{ARF:1}"})
    variables = json.loads(result.stdout)["environment"]
    assert (variables["MS_NODE_TIMEOUT"], variables["MS_ENABLE_RECOVERY"]) == ("900", "1")


def test_launchers_that_number_devices_their_own_way(tmp_path):
    mpirun = detect_process({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "DEVICE_ID": "0"})
    assert (mpirun.device_id, mpirun.local_rank) == (None, 1)
    assert detect_process({"PMI_SIZE": "2"}).launcher is Launcher.NONE
    tabled = {"MINDSPORE_HCCL_CONFIG_PATH": table(tmp_path, {0: 4, 1: 5}), "RANK_TABLE_FILE": "absent", "RANK_ID": "1"}
    assert detect_process(tabled | {"ASCEND_RT_VISIBLE_DEVICES": "4,5"}).device_id == 1
    assert detect_process(tabled | {"ASCEND_DEVICE_ID": "2"}).device_id == 2
    by_hand = detect_process({"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "16"})
    assert by_hand.as_rank(11, 16).local_rank == 3


def test_expert_groups_in_stand_alone_mode():
    assert Mesh(dp=2, mp=4, ep=4, order=INFERENCE_ORDER).group("ep", 0) == [0, 2, 4, 6]


def test_one_rank_keeps_its_device(job):
    (job / "train.py").write_text("import os; print('DEVICE', os.environ['DEVICE_ID'])")
    config = write_yaml(job / "job.yaml", {"context": {"device_target": "CPU"}})
    assert "DEVICE 4" in msctx("launch", config, "--", "train.py", cwd=job, env={"DEVICE_ID": "4"}).stdout


def test_under_fault_tolerance_a_survivor_has_time_to_save(job):
    (job / "train.py").write_text("import os, time\nassert os.environ['RANK_ID'] == '0'\ntime.sleep(5)\nprint('SAVED')")
    result = msctx("launch", CPU, "--", "train.py", cwd=job, env={"MS_ENABLE_TFT": "{TTP:1}"})
    assert (result.returncode, "SAVED" in result.stdout) == (1, True), output_of(result)
