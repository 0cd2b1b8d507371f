import json
import random
import re
import shutil
import subprocess
import sys
import time
from statistics import median

import pytest

from msctx import api
from msctx.run.logs.findings import FINDINGS
from msctx.run.logs.progress import step_in
from tests.support import SHARED, msctx, needs_shared, run, small_job, write_yaml

LINE = "{{ Epoch:[  1/  1], step:[{:5}/ 1000], loss: {:.6f}, per_step_time: {}ms, overflow cond: {}, global_norm: [1.2]"
COUNTED = "[WARNING] ME(1:2,Main):x [a.py:1] For 'load_param_into_net', 27 parameters in the 'net' are not loaded, as\n"


def stamped(second, text):
    return (
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(1.7e9 + second))},000 - mindformers[a.py:1] - INFO - "
        f"{text}\n"
    )


def write_log(path, steps=range(1, 201), start=0, loss=lambda _: 2.0, seconds=lambda _: 2, overflows=lambda _: False):
    """It compiles for 100 s, and takes 20 s to save at each 100th step."""
    now, noise, lines = start + 100, random.Random(0), [stamped(start, "starting")]
    for step in steps:
        now += seconds(step)
        logged = 1000 * (seconds(step) + 100 * (step == steps[0]))
        lines.append(stamped(now, LINE.format(step, loss(step) + noise.gauss(0, 0.05), logged, overflows(step))))
        if step % 100 == 0 and step != steps[-1]:
            lines.append(stamped(now, "......Saving ckpt......"))
            now += 20
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return now


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-\\|{ Epoch:[  2/  5], step:[    4/  535], loss:[2.6/2.1], per_step_time: 1432ms", (539, 2675, 2.6, 1.432)),
        ("{ step:[    3/   10], loss:  11.8, per_step_time:    710ms, grad_norm: NaN }", (3, 10, 11.8, 0.71)),
        ("{ step:[    3/   10], loss: N/A (not the last stage), per_step_time: 710ms }", (3, 10, None, 0.71)),
        ("epoch: 1 step: 7, loss is 0.5", (7, None, 0.5, None)),
        ("step 10/30  loss 1e-3  (2 ranks)", (10, 30, 0.001, None)),
    ],
)
def test_each_form_of_a_step(line, expected):
    step = step_in(line)
    assert (step.number, step.total, step.loss, step.seconds, step.gradient_norm) == (*expected, None)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ({}, []),
        ({"loss": lambda step: 11 * 0.97**step + 1, "overflows": lambda step: step < 20 or step == 90}, []),
        ({"seconds": lambda step: 9 if step in (70, 71, 200) else 2}, []),
        ({"loss": lambda step: float("nan") if step > 120 else 2}, [("loss-nan", 121)]),
        ({"loss": lambda step: 6 if step == 150 else 2}, [("loss-spike", 150)]),
        ({"loss": lambda step: 2 + max(step - 100, 0) / 50}, [("loss-climbs", 151)]),
        ({"loss": lambda _: 15}, [("worse-than-guessing", 1)]),
        ({"loss": lambda step: 12.8 - step / 50}, []),
        ({"overflows": lambda step: 60 <= step < 80}, [("overflow", 60)]),
        ({"seconds": lambda step: 3 if step >= 130 else 2}, [("step-time-drift", 130)]),
    ],
)
def test_each_finding_has_its_first_step(tmp_path, fault, found):
    for rank in (0, 1):
        write_log(tmp_path / f"worker_{rank}.log", **fault)
    assert [(each.code, each.step, each.rank) for each in api.report(tmp_path).findings] == [
        (*each, None) for each in found
    ]


def test_a_nan_that_one_rank_saw_names_it(tmp_path):
    for rank in range(3):
        write_log(
            tmp_path / f"worker_{rank}.log", loss=lambda step, rank=rank: float("nan") if (rank, step) == (1, 7) else 2
        )
    assert [(each.code, each.step, each.rank) for each in api.report(tmp_path).findings] == [("loss-nan", 7, 1)]


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        (COUNTED, 27),
        (COUNTED + "[WARNING] ME(1) [a.py:2] ['wq.weight', 'wq.lora_a', 'wk.weight'] are not loaded.\n", 2),
        (COUNTED + "[WARNING] ME(1) [a.py:2] ['wq.lora_a', 'accu_grads.wq.weight'] are not loaded.\n", 0),
        (COUNTED + "[WARNING] ME(1) [a.py:2] ['wq.weight', 'adam_m.wq.weight'] are not loaded.\n", 0),
        ("INFO - Network parameters are not loaded: (['wq.weight'], ['other'])\n", 1),
        (
            f"INFO - All Network parameters are loaded.\n{COUNTED}[WARNING] ME(1) [a.py:2] ['wq.weight'] are not "
            f"loaded.\n",
            0,
        ),
        ("INFO - Network parameters are not loaded: ([], ['other'])\n", 0),
        ("INFO - Network parameters not loaded:\nINFO -   - wq.weight\nINFO -   - wk.weight\n", 2),
    ],
)
def test_weights_that_stay_random_are_counted(tmp_path, lines, count):
    (tmp_path / "worker_0.log").write_text(lines + "step 1 loss 11\n")
    found = [(each.code, each.message.split()[0]) for each in api.report(tmp_path).findings]
    assert found == [("weights-not-loaded", str(count))] * bool(count)
    assert bool(api.diagnose(tmp_path).cause) == bool(count)


