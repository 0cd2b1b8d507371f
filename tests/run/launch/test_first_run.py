"""The first `doctor` and `launch` on a host, with what its image and its scheduler have left in the environment."""

import json
import os
import subprocess

import pytest
import yaml

from msctx.diagnostics import SetupError
from msctx.host.process import Launcher, detect_process
from msctx.host.rank_table import read_rank_table
from msctx.run.launch.prepare import environment_for_ranks
from msctx.run.launch.schedulers import detect_allocation
from msctx.run.logs.reader import without_noise
from tests.support import ROOT, msctx, output_of, write_yaml

OPERATOR = {"MS_SCHED_HOST": "192.0.2.1", "MS_SCHED_PORT": "2222", "MS_NODE_RANK": "0"}


@pytest.fixture
def on_host(tmp_path):
    """Runs msctx beside a made-up npu-smi and CANN."""

    def run(*words, chip="910B3", cards=8, mib=65536, cann="8.5.0", **variables):
        rows = (f"| {n} {chip} | OK | 90 |\n| 0 | 0000:0{n}:00.0 | 0  1500 / {mib} |\n" for n in range(cards))
        (tmp_path / "info.txt").write_text("".join(rows))
        (tmp_path / "npu-smi").write_text('#!/bin/sh\n[ "$2" = -t ] || cat "${0%/*}/info.txt"\n')
        (tmp_path / "npu-smi").chmod(0o755)
        (tmp_path / "compiler").mkdir(exist_ok=True)
        (tmp_path / "compiler/version.info").write_text(f"Version={cann}\n")
        (tmp_path / "train.py").touch()
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ASCEND_HOME_PATH": str(tmp_path)}
        return msctx(*words, cwd=tmp_path, env=env | {"LD_LIBRARY_PATH": f"{tmp_path}/lib64"} | variables)

    return run


def launch(folder, ranks, **settings):
    tree = {"use_parallel": ranks > 1, "parallel_config": {"data_parallel": ranks}, **settings}
    return "launch", "--dry-run", "--format", "json", write_yaml(folder / "job.yaml", tree), "--", "train.py"


def write_table(path, servers=1, **changes):
    def devices(server):
        return [{"device_id": str(n), "rank_id": str(8 * server + n)} for n in range(8)]

    listed = [{"server_id": f"192.0.2.{n + 1}", "device": devices(n), **changes} for n in range(servers)]
    path.write_text(json.dumps({"status": "completed", "server_list": listed}))
    return str(path)


def plan_of(result: subprocess.CompletedProcess):
    assert result.returncode == 0, output_of(result)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("chip", "mib", "limit", "status"),
    [
        ("910B3", 65536, "80GB", 0),
        ("910B3", 65536, "64GB", 1),
        ("910B4", 32768, "58GB", 1),
        ("910A", 32768, "58GB", 0),
        ("310P3", 44280, "58GB", 0),
        ("310P3", 44280, "43GB", 1),
    ],
)
def test_a_limit_above_the_nominal_size_is_no_limit(on_host, tmp_path, chip, mib, limit, status):
    result = on_host(*launch(tmp_path, 2, context={"max_device_memory": limit}), chip=chip, mib=mib)
    assert result.returncode == status, output_of(result)
    assert ("job.yaml:5" in result.stderr) == bool(status)


def test_ids_past_the_last_device_only_warn(on_host, tmp_path):
    result = on_host(*launch(tmp_path, 4), cards=4, ASCEND_RT_VISIBLE_DEVICES="0,1,2,3,4,5,6,7")
    assert plan_of(result)["workers"] == 4
    assert "ASCEND_RT_VISIBLE_DEVICES is '0,1,2,3,4,5,6,7'" in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_there", [True, False])
def test_an_inherited_table_never_changes_a_jobs_size(on_host, tmp_path, ranks, is_there):
    table = write_table(tmp_path / "hccl.json") if is_there else "absent.json"
    result = on_host(*launch(tmp_path, ranks), RANK_TABLE_FILE=table)
    plan = plan_of(result)
    assert (plan["workers"], "rank_table_file" in str(plan["command"])) == (ranks, False)
    assert ("(from RANK_TABLE_FILE)" in result.stderr) == (ranks > 1)


