"""Measurements, from real CPU ranks and from simulated timings."""

import json
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from msctx import api
from msctx.diagnostics import MsctxError, SetupError
from msctx.host.npu_smi import Npu
from msctx.run.launch.rank_wrapper import RANK_SCRIPT
from msctx.run.measure import health
from msctx.run.measure.command import SCRIPT, config_for
from msctx.sizing.cluster import detected_settings
from msctx.sizing.estimate import estimate
from tests.authoring.folders import QWEN3_32B, write_folder
from tests.support import ROOT, msctx, needs_mindformers, rehearse, small_job, write_yaml

slow = pytest.mark.slow
JOB = ROOT / "configs/ascend_8.yaml"
NAMES = ["all-reduce", "all-gather", "all-to-all", "send"]


def rates(folder, device="910B3", tflops=100, within=50, between=5):
    places = {"within a host": (8, within), "between hosts": (2, between)}
    collectives = [
        {
            "name": "all-reduce",
            "place": place,
            "ranks": list(range(ranks)),
            "gigabytes_per_second": rate,
            "correct": True,
        }
        for place, (ranks, rate) in places.items()
    ]
    stored = {"version": 1, "device": device, "ranks": [{"rank": 0, "tflops": tflops}], "collectives": collectives}
    (folder / "rates.json").write_text(json.dumps(stored))
    return folder / "rates.json"


def saved_run(folder, config, seconds, ending=""):
    (folder / "worker_0.log").write_text("".join(f"step {n} loss 2 step_time: {seconds}s\n" for n in range(9)) + ending)
    api.report(folder / "worker_0.log", config=config, save=(run := folder / f"{config.stem}.json"))
    return run


def test_measured_rates_replace_the_data_sheets(tmp_path):
    slow_chip, fast_chip = (api.estimate(JOB, measured=rates(tmp_path, tflops=each)) for each in (10, 20))
    assert slow_chip.estimate.time.compute == pytest.approx(2 * fast_chip.estimate.time.compute, rel=0.05)
    assert "still assumed: the fixed costs of a step; the memory of the activations" in slow_chip.measured


@pytest.mark.parametrize("device", ["CPU", "910B4"])
def test_another_kind_of_device_is_set_aside(tmp_path, device):
    said = []
    result = api.estimate(JOB, device="910B3", measured=rates(tmp_path, device), progress=said.append)
    assert result.estimate.time == api.estimate(JOB, device="910B3").estimate.time
    assert f"measured on a {device}" in str(said[0])


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": 2}', '{"version": 1, "ranks": [{"tflops": 0}], "collectives": []}']
)
def test_a_file_that_is_no_measurement_is_refused(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(SetupError, match=r"bad\.json"):
        api.estimate(JOB, measured=tmp_path / "bad.json")


def test_a_run_gives_its_own_time_and_peak_back(tmp_path):
    before = api.estimate(JOB)
    seconds, peak = 1.7 * before.estimate.time.total, before.stages[0]["needed_mib"] + 2000
    run = saved_run(tmp_path, JOB, seconds, f"Actual peak memory usage (with fragments): {peak}M\n")
    after = api.estimate(JOB, measured=run)
    assert (after.estimate.time.total, after.stages[0]["needed_mib"]) == pytest.approx((seconds, peak), rel=0.02)


def test_a_saved_run_needs_no_model_folder(tmp_path):
    model = write_folder(tmp_path, "qwen3")
    api.init(model, task="finetune", world_size=8, output=tmp_path / "job.yaml")
    run = saved_run(tmp_path, tmp_path / "job.yaml", 9)
    model.rename(tmp_path / "moved")
    started = api.init(tmp_path / "moved", task="finetune", world_size=8, output=tmp_path / "new.yaml", measured=run)
    assert api.estimate(tmp_path / "new.yaml").estimate.time == started.best.estimate.time
    assert started.best.estimate.time.total > 3


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
def test_probes_on_8_cards_recover_the_rates_and_the_best_layout_for_512(tmp_path, seed):
    """The timings are the model's own at other rates, with 2% of noise. One host cannot show the network."""
    draw, job = random.Random(seed), tmp_path / "job.yaml"
    factors = {f"{part}_factor": 2 ** draw.uniform(-0.7, 1.3) for part in ("compute", "node", "overhead")}
    truth = {f"msctx.cluster.{name}": factor for name, factor in factors.items()}
    model = write_folder(tmp_path, "qwen3", **QWEN3_32B, max_position_embeddings=4096)
    api.init(model, task="pretrain", world_size=512, output=job)
    probes = [tmp_path / file for file in api.search(job, probes=tmp_path / "probes").probes]
    assert (len(probes), msctx("check", *probes).returncode) == (5, 0)
    times = [api.estimate(probe, overrides=truth).estimate.time.total * draw.gauss(1, 0.02) for probe in probes]
    runs = [saved_run(tmp_path, probe, seconds) for probe, seconds in zip(probes, times, strict=True)]

    found = api.search(job, measured=runs, top=1).ranking.candidates[0]
    assert {name: getattr(found.estimate.cluster, name) for name in factors} == pytest.approx(factors, rel=0.25)
    assert found.estimate.cluster.compute_factor == pytest.approx(factors["compute_factor"], rel=0.08)
    really, best = estimate(found.job.with_values(truth)), api.search(job, overrides=truth, top=1).ranking.candidates[0]
    assert really.time.total <= 1.05 * best.estimate.time.total


@slow
@needs_mindformers
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "llama"])
def test_each_probe_passes_its_rehearsal(tmp_path, family):
    task = "pretrain" if family == "qwen3_moe" else "finetune"
    api.init(write_folder(tmp_path, family), task=task, world_size=64, output=tmp_path / "job.yaml", mindformers="1.9")
    for probe in api.search(tmp_path / "job.yaml", probes=tmp_path / "probes").probes:
        (rank,) = rehearse(tmp_path, probe, "--rank", 0)
        assert (rank["passed"], "dataset" in rank["real"], rank["data"]["steps"]) == (True, True, 30), rank