@pytest.mark.parametrize("second", ["a/restart_1", "b"])
def test_goodput_counts_only_the_steps_that_were_kept(tmp_path, second):
    killed = write_log(tmp_path / "a/worker_0.log", range(1, 151))
    write_log(tmp_path / second / "worker_0.log", range(101, 301), start=killed + 30)
    result = api.report([tmp_path / second, tmp_path / "a"])
    spent = {"steps": 600, "start": 100, "saves": 40, "restarts": 130, "repeated steps": 100, "other": 0}
    assert (result.time_spent, result.goodput) == (pytest.approx(spent), pytest.approx(600 / 970))
    assert (result.step, result.step_seconds, result.seconds_left, result.series.restarts) == (300, 2, 1400, [101])


def test_two_hosts_are_one_attempt_and_the_last_stage_has_the_loss(tmp_path):
    write_log(tmp_path / "a/worker_0.log", loss=lambda _: 0)
    write_log(tmp_path / "b/worker_1.log", start=1)
    result = api.report([tmp_path / "a", tmp_path / "b"])
    assert (result.series.restarts, round(result.loss)) == ([], 2)


def test_mfu_is_the_models_operations_over_the_chips(tmp_path):
    write_log(tmp_path / "worker_0.log")
    config = write_yaml(tmp_path / "config_0.yaml", small_job("dense"))
    result, sized = api.report(tmp_path, device="910B4", save=tmp_path / "run.json"), api.estimate(config)
    job, shape = sized.job, sized.estimate.shape
    tokens = job.global_batch * 256 / job.world_size / 2
    by_the_book = 6 * (shape.parameters - shape.vocab * shape.hidden) + 6 * 2 * 256 * shape.heads * shape.head_size
    assert result.tokens_per_second_per_device == tokens
    assert result.mfu == pytest.approx(tokens * by_the_book / 245.8e12, rel=0.001)
    assert json.loads((tmp_path / "run.json").read_text())["run"]["step_seconds"] == 2


def test_logs_without_steps_say_what_is_looked_for(tmp_path):
    (tmp_path / "worker_0.log").write_text("hello\n")
    assert "a line with a step and a loss" in api.report(tmp_path).assumptions[0]


@pytest.mark.parametrize("code", FINDINGS)
def test_each_finding_is_explained(code):
    assert code in api.explain(code).text


def test_follow_ends_with_the_job(tmp_path):
    log = tmp_path / "worker_0.log"
    log.write_text("step 1/2 loss 3\n")
    command = [sys.executable, "-m", "msctx", "report", log, "--follow", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as report:
        assert "step 1 of 2" in report.stderr.readline()
        log.write_text("step 1/2 loss 3\nstep 2/2 loss 2\ndone\n")
        assert json.loads(report.communicate(timeout=60)[0])["finished"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
def test_the_page_draws_offline_and_keeps_text_as_text(tmp_path):
    killed = write_log(tmp_path / "worker_0.log", range(1, 151))
    write_log(log := tmp_path / "restart_1/worker_0.log", range(101, 301), start=killed + 30)
    log.write_text(log.read_text() + "Traceback (most recent call last):\nValueError: </pre><b id=evil>\n")
    msctx("report", tmp_path, "--plot", tmp_path / "page.html")
    flags = ("--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/user")
    drawn = run("chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()).stdout
    legends = [drawn.count(f">{name}</text>") for name in ("smoothed", "restart", "save", "resume-differs")]
    assert (drawn.count("<svg"), legends) == (3, [1, 3, 3, 3])
    assert "<title>Training report: failed, with 1 finding</title>" in drawn
    assert ("&lt;b id=evil&gt;" in drawn, '<b id="evil">' in drawn) == (True, False)


def test_the_page_says_why_a_curve_has_no_chart(tmp_path):
    write_log(log := tmp_path / "worker_0.log", range(1, 30))
    log.write_text(re.sub(r"loss: +[\d.]+", "loss: nan", log.read_text()))
    msctx("report", tmp_path, "--plot", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("The loss is NaN or infinite at every step" in page, page.count("<svg")) == (True, 2)


@needs_shared
def test_it_agrees_with_what_mindformers_printed():
    folder = SHARED / "runs/llama3-lora-batch32"
    text, result = (folder / "worker_0.log").read_text(), api.report(folder)
    assert (result.step, result.total_steps, result.finished, result.findings) == (2674, 2675, True, ())
    assert result.step_seconds == pytest.approx(median(map(int, re.findall(r"time: (\d+)ms", text))) / 1000, rel=0.01)
    rate = median(map(float, re.findall(r"([\d.]+) samples/s/p", text)))
    for each in (result, api.report(folder / "worker_0.log")):
        assert each.tokens_per_second_per_device == pytest.approx(256 * rate, rel=0.01)


@needs_shared
@pytest.mark.parametrize("name", ["llama3-lora-four-ranks", "yolo-killed"])
def test_real_logs_get_no_false_finding(name):
    assert api.report(SHARED / "runs" / name).findings == ()
