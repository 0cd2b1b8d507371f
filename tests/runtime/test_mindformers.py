"""msctx in the place of MindFormers' builder."""

import json
from pathlib import Path

import pytest

import msctx
from msctx.config import read_config
from msctx.dialects import make_job
from msctx.rules import check_job
from tests.support import SHARED, needs_mindformers, needs_shared, output_of, python, small_job, write_yaml

pytestmark = needs_mindformers

# Each has its row in docs/guides/mindformers.md.
DELIBERATE = {
    "env.MS_DEV_GRAPH_KERNEL_FLAGS": "graph_kernel_flags",
    "parallel.strategy_ckpt_save_file": "strategy_ckpt_config",
    "parallel.strategy_ckpt_config": "strategy_ckpt_config",
    "context.jit_level": "  jit_level",
    "jit": "  jit_level",
}


@needs_shared
@pytest.mark.parametrize("every", [12, pytest.param(1, marks=pytest.mark.slow)])
def test_both_builders_leave_the_same_state(every, tmp_path, dry_run_env):
    paths = sorted((SHARED / "mindformers-configs").rglob("*.yaml"))[::every]
    paths = [
        path
        for path in paths
        if check_job(make_job(read_config(path))).ok and not msctx.load_config(path).is_pynative_file
    ]
    script = Path(__file__).with_name("both_builders.py")
    result = python(script, *paths, env=dry_run_env | {"MS_SIMULATION_LEVEL": "0"}, cwd=tmp_path, timeout=1800)
    rows = [json.loads(line) for line in (tmp_path / "states.jsonl").read_text().splitlines()]
    assert len(rows) == 2 * len(paths), output_of(result)
    compared, differences = 0, []
    for (path, _, theirs), (_, _, ours) in zip(rows[::2], rows[1::2], strict=True):
        if "error" not in theirs:  # MindFormers 1.9 refuses some files of its earlier releases
            compared += 1
            text = Path(path).read_text()
            differing = [key for key in {*theirs, *ours} if theirs.get(key) != ours.get(key)]
            unexplained = [key for key in differing if DELIBERATE.get(key, "\0") not in text]
            differences += [(Path(path).name, key, theirs.get(key), ours.get(key)) for key in unexplained[:3]]
    print(f"compared {compared} of {len(paths)}")
    assert differences == []
    assert compared > 0.8 * len(paths)


def test_its_config_objects_are_taken(tmp_path):
    code = """
import msctx
from mindformers import ContextConfig, MindFormerConfig, ParallelContextConfig, TrainingArguments, get_context
from mindformers.core.parallel_config import build_parallel_config

config = msctx.load_config(TrainingArguments(use_cpu=True, data_parallel=2))
assert (config["context.device_target"], config["parallel_config.data_parallel"]) == ("CPU", 2)
assert msctx.check(TrainingArguments()).ok
used = MindFormerConfig(parallel_config={"model_parallel": 4, "pipeline_stage": 1})
build_parallel_config(used)
assert msctx.load_config(used)["parallel_config.model_parallel"] == 4
assert msctx.init_context(False, ContextConfig(device_target="CPU", mode=1), ParallelContextConfig()) == (0, 1)
assert get_context("device_target") == "CPU"
"""
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, output_of(result)


@needs_shared
def test_the_trainer_works_with_only_the_import_changed(tmp_path, driver_env):
    source = (SHARED / "tools/mindformers_dry_run.py").read_text()
    changed = source.replace("Trainer, build_context", "Trainer; from msctx import build_context")
    assert changed != source
    job = small_job("dense", {"parallel_config": {"data_parallel": "4", "model_parallel": 2}})
    result = python("-c", changed, write_yaml(tmp_path / "job.yaml", job), 8, 5, 0, env=driver_env, cwd=tmp_path)
    assert "DRY RUN: passed" in result.stdout, output_of(result)
    assert (tmp_path / "output/strategy/ckpt_strategy_rank_5.ckpt").stat().st_size > 0
