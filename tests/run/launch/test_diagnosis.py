"""Faults injected into real CPU clusters, and what `launch` and `diagnose` say of them."""

import json
import signal
import socket

import pytest

from msctx.run.launch.msrun import msrun_program
from tests.run.launch.jobs import CPU, start, wait_for
from tests.support import msctx, output_of, run

HANGS = """
import time, msctx
def read_shard():
    open("stuck", "w").close()
    time.sleep(300)
ctx = msctx.build_context()
if ctx.rank_id == 1:
    read_shard()
ctx.barrier()
"""
KEEPS_KNOCKING = """
import os, socket, msctx
if os.environ["RANK_ID"] == "1":
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    os.environ["MS_SCHED_PORT"] = str(deaf.getsockname()[1])
msctx.build_context()
"""
SLEEPS = "import os, time, msctx; time.sleep(300 * int(os.environ['RANK_ID'])); msctx.build_context()"
PLAIN = """
import os, sys, time
import mindspore as ms
from mindspore.communication import init
ms.set_device("CPU")
is_victim = os.environ["MS_ROLE"] == "MS_WORKER" and os.environ["RANK_ID"] == "1"
if is_victim and sys.argv[1] == "before":
    raise ValueError("no such shard")
init()
if is_victim:
    faults = {"after": lambda: 1 / 0, "killed": lambda: os.kill(os.getpid(), 9), "memory": lambda: bytearray(2**60)}
    faults.get(sys.argv[1], int)()
print("loss: 1", ms.ops.AllReduce()(ms.ops.ones(2)).asnumpy())
"""


def diagnosis(*paths):
    result = msctx("diagnose", *paths, "--format", "json")
    answer = json.loads(result.stdout)
    assert result.returncode == bool(answer["cause"])
    return answer["cause"] and (answer["cause"]["rank"], answer["cause"]["code"])


def test_a_hang_is_shown_while_it_runs_and_then_stopped(job):
    (job / "hangs.py").write_text(HANGS)
    launch = start(job, CPU, "--log-dir", "logs", "--hang-timeout", 12, "--", "hangs.py")
    try:
        wait_for(job / "stuck")
        running = msctx("diagnose", "--stacks", job / "logs").stdout
        output = launch.communicate(timeout=60)[0]
    finally:
        launch.send_signal(signal.SIGTERM)
    for text in (running, output.rpartition("error: ")[2]):
        assert text.index("rank 1 is in read_shard, hangs.py:5") < text.index("rank 0 waits in barrier"), text
    assert (launch.returncode, diagnosis(job / "logs")) == (1, (1, "hang"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "code", "words"),
    [(KEEPS_KNOCKING, "missing-ranks", "rank 1 never joined within 35 s"), (SLEEPS, "hang", "rank 1 is in <module>")],
    ids=["in init", "before init"],
)
def test_a_late_rank_hangs_only_if_it_is_not_trying_to_join(job, script, code, words):
    (job / "late.py").write_text(script)
    result = msctx("launch", CPU, "--log-dir", "logs", "--hang-timeout", 9, "--timeout", 35, "--", "late.py", cwd=job)
    assert "1 of 2 ranks have joined" in output_of(result)
    assert words in result.stderr
    assert diagnosis(job / "logs")[1] == code


def test_a_silent_job_that_moves_on_is_no_hang(job):
    (job / "quiet.py").write_text("import time\n" + "time.sleep(0.5)\n" * 8)
    result = msctx("launch", "--workers", 1, "--log-dir", "logs", "--hang-timeout", 2, "--", "quiet.py", cwd=job)
    assert (result.returncode, diagnosis(job / "logs")) == (0, None), output_of(result)


def test_a_rank_that_only_waited_is_not_blamed(job):
    waits = (
        "if os.environ['RANK_ID'] == '1': time.sleep(1); raise RuntimeError('Sync stream failed\\nEI0002: time-out')"
    )
    (job / "slow.py").write_text(f"import os, time\n{waits}\ntime.sleep(300)")
    result = msctx("launch", CPU, "--log-dir", "logs", "--", "slow.py", cwd=job)
    assert "rank 1 only timed out waiting for another rank; rank 0 was still running" in result.stderr
    assert "rank 0 is in <module>, slow.py:3" in result.stderr
    assert diagnosis(job / "logs") == (0, "silent-ranks")


def plain_msrun(job, fault, port=None, workers=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = port or probe.getsockname()[1]
    (job / "plain.py").write_text(PLAIN)
    flags = (f"--worker_num={workers}", "--local_worker_num=2", "--node_rank=0", f"--master_port={port}", "--join=True")
    env = {"MS_NODE_TIMEOUT": "8", "MS_RETRY_INTERVAL_LOWER": "0", "MS_RETRY_INTERVAL_UPPER": "1"}
    result = run(
        *msrun_program(), *flags, "--cluster_time_out=15", "--log_dir=logs", "plain.py", fault, cwd=job, env=env
    )
    (job / "msrun.out").write_text(result.stdout + result.stderr)
    return job / "logs", job / "msrun.out"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("none", None),
        ("before", (1, "exception")),
        ("after", (1, "exception")),
        ("killed", (1, "killed")),
        ("memory", (1, "host-out-of-memory")),
    ],
)
def test_the_logs_of_plain_msrun(job, fault, cause):
    logs, output = plain_msrun(job, fault)
    assert diagnosis(logs, output) == cause
    assert fault == "killed" or diagnosis(logs) == cause


@pytest.mark.slow
def test_a_host_that_never_came(job):
    assert diagnosis(*plain_msrun(job, "none", workers=4)) == (2, "missing-ranks")


@pytest.mark.slow
def test_a_port_in_use(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert diagnosis(*plain_msrun(job, "none", taken.getsockname()[1])) == (None, "port-in-use")
