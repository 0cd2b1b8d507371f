"""Real CPU jobs that are killed, restarted and pre-empted."""

import os
import random
import re
import shutil
import signal
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from msctx.run.launch.rank_wrapper import RANK_SCRIPT
from tests.run.launch.jobs import CPU, processes_in, start, wait_for
from tests.run.launch.test_schedulers import HERE, MASTER, RECIPES
from tests.support import ROOT, msctx, output_of, run

slow = pytest.mark.slow
EXAMPLE = ROOT / "examples/train.py"
# It needs no MindSpore. Rank 1 ends as the word for this attempt says.
BY_ATTEMPT = """
import os, signal, sys, time
attempt, rank = int(os.environ["MSCTX_RESTART_COUNT"]), os.environ["RANK_ID"]
how, _, step = sys.argv[1 + attempt].partition("@")
print(f"step {step or 1} loss 2.0", flush=True)
if how == "ends":
    sys.exit()
if rank == "1" and how == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
if rank == "1":
    raise RuntimeError(how)
time.sleep(300)
"""
LOOP = """
import os, sys, time
import msctx

ctx = msctx.build_context()
attempt = os.environ.get("SLURM_RESTART_COUNT") or os.environ["MSCTX_RESTART_COUNT"]
with open(f"pid_{ctx.rank_id}", "w") as file:
    file.write(str(os.getpid()))
for step in range(10 if attempt == sys.argv[1] else 10**6):
    time.sleep(0.05)
    if ctx.should_stop():
        time.sleep(3)  # as long as a save
        open(f"saved_{ctx.rank_id}_at_{step}", "w").close()
        break
    if step == 1:
        open(f"ready_{ctx.rank_id}_{attempt}", "w").close()
"""
ON_REQUEST_EXIT = """
import os, time
import mindspore as ms, numpy as np
import msctx

ctx = msctx.build_context()
class Slow(ms.Callback):
    def on_train_step_end(self, context):
        open("ready", "w").close()
        time.sleep(0.05)
net = ms.nn.Dense(2, 2)
data = ms.dataset.NumpySlicesDataset((np.ones((10**4, 1, 2), "f"),) * 2)
model = ms.Model(net, ms.nn.MSELoss(), ms.nn.SGD(net.trainable_params()))
model.train(1, data, [Slow(), ms.train.OnRequestExit(save_mindir=False, file_name="last", directory=".")])
"""
DEAF = """
import os, signal, sys, time
if sys.argv[1] == "handles":
    signal.signal(signal.SIGTERM, lambda *_: open("asked", "w").close())
open(f"ready_{os.environ['RANK_ID']}", "w").close()
time.sleep(300)
"""


def with_script(job, text):
    (job / "train.py").write_text(text)


def ending_of(launch):
    output, _ = launch.communicate(timeout=200)
    return launch.returncode, output


@pytest.mark.parametrize(
    ("endings", "attempts", "last_words"),
    [
        (["killed", "killed", "ends"], 3, "attempt 3: ended well"),
        (["Out of Memory!!!", "ends"], 1, "`out-of-memory` would happen again"),
        (["odd 1@5", "odd 2@5", "ends"], 2, "twice, with no progress between"),
        pytest.param(["odd@5", "odd@6", "ends"], 3, "attempt 3: ended well", marks=slow),
        pytest.param(["error cqe", "killed", "killed", "ends"], 3, "--max-restarts 2 is used up", marks=slow),
    ],
)
def test_only_a_cause_that_can_pass_is_retried(job, endings, attempts, last_words):
    with_script(job, BY_ATTEMPT)
    result = msctx("launch", CPU, "--max-restarts", 2, "--log-dir", "logs", "--", "train.py", *endings, cwd=job)
    assert last_words in result.stderr, output_of(result)
    assert len(list(job.glob("logs/**/worker_1.log"))) == attempts
    has_ended_well = endings[attempts - 1] == "ends"
    assert (result.returncode == 0, msctx("diagnose", job / "logs").returncode == 0) == (has_ended_well,) * 2


