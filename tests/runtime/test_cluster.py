"""Real clusters on the CPU, started by plain msrun."""

import os
import socket
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT, output_of, python, reports, run, write_yaml

SCRIPT = Path(__file__).with_name("cluster_rank.py")
CPUS = max(os.sched_getaffinity(0)), min(os.sched_getaffinity(0))


def msrun(folder, *flags, **env):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    scripts = sysconfig.get_path("scripts")
    env |= {"PATH": f"{scripts}:{os.environ['PATH']}", "MS_RETRY_INTERVAL_LOWER": "0", "MS_RETRY_INTERVAL_UPPER": "1"}
    flags += ("--worker_num=2", "--local_worker_num=2", "--join=True", f"--master_port={port}", "--cluster_time_out=90")
    # Chosen CPUs differ between the ranks even where the machine has one core with two threads.
    chosen = {f"device{rank}": [str(cpu)] for rank, cpu in enumerate(CPUS)}
    job = {"base_config": str(ROOT / "configs/cpu.yaml"), "context": {"affinity_cpu_list": chosen}}
    env["JOB"] = str(write_yaml(folder / "job.yaml", job))
    result = run(f"{scripts}/msrun", *flags, SCRIPT, env=env, cwd=folder)
    assert result.returncode == 0, output_of(result)
    return reports(folder)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return msrun(tmp_path_factory.mktemp("cluster"))


def test_the_context_knows_its_place(ranks):
    assert [(each["rank"], each["size"], each["local"], each["main"]) for each in ranks] == [
        (0, 2, 0, True),
        (1, 2, 1, False),
    ]
    assert [(each["same"], each["mindformers"]) for each in ranks] == [(True, False)] * 2


def test_a_collective_gives_the_right_sum(ranks):
    assert [each["sum"] for each in ranks] == [3, 3]


def test_the_main_process_goes_first(ranks):
    assert [each["cache_was_there"] for each in ranks] == [False, True]


def test_data_parallel_training_matches_one_process(ranks, tmp_path):
    config = write_yaml(tmp_path / "alone.yaml", {"context": {"device_target": "CPU", "mode": 1}})
    script = SCRIPT.read_text().replace('report["sum"] =', "#")
    result = python("-c", script, env={"JOB": str(config)}, cwd=tmp_path)
    assert result.returncode == 0, output_of(result)
    (alone,) = reports(tmp_path)
    assert min(alone["weight"]) > 0.1
    assert [each["weight"] for each in ranks] == [pytest.approx(alone["weight"], rel=1e-5)] * 2


def test_every_thread_stays_on_its_ranks_cpus(ranks):
    assert [each["binding"]["cpus"] for each in ranks] == [[cpu] for cpu in CPUS]
    for each in ranks:
        assert each["binding"]["cpu_error"] is None
        assert len(each["masks"]) > 3
        assert {cpu for mask in each["masks"] for cpu in mask} == set(each["binding"]["cpus"])
