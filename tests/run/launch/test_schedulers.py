"""One line under each scheduler: what is detected, and real jobs on two hosts."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from msctx.diagnostics import SetupError
from msctx.host.rank_table import read_rank_table
from msctx.run.launch.cluster import make_cluster
from msctx.run.launch.schedulers import detect_allocation, first_slurm_host
from tests.run.launch.jobs import CPU, start
from tests.support import ROOT, msctx, output_of, run

RECIPES = ROOT / "examples/schedulers"
MASTER = "192.0.2.1"
HERE = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def variables(scheduler, node):
    """As each scheduler's manual gives them, for one of two nodes with one device each."""
    ascend = {"MS_SCHED_HOST": MASTER, "MS_SCHED_PORT": 2222, "MS_WORKER_NUM": 2, "MS_LOCAL_WORKER": 1}
    volcano = {"VC_TASK_INDEX": node, "VC_WORKER_HOSTS": f"{MASTER},192.0.2.2", "VC_WORKER_NUM": 2}
    step = {"SLURM_STEP_NODELIST": "192.0.2.[1-2]", "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NUM_TASKS": 2}
    table = {
        "AscendJob": {**ascend, "MS_NODE_RANK": node, "MS_ROLE": "MS_WORKER" if node else "MS_SCHED"},
        "ModelArts": {**volcano, "MA_NUM_HOSTS": 2, "MA_NUM_GPUS": 1},
        "Volcano": volcano,
        "Indexed Job": {"JOB_COMPLETION_INDEX": node, "NNODES": 2, "MASTER_ADDR": MASTER},
        "Open MPI": {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": node, "MASTER_ADDR": MASTER},
        "Slurm": {**step, "SLURM_NODEID": node, "PMI_SIZE": 2},
    }
    return {name: str(value) for name, value in table[scheduler].items()}


@pytest.mark.parametrize("scheduler", ["AscendJob", "ModelArts", "Volcano", "Indexed Job", "Open MPI", "Slurm"])
def test_a_dry_run_says_what_was_detected(job, scheduler):
    result = msctx(
        "launch", CPU, "--dry-run", "--format", "json", "--", "train.py", cwd=job, env=variables(scheduler, 1)
    )
    plan = json.loads(result.stdout)
    names = ("scheduler", "nodes", "node_rank", "master_addr", "workers", "local_workers")
    assert [plan.get(name) for name in names] == [scheduler, 2, 1, MASTER, 2, 1], output_of(result)


def test_flags_win():
    cluster = make_cluster(8, None, detect_allocation(variables("Slurm", 1)), nodes=4, master_addr="other")
    assert (cluster.nodes, cluster.node_rank, cluster.master_addr) == (4, 1, "other")


@pytest.mark.parametrize(
    ("environ", "advice"),
    [
        (variables("Slurm", 0) | {"SLURM_STEP_NUM_TASKS": "16"}, "--ntasks-per-node=1"),
        (variables("Open MPI", 0) | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "ppr:1:node"),
        (variables("Volcano", 0) | {"VC_MASTER_HOSTS": "a"}, "one task"),
    ],
)
def test_traps_are_refused(environ, advice):
    with pytest.raises(SetupError, match=advice):
        make_cluster(16, None, detect_allocation(environ))


def test_sbatchs_own_script_waits_for_no_other_node(job):
    result = msctx(
        "launch", CPU, "--dry-run", "--", "train.py", cwd=job, env={"SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "0"}
    )
    assert ("--local_worker_num=2" in result.stdout, "srun --ntasks-per-node=1" in result.stderr) == (True, True)


def test_host_names():
    lists = ["npu[08-11,14],big3", "big3,npu[1-2]", "r[1-2]n[03,05]-ib"]
    assert list(map(first_slurm_host, lists)) == ["npu08", "big3", "r1n03-ib"]
    assert detect_allocation({"JOB_COMPLETION_INDEX": "1", "HOSTNAME": "my-1-job-1"}).master_addr == "my-1-job-0"


def modelarts_table(folder, status="completed"):
    pods = [
        {"pod_name": f"job-worker-{n}", "server_id": f"192.0.2.{n + 1}", "devices": [{"device_id": "5"}]}
        for n in (1, 0)
    ]
    (folder / "draft").write_text(json.dumps({"status": status, "group_list": [{"instance_list": pods}]}))
    (folder / "draft").replace(folder / "jobstart_hccl.json")


def test_a_table_is_waited_for_until_the_time_out(job):
    modelarts_table(job, "initializing")
    words = ("launch", CPU, "--dry-run", "--timeout")
    options = {"cwd": job, "env": variables("ModelArts", 1) | {"RANK_TABLE_FILE": str(job)}}
    assert "error: rank table" in msctx(*words, 1, "--", "train.py", **options).stderr
    threading.Timer(2, modelarts_table, [job]).start()
    result = msctx(*words, 60, "--", "train.py", **options)
    assert (result.returncode, "--rank_table_file" in result.stdout) == (0, False), output_of(result)
    assert [server.address for server in read_rank_table(job).servers] == [MASTER, "192.0.2.2"]


def finish(*launches):
    outputs = [launch.communicate(timeout=200)[0] for launch in launches]
    assert [launch.returncode for launch in launches] == [0] * len(launches), outputs
    return "".join(outputs)


@pytest.mark.parametrize(
    "scheduler",
    ["AscendJob", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ModelArts", "Volcano", "Indexed Job"))],
)
def test_a_real_job_under_the_documented_variables(job, hosts, scheduler):
    modelarts_table(job)
    table = {"RANK_TABLE_FILE": str(job)} if scheduler == "ModelArts" else {}
    words = (CPU, "--", "train.py", "never", "-")
    output = finish(*(start(job, *words, prefix=hosts[n], env=variables(scheduler, n) | table) for n in (0, 1)))
    assert ("READY 0" in output, "READY 1" in output) == (True, True)


@pytest.mark.slow
def test_an_ascend_job_whose_scheduler_pod_has_no_devices(job, hosts):
    pod = variables("AscendJob", 0) | {"MS_LOCAL_WORKER": "2"}
    words = (CPU, "--", "train.py", "never", "-")
    scheduler = start(job, *words, prefix=hosts[0], env=pod | {"NPU_POD": "false"})
    assert "READY 0" in finish(start(job, *words, prefix=hosts[1], env=pod | {"MS_ROLE": "MS_WORKER"}), scheduler)


@pytest.mark.slow
def test_a_real_job_from_a_rank_table(job, hosts):
    servers = [
        {"server_id": f"pod{n}", "container_ip": f"192.0.2.{n + 1}", "device": [{"device_id": "0", "rank_id": str(n)}]}
        for n in (0, 1)
    ]
    (job / "hccl.json").write_text(json.dumps({"status": "completed", "server_list": servers}))
    env = {"RANK_TABLE_FILE": str(job / "hccl.json")}
    assert "READY 1" in finish(
        *(start(job, CPU, "--", "train.py", "never", "-", prefix=host, env=env) for host in hosts)
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Slurm, and root")
def test_the_sbatch_recipe_under_a_real_slurm(job, tmp_path_factory):
    script, folder = ROOT / "scripts/slurm_cluster.sh", tmp_path_factory.mktemp("slurm")
    try:
        run(script, "start", folder, check=True, cwd=folder)
        sbatch = ("sbatch", "--wait", "--output", "slurm.out", RECIPES / "slurm.sbatch")
        result = run(script, "run", folder, *sbatch, CPU, "--", "train.py", "never", "-", cwd=job, env=HERE)
    finally:
        run(script, "stop", folder)
    output = (job / "slurm.out").read_text()
    assert (result.returncode, "READY 0" in output, "Slurm: node 1 of 2" in output) == (0, True, True), output


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize(
    "program", [("-m", "msctx", "launch", CPU, "--"), ()], ids=["a launch a node", "a process a rank"]
)
def test_a_real_mpirun_on_two_hosts(job, hosts, program):
    shell = job / "remote_shell"
    shell.write_text(f'#!/bin/sh\nshift\nexec {" ".join(hosts[1])} unshare --uts sh -c "hostname second; $*"\n')
    shell.chmod(0o755)
    mpirun = ("mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", shell, "--host", f"{MASTER},192.0.2.2")
    placing = ("--map-by", "ppr:1:node", "--bind-to", "none", "-x", f"MSCTX_CONFIG={CPU}")
    result = run(*hosts[0], *mpirun, *placing, sys.executable, *program, "train.py", "never", "-", cwd=job)
    assert (result.returncode, "READY 0" in result.stdout, "READY 1" in result.stdout) == (0, True, True), output_of(
        result
    )


def test_the_modelarts_recipe_reaches_launch(job):
    shutil.copy(CPU, job / "job.yaml")
    (job / "train.py").unlink()
    env = HERE | variables("ModelArts", 1) | {"CANN_ENV": os.devnull}
    (job / "msctx").write_text('#!/bin/sh\necho "$@"\n')
    (job / "msctx").chmod(0o755)
    result = run(RECIPES / "modelarts.sh", cwd=job, env=env | {"PATH": f"{job}:{env['PATH']}"})
    assert result.stdout == "launch job.yaml --max-restarts 3\n"


def test_the_manifests_are_valid_kubernetes():
    """Of the two custom resources, whose schemas are not on PyPI, the pod templates."""
    volcano, ascend = (
        yaml.safe_load((RECIPES / f"{name}.yaml").read_text())["spec"] for name in ("volcano", "ascendjob")
    )
    templates = [each["template"] for each in (*volcano["tasks"], *ascend["replicaSpecs"].values())]
    resources = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **each} for each in templates]
    resources += yaml.safe_load_all((RECIPES / "indexed-job.yaml").read_text())
    assert len([kubernetes_validate.validate(each, "1.31", strict=True) for each in resources]) == 5


def test_the_recipes_retry_every_status_that_can_pass():
    (_, indexed) = yaml.safe_load_all((RECIPES / "indexed-job.yaml").read_text())
    rules = [(each["action"], each["onExitCodes"]) for each in indexed["spec"]["podFailurePolicy"]["rules"][1:]]
    assert rules == [
        ("Ignore", {"operator": "In", "values": [143]}),
        ("FailJob", {"operator": "NotIn", "values": [75, 137]}),
    ]
    policies = yaml.safe_load((RECIPES / "volcano.yaml").read_text())["spec"]["policies"]
    assert {each.get("exitCode") for each in policies if each["action"] == "RestartJob"} == {None, 75, 137, 143}


@pytest.mark.parametrize(
    ("status", "preempted", "is_requeued"),
    [(138, "None", True), (143, "2026-01-01T00:00:00", True), (143, "None", False), (1, "None", False)],
)
def test_the_sbatch_recipe_requeues_after_a_preemption_and_not_after_scancel(job, status, preempted, is_requeued):
    (job / "srun").write_text(f"#!/bin/sh\nexit {status}\n")
    (job / "scontrol").write_text(f'#!/bin/sh\necho "$1 PreemptTime={preempted}"\n')
    for name in ("srun", "scontrol"):
        (job / name).chmod(0o755)
    result = run("bash", RECIPES / "slurm.sbatch", env={"PATH": f"{job}:{os.environ['PATH']}"})
    assert (result.returncode, "requeue" in result.stdout) == (status, is_requeued)