def test_an_all_to_all_between_hosts_goes_through_each_cards_own_link():
    def communication(ep):
        degrees = {
            "parallel_config": {"data_parallel": 64, "expert_parallel": ep},
            "model.model_config.num_experts": 64,
        }
        sized = api.estimate(small_job("moe", degrees, {"runner_config.gradient_accumulation_steps": 64}))
        return sized.estimate.time.communication

    assert communication(8) < communication(16) < communication(64)


def test_a_950_is_sized_only_from_its_measurements(tmp_path):
    stored = json.loads(rates(tmp_path, "Ascend950PR").read_text())
    with pytest.raises(MsctxError, match="no figures for the Ascend 950; give --measured"):
        api.estimate(JOB, device="950", measured=tmp_path / "rates.json")  # it says nothing of the memory
    stored["ranks"][0]["free_mib"] = 120_000
    (tmp_path / "rates.json").write_text(json.dumps(stored))
    large = {"context.max_device_memory": "100GB"}
    result = api.estimate(JOB, measured=tmp_path / "rates.json", overrides=large).estimate
    assert (result.cluster.device, result.cap_mib) == ("950", 100 * 1024)
    same_rates = api.estimate(JOB, measured=rates(tmp_path, "A3")).estimate
    assert result.time.compute == pytest.approx(same_rates.time.compute)
    assert [
        api.check(JOB, device=each, overrides={"context.max_device_memory": "63GB"}).ok for each in ("A3", "950")
    ] == [False, True]


def test_an_a3_is_known_by_its_chips_name():
    device = Npu(0, "Ascend910_9362", memory_mib=65536)
    assert [detected_settings([each])["tflops"] for each in (device, replace(device, name="910B3"))] == [245.8, None]


def made_up_ranks(slow_ranks=(), slow_node=None):
    def line(node):
        rate = 10 if node == slow_node else 100
        return {
            "name": "all-reduce",
            "place": "within a host",
            "ranks": [2 * node, 2 * node + 1],
            "gigabytes_per_second": rate,
            "correct": True,
        }

    same = {"host": "a", "chip": "Ascend910B3", "free_mib": 60000, "is_bound": True}
    return [
        same | {"rank": n, "node": n // 2, "tflops": 200 if n in slow_ranks else 250 + n, "collectives": [line(n // 2)]}
        for n in range(8)
    ]


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ({}, []),
        ({"slow_ranks": [5]}, [("slow-rank", [5])]),
        ({"slow_ranks": [2, 3]}, [("slow-host", [2, 3])]),
        ({"slow_node": 3}, [("slow-link", [6, 7])]),
    ],
)
def test_what_differs_from_its_peers_is_named(fault, found):
    assert [(each["code"], each["ranks"]) for each in health.findings_of(made_up_ranks(**fault))] == found


def measuring_rank(command, rank):
    while command.poll() is None:
        for child in psutil.Process(command.pid).children(recursive=True):
            with suppress(psutil.Error):
                if RANK_SCRIPT in child.cmdline() and child.environ().get("RANK_ID") == str(rank):
                    return child
        time.sleep(0.1)
    raise AssertionError(command.communicate())


def start_measuring(folder, *words, prefix=()):
    command = [*prefix, sys.executable, "-m", "msctx", "measure", *words]
    return subprocess.Popen(
        list(map(str, command)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@slow
def test_a_cpu_rank_that_is_slowed_is_named(tmp_path):
    command = start_measuring(tmp_path, "--output", "rates.json")
    rank = measuring_rank(command, 1)
    time.sleep(5)
    with suppress(psutil.NoSuchProcess):
        while command.poll() is None:
            for number, seconds in ((signal.SIGSTOP, 0.04), (signal.SIGCONT, 0.01)):
                rank.send_signal(number)
                time.sleep(seconds)
    output, _ = command.communicate(timeout=200)
    stored = json.loads((tmp_path / "rates.json").read_text())
    assert [(each["code"], each["rank"]) for each in stored["findings"]] == [("slow-rank", 1)], output
    assert [(each["name"], each["correct"]) for each in stored["collectives"]] == [(name, True) for name in NAMES]


@slow
@pytest.mark.parametrize("rank", [0, 9])
def test_its_ascend_path_runs_in_the_dry_run(tmp_path, rank):
    config = write_yaml(tmp_path / "job.yaml", config_for("Ascend", 16))
    (result,) = rehearse(tmp_path, config, "--world-size", 16, "--memory", "--rank", rank, "--", SCRIPT, "found.json")
    assert (result["passed"], result["note"]) == (True, None), result
    if rank == 0:
        assert [
            each["name"] for each in json.loads((tmp_path / "found.json").read_text())[0]["collectives"]
        ] == NAMES * 2
