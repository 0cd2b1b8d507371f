import csv
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from msctx.host.versions import mindspore_release
from msctx.rehearsal.standin import has_real_cann
from tests.support import (
    MODEL,
    SHARED,
    does_not_apply,
    msctx,
    needs_mindformers,
    needs_shared,
    python,
    rehearse,
    small_job,
    write_yaml,
)

SEMI = {"use_parallel": True, "parallel_config": {"data_parallel": 512, "model_parallel": 2}}
SCRIPT = """\
import sys, msctx, mindspore as ms

class Net(ms.nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.weight = ms.Parameter(ms.common.initializer.initializer("normal", (8, width)), "weight")
        self.matmul = ms.ops.MatMul().shard(((ctx.mesh.dp, 1), (1, ctx.mesh.mp)))

    def construct(self, x):
        return self.matmul(x, self.weight)

ctx = msctx.build_context()
net = Net(int(sys.argv[1]))
while True:
    output = net(ms.Tensor([[1.0] * 8] * ctx.mesh.dp, ms.float32))
    if sys.argv[2:]:
        print(output.asnumpy())
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    write_yaml(tmp_path / "job.yaml", SEMI)
    return tmp_path


def test_a_job_that_dumps_is_rehearsed_in_a_folder_whose_name_mindspore_refuses(job):
    flags = ("--set", "context.enable_dump=true", "--output", ".cache")
    assert rehearse(job, "job.yaml", *flags, "--", "train.py", 6, "reads the result")[0]["passed"]


def test_one_rank_of_1024_compiles_and_the_real_output_folder_is_untouched(job):
    (rank,) = rehearse(job, "job.yaml", "--rank", 1023, "--", "train.py", 6, "reads the result")
    assert (rank["passed"], rank["slices"]) == (True, {"weight": [[8, 6], [8, 3]]}), rank
    assert rank["strategy_file"].endswith("ckpt_strategy_rank_1023.ckpt")
    assert Path(rank["strategy_file"]).stat().st_size
    assert sorted(path.name for path in job.iterdir()) == ["job.yaml", "rehearsals", "train.py"]


def test_a_bad_split_is_tied_to_its_source_line(job):
    (rank,) = rehearse(job, "job.yaml", "--", "train.py", 7)
    assert not rank["passed"]
    assert "7" in rank["error"]
    assert rank["source"].endswith("train.py:10")
    assert sorted(path.name for path in job.iterdir()) == ["job.yaml", "rehearsals", "train.py"]


def test_the_chip_is_named_so_that_24_devices_may_group_freely(job):
    (rank,) = rehearse(
        job, "job.yaml", "--set", "parallel_config.data_parallel=12", "--device", "A3", "--", "train.py", 6
    )
    assert (rank["passed"], rank["note"]) == (True, "stopped after 2 steps"), rank


def test_memory_is_held_against_the_limit(job):
    flags = ("--memory", "--set", "context.max_device_memory=1GB", "--set", "parallel_config.data_parallel=1")
    (rank,) = rehearse(job, "job.yaml", *flags, "--", "train.py", 2**26)
    assert 1024 < rank["peak_mib"] <= rank["reserved_mib"], rank
    assert (rank["passed"], rank["key"]) == (False, "context.max_device_memory")


@pytest.mark.parametrize(
    ("code", "flags", "cause", "crashed"),
    [
        ("import os; os.abort()", [], "SIGABRT", True),
        ("raise KeyError('mine')", [], "KeyError: 'mine'", False),
        ("import time; time.sleep(99)", ["--timeout", 1], "time limit", False),
    ],
)
def test_other_endings(job, code, flags, cause, crashed):
    (job / "train.py").write_text(code)
    (rank,) = rehearse(job, "job.yaml", *flags, "--", "train.py")
    assert (rank["passed"], cause in rank["error"], rank["crashed"]) == (False, True, crashed)


def test_ctrl_c_leaves_no_child(job, dry_run_env):
    (job / "train.py").write_text("import time; time.sleep(99)")
    command = [sys.executable, "-m", "msctx", "rehearse", "job.yaml", "--output", "out", "--", "train.py"]
    parent = psutil.Popen(command, cwd=job, stderr=subprocess.DEVNULL)
    while not list(job.glob("out/*/*/report.json")):
        assert parent.poll() is None
        time.sleep(0.1)
    (child,) = parent.children()
    parent.send_signal(signal.SIGINT)
    assert (parent.wait(20), child.is_running()) == (130, False)


@pytest.mark.skipif(
    mindspore_release() == (2, 7, 0), reason=does_not_apply("MindSpore 2.7.0 sets up its simulation while it compiles")
)
def test_no_thread_spins_while_a_rank_waits(job):
    wait = "import time; start = time.process_time(); time.sleep(1); sys.exit(time.process_time() - start > 0.5)"
    (job / "train.py").write_text(f"{SCRIPT}    {wait}\n")
    (rank,) = rehearse(job, "job.yaml", "--memory", "--set", "parallel_config.data_parallel=1", "--", "train.py", 6)
    assert rank["passed"], rank


def test_the_stand_in_is_built_once_by_racers_and_refuses_a_real_job(tmp_path):
    code = "import os; from msctx.rehearsal.standin import *; print(cann_variables({})['LD_LIBRARY_PATH'])"
    with ThreadPoolExecutor() as pool:
        paths = set(
            pool.map(lambda _: python("-c", code, env={"XDG_CACHE_HOME": str(tmp_path)}).stdout.strip(), range(2))
        )
    (path,) = paths
    assert len([each for each in (tmp_path / "msctx").iterdir() if each.is_dir()]) == 1
    assert not has_real_cann({"LD_LIBRARY_PATH": path})
    real_job = python("-c", "import mindspore; mindspore.set_device('Ascend')", env={"LD_LIBRARY_PATH": path})
    assert (real_job.returncode, "outside a dry run" in real_job.stderr) == (70, True)


def test_a_missing_compiler_is_named(job):
    result = msctx(
        "rehearse", "job.yaml", "--", "train.py", cwd=job, env={"XDG_CACHE_HOME": str(job / "new"), "CC": "absent-cc"}
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        1,
        "error: a rehearsal needs `absent-cc`; install gcc",
    )


@needs_mindformers
def test_the_trainer_needs_no_data_and_takes_the_first_and_last_stage(tmp_path):
    changes = {
        "parallel_config": {"data_parallel": 2, "model_parallel": 2, "pipeline_stage": 2, "micro_batch_num": 2},
        "load_checkpoint": "/absent",
        "train_dataset": {
            "input_columns": ["input_ids", "attention_mask"],
            "construct_args_key": ["input_ids"],
            "data_loader": {"type": "MindDataset", "dataset_dir": "/absent"},
        },
        f"{MODEL}.input_sliced_sig": False,
    }
    ranks = rehearse(tmp_path, write_yaml(tmp_path / "job.yaml", small_job("legacy", changes)))
    assert [(rank["rank"], rank["passed"]) for rank in ranks] == [(0, True), (4, True)], ranks
    assert ranks[1]["slices"]["lm_head.weight"] == [[1024, 512], [512, 512]]
    assert not (tmp_path / "output").exists()


@needs_mindformers
def test_the_trainers_refusal_is_tied_to_its_key(tmp_path):
    job = small_job("dense", {"parallel_config": {"data_parallel": 4, "pipeline_stage": 2}, f"{MODEL}.offset": [1, 1]})
    path = write_yaml(tmp_path / "job.yaml", job)
    assert "layers-per-stage" in rehearse(tmp_path, path)[0]["error"]
    (rank,) = rehearse(tmp_path, path, "--no-check", "--rank", 0)
    assert (rank["key"], "sum of `offset`" in rank["error"]) == (f"{MODEL}.offset", True)


def shared_rows(name):
    if not SHARED.is_dir():
        return []
    with (SHARED / name / "expected.tsv").open() as table:
        return [pytest.param(row, id=row["name"]) for row in csv.DictReader(table, delimiter="\t")]


@pytest.mark.slow
@needs_shared
@needs_mindformers
@pytest.mark.parametrize("row", shared_rows("verdicts"))
def test_measured_verdicts(row, tmp_path):
    flags = ("--no-check", "--rank", 0, "--world-size", row["world_size"])
    (rank,) = rehearse(tmp_path, SHARED / f"verdicts/{row['name']}.yaml", *flags)
    assert rank["passed"] == (row["verdict"] == "passes"), rank
    print(json.dumps([rank["error"], rank["key"]]))


@pytest.mark.slow
@needs_shared
@needs_mindformers
@pytest.mark.parametrize("row", shared_rows("peaks"))
def test_measured_peaks(row, tmp_path):
    (rank,) = rehearse(tmp_path, SHARED / f"peaks/{row['name']}.yaml", "--memory", "--rank", row["rank"])
    assert rank["peak_mib"] == pytest.approx(int(row["peak_mib"]), rel=0.02), rank
    print(rank["peak_mib"], rank["reserved_mib"])
