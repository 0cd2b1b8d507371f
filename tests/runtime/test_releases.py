"""What must work with each supported MindFormers release: `MINDFORMERS=1.7 scripts/test.sh`."""

from importlib.metadata import version

import pytest

from tests.cpu.jobs import write_init_job
from tests.support import (
    does_not_apply,
    msctx,
    needs_mindformers,
    output_of,
    python,
    rehearse,
    reports,
    small_job,
    write_yaml,
)

pytestmark = needs_mindformers

CPU_JOB = {
    "run_mode": "train",
    "use_parallel": True,
    "context": {"device_target": "CPU"},
    "parallel": {"parallel_mode": 0},
}
UNEDITED = """
import json, os, sys
from mindformers import MindFormerConfig, build_context, get_context
config = MindFormerConfig(sys.argv[1])
context = build_context(config)
assert build_context(config) is context
ours = getattr(sys.modules.get("msctx.runtime.build"), "_built", None) is not None
report = {"ours": ours, "ranks": [context.rank_id, config.device_num], "target": get_context("device_target")}
json.dump(report, open(f"report_{context.rank_id}.json", "w"))
"""


def launch(folder, job, *flags):
    (folder / "train.py").write_text(UNEDITED)
    result = msctx("launch", *flags, "--", "train.py", write_yaml(folder / "job.yaml", job), cwd=folder)
    assert result.returncode == 0, output_of(result)
    return result, reports(folder)


def test_an_unedited_script_gets_our_builder(tmp_path):
    result, ranks = launch(tmp_path, CPU_JOB, "--workers", 2)
    assert ranks == [{"ours": True, "ranks": [rank, 2], "target": "CPU"} for rank in range(2)]
    assert output_of(result).count("--keep-builder") == 1


@pytest.mark.parametrize(
    ("flags", "context"),
    [pytest.param(["--keep-builder"], {}, marks=pytest.mark.slow), ([], {"max_call_depth": 10, "amp": 1})],
)
def test_their_builder_stays_when_asked_or_when_ours_would_refuse(tmp_path, flags, context):
    if context and version("mindformers") < "1.9":
        pytest.skip(does_not_apply("this release hands an unknown key to MindSpore, which refuses it"))
    job = {"run_mode": "train", "context": {"device_target": "CPU", **context}}
    result, (rank,) = launch(tmp_path, job, "--workers", 1, *flags)
    assert not rank["ours"]
    assert ("stays in place" in output_of(result)) == bool(context)


def test_an_unknown_release_is_refused_before_any_side_effect(tmp_path):
    code = "import mindformers, msctx; mindformers.__version__ = '7.0.0'; msctx.build_context({'output_dir': 'out'})"
    assert "1.6 to 2.1, and this is 7.0" in python("-c", code, cwd=tmp_path).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_its_trainer_compiles_a_sharded_model_after_our_builder(tmp_path):
    job = small_job("legacy", {"parallel_config": {"data_parallel": 4, "model_parallel": 2}})
    (rank,) = rehearse(tmp_path, write_yaml(tmp_path / "job.yaml", job))
    assert rank["passed"], rank
    assert rank["slices"]["model.layers.0.feed_forward.w2.weight"] == [[512, 1024], [512, 512]]


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_the_numbers_of_inits_job_agree(tmp_path, family):
    if version("mindformers").startswith("1.6"):
        pytest.skip(does_not_apply("init writes no fine-tuning job for MindFormers 1.6"))
    (rank,) = rehearse(tmp_path, write_init_job(tmp_path, family), "--build-only")
    assert rank["passed"] and rank["numbers"]["agrees"], rank