@slow
def test_mindcluster_keeps_its_own_restarts(job):
    with_script(job, BY_ATTEMPT.replace("time.sleep(300)", ""))
    words = ("--max-restarts", 2, "--", "train.py", "killed", "ends")
    assert (
        "leaves restarts to MindCluster"
        in msctx("launch", CPU, *words, cwd=job, env={"MS_ENABLE_TFT": "{RSC:1}"}).stderr
    )


def on_hosts(job, hosts, *words):
    flags = ("--nodes", 2, "--master-addr", MASTER, "--max-restarts", 2)
    return [start(job, CPU, *flags, "--node-rank", node, "--", *words, prefix=host) for node, host in enumerate(hosts)]


def pid_of(job, rank):
    return int((job / f"pid_{rank}").read_text())


@slow
def test_two_hosts_restart_together_after_a_kill_on_each(job, hosts):
    with_script(job, LOOP)
    launches, old_ranks = on_hosts(job, hosts, "train.py", 2), []
    for attempt, victim in enumerate((1, 0)):
        wait_for(job / f"ready_0_{attempt}", job / f"ready_1_{attempt}")
        assert not any(each.is_running() for each in old_ranks)
        old_ranks = [psutil.Process(pid_of(job, rank)) for rank in (0, 1)]
        old_ranks[victim].kill()
    for status, output in map(ending_of, launches):
        assert (status, "attempt 3: ended well" in output) == (0, True), output
        assert re.findall(r"attempt \d: (rank \d)", output) == ["rank 1", "rank 0"]


@slow
def test_hosts_that_cannot_reach_one_another_leave_the_retry_to_the_scheduler(job, hosts):
    with_script(job, LOOP)
    launches = on_hosts(job, hosts, "train.py", "never")
    wait_for(job / "ready_0_0", job / "ready_1_0")
    run(*hosts[0], "ip", "link", "set", "eth0", "down", check=True)
    for rank in (0, 1):
        os.kill(pid_of(job, rank), signal.SIGKILL)
    assert [ending_of(each)[0] for each in launches] == [os.EX_TEMPFAIL] * 2


def steps_saved(job):
    return [path.name.rpartition("_")[2] for path in job.glob("saved_*")]


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=slow)])
def test_a_preempted_loop_saves_at_one_step_and_is_not_restarted(job, stop):
    with_script(job, LOOP)
    launch = start(job, CPU, "--max-restarts", 1, "--", "train.py", "never")
    wait_for(job / "ready_0_0", job / "ready_1_0")
    launch.send_signal(stop)
    status, output = ending_of(launch)
    assert (status, len(steps_saved(job)), len(set(steps_saved(job)))) == (128 + stop, 2, 1), output
    assert not list(job.glob("output/**/restart_*"))


@slow
def test_a_signal_on_one_host_lets_both_save(job, hosts):
    with_script(job, LOOP)
    launches = on_hosts(job, hosts, "train.py", "never")
    wait_for(job / "ready_0_0", job / "ready_1_0")
    launches[1].terminate()
    assert [ending_of(each)[0] for each in launches] == [143, 143]
    assert (len(steps_saved(job)), len(set(steps_saved(job)))) == (2, 1)


@slow
def test_mindspores_own_callback_saves_on_preemption(job):
    import mindspore as ms

    with_script(job, ON_REQUEST_EXIT)
    (job / "one.yaml").write_text("context: {device_target: CPU, mode: 1}")
    launch = start(job, "one.yaml", "--", "train.py", env={"MS_ENABLE_GRACEFUL_EXIT": "1"})
    wait_for(job / "ready")
    launch.terminate()
    status, output = ending_of(launch)
    assert status == 143, output
    assert "weight" in ms.load_checkpoint(str(job / "rank_0/last_train.ckpt"))