def test_a_table_of_several_hosts_that_does_not_suit_is_refused_by_its_variable(on_host, tmp_path):
    result = on_host(*launch(tmp_path, 8), RANK_TABLE_FILE=write_table(tmp_path / "hccl.json", servers=2))
    assert (result.returncode, "(from RANK_TABLE_FILE) has 16 ranks" in result.stderr) == (1, True)


def test_msrun_gets_the_file_in_a_tables_folder(on_host, tmp_path):
    table = write_table(tmp_path / "jobstart_hccl.json")
    plan = plan_of(on_host(*launch(tmp_path, 8), RANK_TABLE_FILE=str(tmp_path)))
    assert f"--rank_table_file={table}" in plan["command"]


def test_doctor_and_launch_name_the_same_things(on_host, tmp_path):
    for words in (["doctor"], launch(tmp_path, 2)):
        said = output_of(on_host(*words, cann="6.0.1", RANK_TABLE_FILE="absent.json"))
        assert [text for text in ("not 6.0.1", "`hccl`", "(from RANK_TABLE_FILE)") if text not in said] == []


def test_mindspores_own_warning_about_cann_is_shown():
    start = "[WARNING] ME(1:2,MainProcess):2026-01-01-10:00:00.000 [mindspore/run_check/_check_version.py:324] "
    mismatch = f"{start}MindSpore version 2.9.0 and Ascend AI software package version 8.0 does not match"
    assert without_noise([f"{start}Cannot find opp path", mismatch]) == [mismatch]


def test_a_table_that_contradicts_itself_or_rank_size(tmp_path):
    with pytest.raises(SetupError, match="2 servers have the `server_id` same"):
        read_rank_table(write_table(tmp_path / "twice.json", servers=2, server_id="same"))
    environ = {"RANK_TABLE_FILE": write_table(tmp_path / "hccl.json"), "RANK_ID": "0", "RANK_SIZE": "1"}
    with pytest.raises(SetupError, match=r"RANK_SIZE is 1, but .* \(from RANK_TABLE_FILE\) has 8"):
        detect_process(environ)
    assert detect_process(environ, communicates=False).launcher is Launcher.NONE


@pytest.mark.parametrize("role", ["MS_SCHED", "MS_WORKER"])
def test_an_ascend_job_without_requests_is_refused(on_host, tmp_path, role):
    unrequested = {"MS_LOCAL_WORKER": "0", "MS_WORKER_NUM": "0", "NPU_POD": "false", "MS_ROLE": role}
    result = on_host(*launch(tmp_path, 16), **OPERATOR, **unrequested)
    assert (result.returncode, "`resources.requests`" in result.stderr) == (1, True), output_of(result)


def test_the_ascend_job_recipe_requests_its_devices():
    recipe = yaml.safe_load((ROOT / "examples/schedulers/ascendjob.yaml").read_text())
    for replica in recipe["spec"]["replicaSpecs"].values():
        resources = replica["template"]["spec"]["containers"][0]["resources"]
        assert resources["requests"] == resources["limits"]


def test_taskd_keeps_the_schedulers_address(monkeypatch):
    for name, value in (OPERATOR | {"MS_ROLE": "MS_WORKER", "MS_LOCAL_WORKER": "8", "MS_WORKER_NUM": "16"}).items():
        monkeypatch.setenv(name, value)
    environ = environment_for_ranks(detect_allocation(os.environ))
    assert (environ["MS_SCHED_HOST"], "MS_ROLE" in environ) == ("192.0.2.1", False)


def test_a_scripts_own_exception_hook_runs(tmp_path):
    script = "import sys\nsys.excepthook = lambda kind, error, frames: print('TRACKED', error)\nraise OSError('disk')"
    (tmp_path / "train.py").write_text(script)
    config = write_yaml(tmp_path / "job.yaml", {"context": {"device_target": "CPU"}})
    result = msctx("launch", config, "--", "train.py", cwd=tmp_path)
    assert (result.returncode, "TRACKED disk" in output_of(result)) == (1, True)
