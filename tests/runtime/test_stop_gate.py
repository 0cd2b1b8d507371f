"""Ranks that run in step stop at one step, whenever the request comes."""

import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from msctx.runtime.stopping import GATE_VARIABLE, StopGate
from tests.dialects.pynative_oracles import changed, release
from tests.support import SHARED, needs_mindformers, needs_shared, python, reference_environment, write_yaml

RANKS = range(4)
WITH_OUR_WATCH = """
import runpy, sys
from msctx.runtime.preemption import watch_trainers
from msctx.system.imports import after_import

def note_saves(module):
    module.save_checkpoint = lambda iteration, common_info, **_: print("SAVED", iteration, common_info.step_num)

watch_trainers()
after_import("mindformers.pynative.callback.checkpoint_callback", note_saves)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("seed", range(30))
def test_no_rank_is_left_waiting_in_a_collective(tmp_path, seed):
    path, collective = str(tmp_path / "gate"), threading.Barrier(len(RANKS), timeout=10)

    def train(rank):
        gate, draw, step = StopGate(path), random.Random(seed + rank), 0
        while True:
            collective.wait()
            time.sleep(draw.uniform(0, 0.001))
            step += 1 + seed % 2  # as with `sink_size: 2`
            if gate.is_last(rank, step):
                return step

    with ThreadPoolExecutor(len(RANKS)) as pool:
        last_steps = pool.map(train, RANKS)
        time.sleep(random.Random(seed).uniform(0.005, 0.02))
        gate = StopGate(path)
        steps = gate.hold(RANKS)
        time.sleep(0.003)  # while the hosts agree
        gate.stop_after(max(steps) + 1)
        assert set(last_steps) == {max(steps) + 1 + seed % 2}


@pytest.mark.slow
@needs_shared
@needs_mindformers
def test_the_pynative_trainer_saves_once_and_ends(tmp_path):
    """Over the shared stand-in for hyper-parallel, which cannot write the files."""
    saving = {
        "parallelism.tensor_parallel": 1,
        "checkpoint.enable_save": True,
        "checkpoint.save_path": "saves",
        "training.steps": 5,
    }
    write_yaml(tmp_path / "job.yaml", changed("clean", saving))
    python(SHARED / "tools/make_corpus.py", "data", cwd=tmp_path, check=True)
    StopGate(str(tmp_path / "gate")).stop_after(2)
    env = reference_environment(tmp_path / "standin") | {GATE_VARIABLE: "gate", "CASE_SECONDS": "250"}
    env["PYTHONPATH"] = os.pathsep.join([str(release()), env["PYTHONPATH"]])
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = python("-c", WITH_OUR_WATCH, SHARED / "tools/pynative_dry_run.py", 1, 0, "job.yaml", cwd=tmp_path, env=env)
    assert '"steps": 2' in result.stdout, result.stdout
    saves = [line for line in (tmp_path / "job.yaml.log").read_text().splitlines() if line.startswith("SAVED")]
    assert saves == ["SAVED 2 5"]