@pytest.mark.parametrize(
    ("script", "grace", "signals", "is_late"),
    [
        ("ignores", 250, [signal.SIGTERM], False),
        ("handles", 250, [signal.SIGINT, signal.SIGINT], False),
        pytest.param("handles", 1, [signal.SIGTERM], True, marks=slow),
    ],
)
def test_nobody_waits_longer_than_they_must(job, script, grace, signals, is_late):
    with_script(job, DEAF)
    launch = start(job, CPU, "--grace", grace, "--", "train.py", script)
    wait_for(job / "ready_0", job / "ready_1")
    for number in signals:
        launch.send_signal(number)
        wait_for(*[job / "asked"] * (script == "handles"))
    status, output = ending_of(launch)
    assert (status, "raise --grace" in output) == (128 + signals[0], is_late), output


@slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Slurm, and root")
def test_the_sbatch_recipe_saves_at_slurms_warning_and_is_requeued(job, tmp_path_factory):
    with_script(job, LOOP)
    script, folder = ROOT / "scripts/slurm_cluster.sh", tmp_path_factory.mktemp("slurm")

    def slurm(*words):
        return run(script, "run", folder, *words, cwd=job, env=HERE).stdout.strip()

    try:
        run(script, "start", folder, check=True, cwd=folder)
        # With the recipe's `--signal`, this limit brings the warning after about a minute.
        number = slurm("sbatch", "--parsable", "--time", 5, RECIPES / "slurm.sbatch", CPU, "--", "train.py", 1)
        deadline = time.monotonic() + 400
        while "JobState=COMPLETED" not in (state := slurm("scontrol", "show", "job", number)):
            assert time.monotonic() < deadline, state + (job / f"slurm-{number}.out").read_text()
            if "Reason=BeginTime" in state:
                slurm("scontrol", "update", f"jobid={number}", "StartTime=now")
            time.sleep(2)
    finally:
        run(script, "stop", folder)
    assert ("Restarts=1" in state, len(steps_saved(job)), len(set(steps_saved(job)))) == (True, 2, 1)
    assert (job / "ready_1_1").exists()


def ranks_of(job, attempt):
    ranks = {}
    for process in processes_in(job):
        with suppress(psutil.Error):
            environ = process.environ()
            if RANK_SCRIPT in process.cmdline() and environ["MSCTX_RESTART_COUNT"] == str(attempt):
                ranks.setdefault(int(environ["RANK_ID"]), process)
    return ranks


def final_weights(job):
    from safetensors.numpy import load_file

    files = sorted((job / "output/sine").rglob("*.safetensors"))
    return {(path.name.partition("-")[0], name): value for path in files for name, value in load_file(path).items()}


@slow
def test_twenty_kills_change_no_bit(job):
    steps, draw, calm = 800, random.Random(0), job / "calm"
    calm.mkdir()
    assert msctx("launch", CPU, "--", EXAMPLE, steps, cwd=calm, timeout=600).returncode == 0
    state = job / "output/sine"
    launch, moments = start(job, CPU, "--max-restarts", 20, "--", EXAMPLE, steps), []
    for attempt in range(20):
        while len(ranks := ranks_of(job, attempt)) < 2:
            assert launch.poll() is None, launch.stdout.read()
            time.sleep(0.05)
        moments.append(draw.choice(["start-up", "save", "training"]))
        for _ in range(0 if moments[-1] == "start-up" else draw.randint(1, 5)):
            known = set(state.glob("*"))
            while set(state.glob("*")) <= known:  # a save has begun when its folder appears
                assert launch.poll() is None, launch.stdout.read()
                time.sleep(0.001)
        time.sleep(draw.uniform(0, {"start-up": 4, "save": 0.005, "training": 0.3}[moments[-1]]))
        ranks[draw.randrange(2)].kill()
    output, _ = launch.communicate(timeout=600)
    assert (launch.returncode, "attempt 21: ended well" in output, len(set(moments))) == (0, True, 3), output
    ours, theirs = final_weights(job), final_weights(calm)
    assert ours.keys() == theirs.keys() != set()
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)


def test_launch_warns_of_nan_on_a_rank_that_it_does_not_show(job):
    with_script(job, "import os\nprint('step 7 loss', 'nan' if os.environ['RANK_ID'] == '1' else 0)")
    assert (
        "warning[loss-nan]: rank 1: the loss is nan at step 7" in msctx("launch", CPU, "--", "train.py", cwd=job).stderr
    )
