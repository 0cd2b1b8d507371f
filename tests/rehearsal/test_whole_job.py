"""Rehearsing what will really run, and the cut of `--quick`."""

import csv
import platform
import shutil

import pytest

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.rehearsal import standin
from msctx.rehearsal.quick import cut
from msctx.rules import check_job
from tests.support import (
    MODEL,
    SHARED,
    msctx,
    needs_mindformers,
    needs_shared,
    python,
    rehearse,
    run,
    small_job,
    write_yaml,
)

RELEASE = SHARED / "mindformers-configs/r1.9.0"
CALLS_CREATE_OPERATOR = """
#include <cstring>
struct Operator { void *words[3]; ~Operator() {} };
Operator create(char *name) __asm__("OperatorFactory14CreateOperator");
int main() {
  char name[32] = "a name that must stay as it is";
  Operator made = create(name);
  return made.words[0] || made.words[1] || strcmp(name, "a name that must stay as it is");
}
"""


@needs_shared
@needs_mindformers
def test_the_scripts_own_data_sink_mode_and_callbacks_are_used(tmp_path):
    python(SHARED / "tools/make_corpus.py", tmp_path / "data", check=True)
    script = (RELEASE / "run_mindformer.py", "--config", SHARED / "slips/clean.yaml", "--load_checkpoint", "absent")
    (rank,) = rehearse(tmp_path, "--set", f"{MODEL}.num_hidden_layers=3", "--", *script)
    assert rank["passed"], rank
    assert (rank["real"], list(rank["made_up"])) == (["dataset", "sink mode", "callbacks"], ["checkpoint"])
    assert any("layers.2." in name for name in rank["slices"])


@needs_mindformers
def test_a_prediction_compiles(tmp_path):
    changes = {"run_mode": "predict", "use_parallel": False, "parallel_config.data_parallel": 1}
    model = {f"{MODEL}.{name}": True for name in ("use_past", "is_dynamic")}
    (rank,) = rehearse(tmp_path, write_yaml(tmp_path / "job.yaml", small_job("legacy", changes, model)))
    assert (rank["passed"], rank["graphs"]) == (True, 1), rank


@pytest.mark.slow
@needs_shared
@needs_mindformers
def test_a_registered_model_compiles_quickly(tmp_path):
    config = "research/telechat2/telechat2-7b/finetune_telechat_7b.yaml"
    script = (RELEASE / "run_mindformer.py", "--config", config, "--register_path", "research/telechat2")
    (rank,) = rehearse(tmp_path, "--quick", "--", *script)
    assert (rank["passed"], rank["graphs"] > 0) == (True, True), rank


@needs_shared
def test_the_cut_keeps_every_kind_of_layer_stage_and_chunk():
    job = make_job(read_config(RELEASE / "configs/deepseek3/pretrain_deepseek3_671b.yaml"))
    smaller = job.with_values(cut(job)[0])
    assert smaller.chunks() == [[2, *[1] * 7], [1] * 8]  # the first holds a dense layer and one with experts
    assert (smaller.model.experts.dense_layers.value, smaller.model.mtp_layers.value) == (1, 1)
    assert (smaller.mesh, smaller.micro_batches) == (job.mesh, 8)


@needs_shared
def test_no_cut_brings_an_error():
    for path in RELEASE.rglob("*.yaml"):
        job = make_job(read_config(path))
        if job.is_mindformers and check_job(job).ok:
            assert check_job(job.with_values(cut(job)[0])).errors == (), path


@needs_shared
def test_a_slip_that_the_trainer_fails_on_is_never_cut():
    cases = csv.DictReader((SHARED / "slips/expected.tsv").open(), delimiter="\t")
    for case in (case for case in cases if case["verdict"] == "fails" and "missing" not in case["name"]):
        config = read_config(SHARED / f"slips/{case['name']}.yaml", {"msctx.ignore": ["world-size", "wrong-value"]})
        assert cut(make_job(config, int(case["world_size"]), mindformers="1.9"))[0] == {}, case["name"]


@pytest.mark.parametrize("machine", [platform.machine(), "aarch64"])
def test_the_stand_in_returns_an_operator_without_touching_its_argument(machine, tmp_path):
    emulator = [] if machine == platform.machine() else [f"qemu-{machine}"]
    if not all(map(shutil.which, (f"{machine}-linux-gnu-g++", *emulator))):
        pytest.skip(f"needs g++ for {machine}, and qemu-user")
    (tmp_path / "a.c").write_text(standin._PRELUDE + standin._definition("OperatorFactory14CreateOperator", 0))
    (tmp_path / "b.cpp").write_text(CALLS_CREATE_OPERATOR)
    run(f"{machine}-linux-gnu-g++", "-static", "-xc", "a.c", "-xc++", "b.cpp", cwd=tmp_path, check=True)
    assert run(*emulator, "./a.out", cwd=tmp_path, env={"MS_SIMULATION_LEVEL": "0"}).returncode == 0


def test_a_predictions_memory_is_refused_with_the_reason(tmp_path):
    path = write_yaml(tmp_path / "job.yaml", small_job("dense", {"run_mode": "predict"}))
    assert "never computed" in msctx("rehearse", path, "--memory", "--output", tmp_path).stderr
