"""Real jobs on the CPU: how they end, and what is refused before they start."""

import json
import os
import re
import shlex
import signal
import socket
import sys
import time

import pytest

from tests.host.hosts import fake_npu_smi, npu_smi_table
from tests.host.test_discovery import table
from tests.run.launch.jobs import CPU, start, wait_for
from tests.support import ROOT, msctx, output_of, run, write_yaml


def test_a_job_gets_its_config_and_arguments_and_keeps_earlier_logs(job):
    (job / "logs").mkdir()
    (job / "logs/worker_0.log").write_text("an earlier run")
    result = msctx(
        "launch", CPU, "--set", "seed=7", "--log-dir", "logs", "--", "train.py", "never", "-", "$(id); 'x'", cwd=job
    )
    assert (result.returncode, result.stdout) == (0, "READY 0 7 [\"$(id); 'x'\"]\n"), output_of(result)
    assert "2 of 2 ranks have joined" in result.stderr
    assert (job / "logs/worker_0.log").read_text() == "an earlier run"
    (folder,) = job.glob("logs/2*")
    assert "READY 1" in (folder / "worker_1.log").read_text()
    assert "seed: 7" in (folder / "config_0.yaml").read_text()


@pytest.mark.parametrize(
    ("when", "how", "status", "cause"),
    [
        ("before", "raises", 1, "ZeroDivisionError"),
        ("after", "exits", 3, "status 3"),
        ("thread", "signal", 139, "SIGSEGV"),
    ],
)
def test_a_failing_rank_ends_the_job_at_once_and_is_named(job, when, how, status, cause):
    result = msctx("launch", CPU, "--", "train.py", when, how, cwd=job)
    assert time.time() - float((job / "failed_at").read_text()) < 5
    assert result.returncode == status, output_of(result)
    ending = result.stderr.rpartition("error: ")[2]
    assert (
        msctx("diagnose", *job.glob("output/*/launch/*"), *job.glob("output/launch/*"))
        .stdout.split("]: ")[1]
        .startswith("rank 1 failed")
    )
    assert ending.startswith("rank 1 failed first")
    assert cause in ending
    assert ending.endswith("worker_1.log\n")


@pytest.mark.parametrize(("when", "circumstance"), [("before", "without joining"), ("after", "in a barrier")])
def test_a_rank_that_leaves_while_others_wait_is_named_at_once(job, when, circumstance):
    result = msctx("launch", CPU, "--", "train.py", when, "leaves", cwd=job)
    assert result.returncode == 1
    assert re.search(f"error: rank 1 left early: .*{circumstance}", result.stderr), output_of(result)


@pytest.mark.slow
def test_the_others_wait_for_the_main_process_beyond_the_collectives_time_out(job):
    (job / "first.py").write_text(
        "import time, msctx\nctx = msctx.build_context()\n"
        "with ctx.main_process_first():\n    time.sleep(33 * ctx.is_main_process)\n"
    )
    result = msctx("launch", CPU, "--", "first.py", cwd=job)
    assert result.returncode == 0, output_of(result)


def test_a_crash_in_one_ranks_shutdown_lets_the_others_finish(job):
    result = msctx("launch", CPU, "--", "train.py", "shutdown", "signal", cwd=job)
    assert (result.returncode, "SAVED" in result.stdout) == (139, True), output_of(result)
    assert "error: rank 1 failed in its shutdown, after its script had finished" in result.stderr


def test_a_signal_stops_everything(job):
    launch = start(job, CPU, "--", "train.py", "forever", "-")
    wait_for(job / "ready_0", job / "ready_1")
    launch.send_signal(signal.SIGTERM)
    launch.communicate(timeout=20)
    assert launch.returncode == 128 + signal.SIGTERM


def on_two_hosts(job, hosts, *script, nodes=(0, 1), flags=(), env=({}, {})):
    words = (CPU, "--nodes", 2, "--master-addr", "192.0.2.1", *flags)
    launches = [
        start(job, *words, "--node-rank", n, "--", "train.py", *script, prefix=hosts[n], env=env[n]) for n in nodes
    ]
    return [(launch.communicate(timeout=200)[0], launch.returncode) for launch in launches]


def test_two_hosts(job, hosts):
    (first, first_status), (second, second_status) = on_two_hosts(job, hosts, "never", "-")
    assert (first_status, second_status) == (0, 0), first + second
    assert "READY 0" in first
    assert "READY 1" in second


def test_a_failure_on_one_host_stops_the_other(job, hosts):
    for output, status in on_two_hosts(job, hosts, "before", "raises"):
        assert status == 1
        assert "rank 1 on node 1 failed first" in output
        assert "ZeroDivisionError" in output


@pytest.mark.slow
def test_a_rank_that_leaves_another_hosts_barrier_is_named(job, hosts):
    (first, status), _ = on_two_hosts(job, hosts, "after", "leaves")
    assert (status, "rank 1 on node 1 left early" in first) == (1, True), first


@pytest.mark.slow
def test_a_crash_in_shutdown_leaves_the_other_host_alone(job, hosts):
    (first, first_status), (second, second_status) = on_two_hosts(job, hosts, "shutdown", "signal")
    assert (first_status, "SAVED" in first, second_status) == (0, True, 139), first + second


@pytest.mark.slow
def test_a_stale_config_stops_every_rank(job, hosts):
    for output, status in on_two_hosts(job, hosts, "never", "-", env=({"LR": "new"}, {"LR": "old"})):
        assert status == 1
        assert "optimizer.lr: new on rank 0; old on rank 1" in output
    assert not list(job.glob("ready_*"))


