"""One launch at a time holds a job's folder, and learns whether its hosts share it."""

import json
import os
import signal
import stat
import subprocess
import sys

import pytest

from msctx.system import lock
from tests.run.launch.jobs import CPU, start, wait_for
from tests.run.launch.test_schedulers import MASTER
from tests.run.launch.test_survival import LOOP, ending_of, pid_of, steps_saved
from tests.support import ROOT, msctx, output_of, python, small_job, write_yaml

slow = pytest.mark.slow
WAITS = """
import os, time
open(f"ready_{os.environ['RANK_ID']}", "w").close()
print("SHARED", os.environ.get("SHARED_PATHS"))
while not os.path.exists("go"):
    time.sleep(0.05)
"""
JOINS = "import os\nfrom mindspore.communication import init\ninit()\nprint('SHARED', os.environ.get('SHARED_PATHS'))"
SAVES_STATE = """
import os, sys, time
import mindspore as ms, msctx
ctx = msctx.build_context({"context": {"device_target": "CPU", "mode": 1}})
ctx.save_state("state", ctx.shard(ms.nn.Dense(2, 2)))
open("saved", "w").close()
time.sleep(float(sys.argv[1]))
"""
HOLDS = "import sys, time, pathlib\nfrom msctx.system import lock\nlock._machine = lambda: 'another host'\n"
HOLDS += "lock.BEAT_SECONDS = 0.05\nlock.FolderLock(pathlib.Path('.'), '')\nopen('held', 'w')\ntime.sleep(300)"


def starts_in(job):
    return json.loads((job / "output/msctx_run.json").read_text())["starts"]


def test_a_second_launch_is_refused_and_a_killed_one_blocks_nothing(job):
    (job / "train.py").write_text(WAITS)
    first = start(job, CPU, "--", "train.py")
    wait_for(job / "ready_0", job / "ready_1")
    second = msctx("launch", CPU, "--", "train.py", cwd=job)
    assert (second.returncode, f"in use by process {first.pid}" in second.stderr) == (1, True), output_of(second)
    first.kill()
    first.communicate()
    (job / "go").touch()
    third = msctx("launch", CPU, "--", "train.py", cwd=job)
    assert (third.returncode, third.stdout) == (0, f"SHARED {job / 'output'}\n"), output_of(third)
    assert [(each["layout"]["ranks"], each["ending"] and each["ending"]["status"]) for each in starts_in(job)] == [
        (2, None),
        (2, 0),
    ]


def test_a_holder_on_another_host_counts_while_its_file_changes(job, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.5)
    with subprocess.Popen([sys.executable, "-c", HOLDS], cwd=job) as holder:
        try:
            wait_for(job / "held")
            with pytest.raises(lock.FolderInUse, match=f"process {holder.pid}"):
                lock.FolderLock(job, "")
        finally:
            holder.kill()
    lock.FolderLock(job, "").close()
    assert not (job / lock.NAME).exists()


def test_two_scripts_cannot_save_into_one_state(job):
    (job / "train.py").write_text(SAVES_STATE)
    with subprocess.Popen([sys.executable, "train.py", "300"], cwd=job) as first:
        try:
            wait_for(job / "saved")
            second = python("train.py", 0, cwd=job)
        finally:
            first.kill()
    assert f"is in use by process {first.pid}" in second.stderr
    assert python("train.py", 0, cwd=job).returncode == 0


def test_the_copies_of_a_private_config_are_private(job):
    config = write_yaml(job / "job.yaml", small_job("dense", {"context.device_target": "CPU", "use_parallel": False}))
    config.chmod(0o600)
    (job / "train.py").write_text("")
    assert msctx("launch", config, "--", "train.py", cwd=job).returncode == 0
    copies = [*job.glob("output/launch/*/config_0.yaml"), *job.glob("output/launch/*"), job / "output/msctx_run.json"]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in copies] == [0, 0, 0]


