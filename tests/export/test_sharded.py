"""Each rank of a dry run loads known weights and saves them with MindFormers' own code. The export is those weights."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from msctx import api
from msctx.diagnostics import MsctxError
from tests.cpu.jobs import write_model, write_records
from tests.support import MODEL, needs_mindformers, output_of, python

pytestmark = needs_mindformers

SHARDS = "parallel.parallel_optimizer_config"
SHARDED = {"parallel.enable_parallel_optimizer": True, f"{SHARDS}.parallel_optimizer_threshold": 0}
LARGE_ONES_SHARDED = SHARDED | {f"{SHARDS}.parallel_optimizer_threshold": 1}
NEWER = {"use_legacy_format": False}
UNTIED = {"tie_word_embeddings": False}
LORA_SCALE = 32 / 16


def degrees(dp=1, mp=1, pp=1, ep=1, cp=1):
    names = ("data_parallel", "model_parallel", "pipeline_stage", "expert_parallel", "context_parallel")
    return {f"parallel_config.{name}": degree for name, degree in zip(names, (dp, mp, pp, ep, cp), strict=True)}


def saved_by_ranks(folder, env, family, task, changes, sizes):
    """Returns the model's folder."""
    model = write_model(folder, family, **sizes)
    ranks = int(np.prod([changes[key] for key in degrees() if "expert" not in key]))
    types = ["params_dtype"] if family.startswith("qwen3") else ["param_init_type"]
    if task == "lora" and not family.startswith("qwen3"):
        types.append("pet_config.param_init_type")
    overrides = changes | {f"{MODEL}.{name}": "float32" for name in types} | {"output_dir": "output"}
    options = {"task": task, "world_size": ranks, "seq_length": 64, "global_batch": 8, "overrides": overrides}
    api.init(model, output=folder / "job.yaml", data=write_records(folder, 64), **options)
    result = python(Path(__file__).with_name("saving_ranks.py"), "job.yaml", ranks, cwd=folder, env=env, timeout=1500)
    assert result.returncode == 0, output_of(result)
    return model


def weights_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same(exported, expected):
    assert exported.keys() == expected.keys()
    assert [name for name in expected if exported[name].tobytes() != expected[name].tobytes()] == []


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory, dry_run_env):
    folder = tmp_path_factory.mktemp("saved")
    saved_by_ranks(folder, dry_run_env, "qwen3_moe", "finetune", degrees(dp=2, mp=2, ep=2) | LARGE_ONES_SHARDED, UNTIED)
    return folder


@pytest.fixture
def job(saved_once, tmp_path, monkeypatch):
    shutil.copytree(saved_once / "output", tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    return saved_once / "job.yaml"


def rewrite(rank, change):
    (path,) = Path(f"output/checkpoint/rank_{rank}").glob("*.safetensors")
    tensors = load_file(path)
    change(tensors)
    path.chmod(0o600)
    save_file(tensors, path)


def test_the_export_is_the_weights_that_were_loaded_and_the_saves_are_untouched(job):
    before = {path: path.stat().st_mtime_ns for path in Path("output").rglob("*")}
    result = api.export(job, output="model")
    assert_same(weights_in(Path("model")), weights_in(job.with_name("qwen3_moe")))
    assert (result.tensors, result.numbers.agrees) == (69, True)
    assert {path: path.stat().st_mtime_ns for path in Path("output").rglob("*")} == before
    assert sorted(os.listdir()) == ["model", "output"]


NORM = "decoder.layers.1.self_attention.q_layernorm.weight"
QKV = "decoder.layers.1.self_attention.linear_qkv.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: rewrite(3, lambda each: each.update({NORM: each[NORM] + 1e-7})), f"same slice of {NORM}"),
        (lambda: rewrite(2, lambda each: each.update({QKV: each[QKV] * np.nan})), f"{QKV} holds NaN"),
        (lambda: rewrite(1, lambda each: each.pop(QKV)), f"no rank has saved 1 of the 4 slices of {QKV}"),
        (lambda: rewrite(0, lambda each: each.update({"decoder.layers.0.extra": each[QKV]})), "has no place for"),
        (lambda: shutil.rmtree("output/checkpoint/rank_3"), "rank 3 of 4 did not save it"),
        (lambda: shutil.rmtree("output/strategy"), "`strategy` folder must hold"),
    ],
    ids=["copies", "nan", "slice", "other", "rank", "strategy"],
)
def test_a_damaged_save_is_refused_and_leaves_no_folder(job, damage, message):
    damage()
    with pytest.raises(MsctxError, match=message):
        api.export(job, output="model", prove=False)
    assert os.listdir() == ["output"]


