"""MindFormers' real trainer, on the CPU: it is stopped, goes on by the same command, and loses nothing."""

import json
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cpu.jobs import ON_THE_CPU, write_job
from tests.run.launch.jobs import start
from tests.support import msctx, needs_mindformers, output_of

pytestmark = needs_mindformers
slow = pytest.mark.slow
STEPS = 12
SAVER = {"type": "CheckpointMonitor", "save_checkpoint_steps": 1000, "checkpoint_format": "safetensors"}


def launch(folder, *words):
    return msctx("launch", *words, cwd=folder, env=ON_THE_CPU, timeout=600)


def stopped_after_a_step(folder, number, *words):
    """The signal comes as soon as this start has logged its second step."""
    running = start(folder, *words, env=ON_THE_CPU)
    lines = []
    for line in running.stdout:
        lines.append(line)
        if sum("per_step_time" in each for each in lines) == 2:
            running.send_signal(number)
            break
    lines.append(running.communicate(timeout=200)[0])
    assert running.returncode == 128 + number, "".join(lines)[-5000:]
    return "".join(lines)


def last_tensors(output):
    saves = output / "checkpoint"
    files = sorted(saves.glob(f"iteration_{STEPS:08}/*.safetensors"))
    files += [
        max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_mtime)
        for folder in sorted(saves.glob("rank_*"))
    ]
    return {(index, name): value for index, path in enumerate(files) for name, value in load_file(path).items()}


def assert_same_weights(one, other):
    ours, theirs = last_tensors(one), last_tensors(other)
    assert len(ours) > 40
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not np.array_equal(ours[key], theirs[key])] == []


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({}, id="rank folders"),
        pytest.param({"changes": {"use_legacy_format": False}}, id="newer format", marks=slow),
        pytest.param({"family": "llama", "task": "pretrain"}, id="legacy model", marks=slow),
        pytest.param({"family": "llama", "task": "pretrain", "ranks": 2}, id="two ranks", marks=slow),
    ],
)
def test_a_job_that_is_stopped_twice_reaches_the_weights_of_an_undisturbed_one(tmp_path, job):
    saves_at_the_end = {"callbacks": [{"type": "MFLossMonitor"}, SAVER]}
    write_job(tmp_path, steps=STEPS, **job | {"changes": saves_at_the_end | job.get("changes", {})})
    output = tmp_path / "output/job"
    calm = launch(tmp_path, "job.yaml", "--set", "output_dir=calm")
    assert calm.returncode == 0, output_of(calm)

    command = ("job.yaml", "--max-restarts", 1, "--grace", 100)
    stopped_after_a_step(tmp_path, signal.SIGTERM, *command)
    assert "resuming from step" in stopped_after_a_step(tmp_path, signal.SIGUSR1, *command)
    last = launch(tmp_path, *command)
    assert last.returncode == 0, output_of(last)
    assert_same_weights(output, tmp_path / "calm")

    starts = json.loads((output / "msctx_run.json").read_text())["starts"]
    assert [(each["ending"]["status"], each["parent"], len(each["saves"])) for each in starts] == [
        (143, None, 1),
        (138, 0, 1),
        (0, 1, 1),
    ]
    assert 0 == starts[0]["step"] < starts[1]["step"] < starts[2]["step"] < STEPS

    saved = contents(output / "checkpoint")
    began = time.time()
    again = launch(tmp_path, *command)
    assert (again.returncode, "this job is finished" in again.stderr) == (0, True), output_of(again)
    assert not [path for path in output.rglob("worker_0.log") if path.stat().st_mtime > began]

    other_job = ("--set", "model.model_config.num_hidden_layers=1")
    for flags, reason in ((["--resume"], "layers: 2 -> 1"), ([], "--start-over")):
        second = launch(tmp_path, "job.yaml", *other_job, *flags)
        assert (second.returncode, reason in second.stderr) == (1, True), output_of(second)
    assert contents(output / "checkpoint") == saved


@slow
@pytest.mark.parametrize("task", ["finetune", "lora"])
def test_real_saves_without_a_record_are_judged_by_their_shapes(tmp_path, task):
    write_job(tmp_path, task=task, steps=2)
    assert launch(tmp_path, "job.yaml").returncode == 0
    (tmp_path / "output/job/msctx_run.json").unlink()
    model = "model.model_config"
    others = [f"{model}.hidden_size=128", f"{model}.num_hidden_layers=1", f"{model}.intermediate_size=192"]
    others += [f"{model}.pet_config.lora_rank=4", f"{model}.pet_config=null"] if task == "lora" else []
    for change in others:
        result = msctx("check", "job.yaml", "--resume", "--set", change, "--ignore", "weight-shapes", cwd=tmp_path)
        assert "is a save of another model" in result.stdout, change
    again = launch(tmp_path, "job.yaml", "--resume")  # only the trainer knows that this was the last step
    assert (again.returncode, "this job is finished" in again.stdout) == (0, True), output_of(again)