def test_a_signal_to_one_rank_is_no_good_ending(job):
    (job / "train.py").write_text(LOOP)
    launch = start(job, CPU, "--", "train.py", "never")
    wait_for(job / "ready_0_0", job / "ready_1_0")
    os.kill(pid_of(job, 1), signal.SIGTERM)
    status, output = ending_of(launch)
    assert (status, "stopped the job early" in output, len(steps_saved(job))) == (143, True, 2), output
    assert msctx("diagnose", *job.glob("output/launch/*")).returncode == 1


@slow
def test_a_script_that_resumes_by_itself_starts_over_when_asked(job):
    command = ("launch", CPU, "--", ROOT / "examples/train.py", 10)
    outputs = [
        msctx(*words, cwd=job).stdout for words in (command, command, (*command[:2], "--start-over", *command[2:]))
    ]
    assert ["step 10/10" in each for each in outputs] == [True, False, True]
    assert len(list(job.glob("output/**/msctx_state.json"))) == 2


def on_hosts(job, hosts, changes, folders, *flags):
    """A MindFormers job's config, with a script that only joins."""
    settings = {
        "context.device_target": "CPU",
        "parallel": {"parallel_mode": 1},
        "parallel_config": {"data_parallel": 2},
    }
    settings |= {"callbacks": [{"type": "CheckpointMonitor"}], "output_dir": "output"}
    config = write_yaml(job / "job.yaml", small_job("dense", settings, changes))
    (job / "train.py").write_text(JOINS)
    words = (config, "--nodes", 2, "--master-addr", MASTER, *flags)
    launches = []
    for node, (host, name) in enumerate(zip(hosts, folders, strict=True)):
        (job / name).mkdir(exist_ok=True)
        launches.append(start(job / name, *words, "--node-rank", node, "--", job / "train.py", prefix=host))
    return list(map(ending_of, launches))


def test_hosts_that_share_the_folder_count_as_one_and_tell_mindformers(job, hosts):
    for status, output in on_hosts(job, hosts, {"use_legacy_format": False}, "aa"):
        assert (status, f"SHARED {job / 'a/output'}" in output) == (0, True), output
    assert len(starts_in(job / "a")) == 1
    assert not list(job.rglob(".msctx*"))


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"use_legacy_format": False}, [], "MindFormers would save nothing"),
        pytest.param({}, ["--max-restarts", 1], "could not resume", marks=slow),
    ],
)
def test_hosts_that_do_not_share_it_are_refused(job, hosts, changes, flags, reason):
    for status, output in on_hosts(job, hosts, changes, "ab", *flags):
        assert (status, "node 1 cannot see" in output, reason in output) == (1, True, True), output


@slow
def test_rank_folders_may_stay_on_each_hosts_own_disk(job, hosts):
    for status, output in on_hosts(job, hosts, {}, "ab"):
        assert (status, "SHARED None" in output) == (0, True), output


@slow
def test_a_refusal_on_node_0_reaches_the_other_host(job, hosts):
    held = lock.FolderLock(job / "a/output", "")
    endings = on_hosts(job, hosts, {}, "aa")
    held.close()
    assert [(status, "is in use" in output) for status, output in endings] == [(1, True)] * 2


@slow
def test_hosts_restart_together_and_notice_a_killed_launch(job, hosts):
    (job / "train.py").write_text(LOOP)
    flags = (CPU, "--nodes", 2, "--master-addr", MASTER, "--max-restarts", 2)
    launches = [start(job, *flags, "--node-rank", n, "--", "train.py", "never", prefix=hosts[n]) for n in (0, 1)]
    wait_for(job / "ready_0_0", job / "ready_1_0")
    os.kill(pid_of(job, 1), signal.SIGKILL)
    wait_for(job / "ready_0_1", job / "ready_1_1")
    launches[1].kill()
    assert [ending_of(each)[0] for each in launches] == [os.EX_TEMPFAIL, -9]