CASES = {
    "dense": ("qwen3", "finetune", degrees(dp=2, mp=2) | SHARDED, {}),
    "no sharded optimizer": (
        "qwen3",
        "finetune",
        degrees(dp=2, mp=2) | {"parallel.enable_parallel_optimizer": False},
        {},
    ),
    "two shards": ("qwen3", "finetune", degrees(dp=4) | SHARDED | {f"{SHARDS}.optimizer_weight_shard_size": 2}, {}),
    "two shards and mp": (
        "qwen3",
        "finetune",
        degrees(dp=4, mp=2) | SHARDED | {f"{SHARDS}.optimizer_weight_shard_size": 2},
        {},
    ),
    "level 3": ("qwen3", "finetune", degrees(dp=2, mp=2) | SHARDED | {f"{SHARDS}.optimizer_level": "level3"}, {}),
    "context": ("qwen3", "finetune", degrees(mp=2, cp=2) | SHARDED, {}),
    "tied across stages": ("qwen3", "finetune", degrees(dp=2, pp=2) | SHARDED, {}),
    "vpp": ("qwen3", "finetune", degrees(mp=2, pp=2) | {f"{MODEL}.pp_interleave_num": 2}, {"num_hidden_layers": 4}),
    "experts in stages": ("qwen3_moe", "finetune", degrees(dp=2, mp=2, pp=2, ep=4) | SHARDED, UNTIED),
    "contiguous": (
        "qwen3",
        "finetune",
        degrees(mp=2)
        | {
            f"{MODEL}.use_contiguous_weight_layout_attention": True,
            f"{MODEL}.use_interleaved_weight_layout_mlp": False,
        },
        {},
    ),
    "lora": ("qwen3", "lora", degrees(dp=2, mp=2) | SHARDED, {}),
    "newer format": ("qwen3_moe", "finetune", degrees(dp=2, mp=2, ep=2) | LARGE_ONES_SHARDED | NEWER, UNTIED),
    "newer format, lora in stages": ("qwen3", "lora", degrees(mp=2, pp=2) | NEWER, UNTIED),
    "legacy": ("llama", "finetune", degrees(dp=2, mp=2) | SHARDED, UNTIED),
    "legacy, fused": ("qwen2", "finetune", degrees(mp=2) | {f"{MODEL}.qkv_concat": True}, UNTIED),
    "legacy, lora in stages": ("qwen2", "lora", degrees(mp=2, pp=2), UNTIED),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_any_layout_gives_the_weights_bit_for_bit(tmp_path, monkeypatch, dry_run_env, case):
    monkeypatch.chdir(tmp_path)
    model = saved_by_ranks(tmp_path, dry_run_env, *CASES[case])
    assert api.export("job.yaml", output="merged").numbers.agrees
    expected = weights_in(model)
    if CASES[case][1] == "lora":
        api.export("job.yaml", output="adapter", adapter=True, prove=False)
        matrices = weights_in(tmp_path / "adapter")
        known = np.load("adapters.npz")
        firsts = {each.tobytes() for name, each in matrices.items() if "lora_A" in name}
        assert firsts == {known[name].tobytes() for name in known if "lora_a" in name.lower()}
        rows = [row.tobytes() for name, each in matrices.items() if "lora_B" in name for row in each]
        assert sorted(rows) == sorted(
            row.tobytes() for name in known if "lora_b" in name.lower() for row in known[name]
        )
        for name in expected:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            if f"{module}.lora_A.weight" in matrices:  # these products are exact
                expected[name] += LORA_SCALE * matrices[f"{module}.lora_B.weight"] @ matrices[f"{module}.lora_A.weight"]
    assert_same(weights_in(tmp_path / "merged"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "saving", "changes"),
    [
        ("qwen3", {"remove_redundancy": True}, {}),
        ("qwen3", {"remove_redundancy": True}, NEWER),
        ("llama", {"checkpoint_format": "ckpt"}, {}),
    ],
)
def test_each_way_of_saving(tmp_path, monkeypatch, dry_run_env, family, saving, changes):
    monkeypatch.chdir(tmp_path)
    saver = {"type": "CheckpointMonitor", "save_checkpoint_steps": 2, "checkpoint_format": "safetensors", **saving}
    changes = degrees(dp=2, mp=2) | LARGE_ONES_SHARDED | changes | {"callbacks": [saver]}
    model = saved_by_ranks(tmp_path, dry_run_env, family, "finetune", changes, UNTIED)
    api.export("job.yaml", output="model", prove=False)
    assert_same(weights_in(tmp_path / "model"), weights_in(model))
    assert json.loads(Path("model/config.json").read_text())["model_type"] == family