@pytest.mark.parametrize(("present", "named"), [(0, "node 1 with rank 1 never joined"), (1, "node 0 (192.0.2.1)")])
def test_a_host_that_never_joins_is_named(job, hosts, present, named):
    ((output, status),) = on_two_hosts(job, hosts, "never", "-", nodes=[present], flags=("--timeout", 8))
    assert status == 1
    assert named in output.rpartition("error: ")[2]


def dry_run(job, *words, config=CPU, env=()):
    return msctx("launch", config, "--dry-run", *words, "--", "train.py", "two words", "$HOME", cwd=job, env=env)


def test_a_dry_run_prints_the_command_and_touches_nothing(job):
    words = shlex.split(dry_run(job, "--bind_core", "True").stdout)
    assert words[1].endswith("msrun")
    assert {"--worker_num=2", "--local_worker_num=2", "--bind_core=True"} < set(words)
    assert words[-3:] == ["train.py", "two words", "$HOME"]
    assert os.listdir(job) == ["train.py"]


def test_a_port_in_use(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        alone = dry_run(job, "--master-port", port)
        flags = ("--nodes", 2, "--node-rank", 0, "--master-addr", "127.0.0.1", "--master-port", port)
        together = msctx("launch", CPU, *flags, "--", "train.py", cwd=job)
    assert alone.returncode == 0
    assert f"--master_port={port}" not in alone.stdout
    assert (together.returncode, f"port {port} is in use" in together.stderr) == (1, True)


def test_a_rank_table_gives_the_nodes(job):
    path = table(job, {0: 0}, {1: 0})
    words = shlex.split(dry_run(job, "--rank-table", path, "--node-rank", 1).stdout)
    assert {"--local_worker_num=1", "--master_addr=192.0.2.0", f"--rank_table_file={path}"} < set(words)
    assert "table.json has 1 ranks" in dry_run(job, "--rank-table", table(job, {0: 0})).stderr


@pytest.mark.parametrize(
    ("words", "env", "status", "cause"),
    [
        (["--", "absent.py"], {}, 1, "no script absent.py"),
        (["--log-dir", "train.py/logs", "--", "train.py"], {}, 1, "cannot write logs"),
        (["--", "train.py"], {"MS_ROLE": "MS_WORKER"}, 1, "another launcher has set MS_ROLE"),
        (["--workers", "3", "--set", "parallel_config.model_parallel=2", "--", "train.py"], {}, 1, "the job has 3"),
        (["--nodes", "2", "--", "train.py"], {}, 1, "needs --node-rank"),
        (["--worker_num=4", "--", "train.py"], {}, 2, "use --workers"),
        (["train.py"], {}, 2, "put `--` before the script"),
    ],
)
def test_refusals(job, words, env, status, cause):
    result = msctx("launch", CPU, *words, cwd=job, env=env)
    assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (status, True, False), (
        result.stderr
    )


@pytest.mark.parametrize(
    ("cards", "cause"),
    [
        (npu_smi_table(1), "2 workers need a device each, but 1 are visible"),
        (npu_smi_table(2, process=4242), "device 0 (910B3) is busy: 3000 MiB in use by process 4242"),
        (npu_smi_table(2, used=60000), "device 1 (910B3) is busy"),
        (npu_smi_table(2, total=32768), "less than `max_device_memory`; lower that to 29GB"),
        (npu_smi_table(2), ""),
    ],
    ids=["few", "in use", "full", "small", "fine"],
)
def test_the_cards_are_held_against_the_job(job, cards, cause):
    config = write_yaml(job / "job.yaml", {"use_parallel": True, "parallel_config": {"data_parallel": 2}})
    env = fake_npu_smi(job, cards)
    launch, doctor = dry_run(job, config=config, env=env), msctx("doctor", config, "--format", "json", env=env)
    assert (launch.returncode, cause in launch.stderr) == (bool(cause), True)
    assert json.loads(doctor.stdout)["versions"]["MindSpore"]
    assert (doctor.returncode, cause in doctor.stdout) == (bool(cause), True)


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("", "--workers 8 --log-dir output/msrun_log --timeout 7200"),
        ("2", "--workers 2 --log-dir output/msrun_log --timeout 7200"),
        ("2 9000 logs True 60", "--workers 2 --log-dir logs --timeout 60 --master-port 9000"),
        (
            "16 8 host 9000 1 logs True 60",
            "--workers 16 --log-dir logs --timeout 60 --nodes 2 --master-addr host --master-port 9000 --node-rank 1",
        ),
    ],
)
def test_the_shell_launchers_arguments(job, arguments, flags):
    (job / "msctx.py").write_text("import sys; print(sys.argv[1:])")
    command = "train.py --name 'a b' $(touch x)"
    result = run(
        "bash", ROOT / "scripts/msrun_launcher.sh", command, *arguments.split(), cwd=job, env={"PYTHON": sys.executable}
    )
    assert (
        result.stdout
        == f"{['launch', *flags.split(), '--bind_core=True', '--', 'train.py', '--name', 'a b', '$(touch', 'x)']}\n"
    )


def test_the_shell_launcher_runs_a_job(job):
    env = {"PYTHON": sys.executable, "MSCTX_CONFIG": str(CPU)}
    result = run("bash", ROOT / "scripts/msrun_launcher.sh", "train.py never -", 2, cwd=job, env=env)
    assert result.returncode == 0, output_of(result)
    assert "READY 1" in (job / "output/msrun_log/worker_1.log").read_text()
