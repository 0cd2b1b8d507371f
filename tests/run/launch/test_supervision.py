"""How a launch ends, with plain processes in the place of msrun and MindSpore."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msctx.run.launch.cluster import HostGroup
from msctx.run.launch.msrun import log_folder
from msctx.run.launch.peers import Peers
from msctx.run.logs.reader import Log
from tests.support import ROOT, python

PLAIN = ROOT / "tests/run/launch/plain_launch.py"


def start(folder, code, *flags, **options):
    (folder / "job.py").write_text(f"import os, sys, time\nrank = int(os.environ['RANK_ID'])\n{code}")
    command = [sys.executable, PLAIN, "launch", "--workers", "2", "--log-dir", "logs", *flags, "--", "job.py"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    return subprocess.Popen(command, cwd=folder, **streams | options)


def ending(folder, code, *flags, **options):
    launch = start(folder, code, *flags, **options)
    output, errors = launch.communicate(timeout=60)
    return launch.returncode, output, errors


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@settings(max_examples=12)
@given(st.integers(0, 1), st.integers(-2, 3) | st.sampled_from([255, 256, 512, 257, None, "text"]))
def test_the_status_and_the_named_rank_agree_with_the_script(tmp_path_factory, rank, code):
    status, _, errors = ending(tmp_path_factory.mktemp("job"), f"sys.exit({code!r} if rank == {rank} else 0)")
    told = re.search(r"rank (\d) failed first: it exited with status (\d+)", errors)
    assert (status != 0) == bool(code) == bool(told), errors
    if told:
        assert (int(told[1]), int(told[2])) == (rank, status)


def as_node_1(folder, code, *flags):
    """Node 0 only comes to the meeting."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, port = probe.getsockname()
    place = ("--nodes", "2", "--node-rank", "1", "--master-addr", address, "--master-port", str(port))
    with closing(Peers(HostGroup(2, 2, 0, address, port))) as master:
        launch = start(folder, code, *place, "--skip-host-checks", *flags)
        master.meet(time.monotonic() + 60)
        errors = launch.communicate(timeout=60)[1]
    return launch.returncode, errors


def test_a_late_failure_has_its_own_cause_whatever_the_time_out(tmp_path):
    status, errors = as_node_1(tmp_path, "time.sleep(1.5); 1 / 0", "--timeout", "1")
    assert (status, "ZeroDivisionError" in errors, "did not form" in errors) == (1, True, False), errors


def test_a_rank_that_never_joins_is_named_on_a_later_node(tmp_path):
    status, errors = as_node_1(tmp_path, "pass")
    assert (status, "rank 1 on node 1 left early" in errors) == (1, True), errors


CHATTY = "for step in range(20): print('step', step); time.sleep(0.05)\nopen(f'done{rank}', 'w')\n"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_pipe_ends_nothing(tmp_path, stream):
    launch = start(tmp_path, CHATTY)
    getattr(launch, stream).close()
    assert (launch.wait(60), len(list(tmp_path.glob("done*")))) == (0, 2)


@pytest.mark.parametrize(("last_line", "status"), [("pass", 0), ("assert rank == 0, 'mine'", 1)])
def test_a_deleted_log_folder_changes_no_ending(tmp_path, last_line, status):
    launch = start(
        tmp_path, f"open(f'up{{rank}}', 'w')\nwhile os.path.exists('logs'): time.sleep(0.05)\n{CHATTY}{last_line}"
    )
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 2)
    shutil.rmtree(tmp_path / "logs")
    output, errors = launch.communicate(timeout=60)
    assert (launch.returncode, "step 10" in output, "AssertionError: mine" in errors) == (status, True, bool(status))


def test_a_full_disk_ends_nothing(tmp_path):
    status, _, errors = ending(tmp_path, CHATTY, env=os.environ | {"PLAIN_LOG": "/dev/full"})
    assert (status, len(list(tmp_path.glob("done*")))) == (0, 2), errors


def test_the_job_ends_with_a_killed_launch_that_nobody_has_reaped(tmp_path):
    launch = start(tmp_path, "open(f'pid{os.getpid()}', 'w'); time.sleep(99)")
    wait_until(lambda: len(list(tmp_path.glob("pid*"))) == 2)
    processes = psutil.Process(launch.pid).children(recursive=True)
    launch.send_signal(signal.SIGKILL)
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes))
    assert launch.wait() == -signal.SIGKILL


@pytest.mark.parametrize("terminal", ["utf-8", "gbk", "ascii"])
def test_output_in_any_encoding_and_progress_bars_are_shown(tmp_path, terminal):
    code = "os.write(1, '损失\\n'.encode('gbk') + b'\\xff\\n')\n"
    code += "print('\\rstep 1', end=''); time.sleep(1); print('\\rstep 2')"
    status, output, _ = ending(tmp_path, code, env=os.environ | {"PYTHONIOENCODING": terminal}, encoding=terminal)
    assert (status, output.splitlines()[2:]) == (0, ["step 1", "step 2"])
    assert output.startswith("损失") or terminal == "ascii"


def test_a_bar_is_shown_before_its_line_ends(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"a\r\n\n\rstep 1")
    log = Log(path)
    assert [*log.new_lines(), *log.new_lines()] == ["a", "", "\rstep 1"]


def test_jobs_that_start_together_get_a_folder_each(tmp_path):
    clusters = [HostGroup(8), HostGroup(8, nodes=2, node_rank=1), HostGroup(2)] * 8
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda cluster: log_folder(cluster, "", tmp_path, create=True), clusters))
    logs = [
        (folder, rank) for folder, each in zip(folders, clusters, strict=True) for rank in each.ranks_of(each.node_rank)
    ]
    assert len(set(logs)) == len(logs)


def test_a_short_job_leaves_a_long_one_in_its_folder_and_on_its_port_alone(tmp_path):
    long = start(
        tmp_path,
        "open('up', 'w')\nwhile not os.path.exists('go'): time.sleep(0.05)\nprint('done')",
        "--master-port",
        "18118",
    )
    wait_until((tmp_path / "up").exists)
    (tmp_path / "short.py").touch()
    flags = ("--workers", 2, "--log-dir", "logs", "--master-port", 18118)
    short = python(PLAIN, "launch", *flags, "--", "short.py", cwd=tmp_path)
    (tmp_path / "go").touch()
    assert (short.returncode, "port 18118 is in use" in short.stderr) == (0, True)
    assert (long.communicate(timeout=60)[0], long.returncode) == ("done\n", 0)
    events = map(json.loads, (tmp_path / "logs/events_0.jsonl").read_text().splitlines())
    assert [event["status"] for event in events].count("started") == 2


def test_ranks_that_never_start_are_not_waited_for(tmp_path):
    status, _, errors = ending(tmp_path, "pass", env=os.environ | {"PLAIN_RANKS": "1"})
    assert (status, "before every rank had started" in errors) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_job_with_its_status(tmp_path, number):
    restore = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    launch = start(tmp_path, "open(f'pid{os.getpid()}', 'w'); time.sleep(99)", **restore)
    wait_until(lambda: len(list(tmp_path.glob("pid*"))) == 2)
    launch.send_signal(number)
    assert launch.wait(20) == 128 + number
    assert not any(psutil.pid_exists(int(path.name[3:])) for path in tmp_path.glob("pid*"))
