"""A rehearsal shows what MindFormers' trainer got, and fails a job that would train the wrong thing."""

import json

import pytest

from msctx import api
from msctx.system import headers
from tests.authoring.folders import QWEN3_32B, write_folder, write_sparse_weights
from tests.rules.files import write_safetensors
from tests.support import MODEL, msctx, needs_mindformers, rehearse, small_job, write_yaml

pytestmark = needs_mindformers
slow = pytest.mark.slow
LISTS_ONLY_TRAINABLE = ("--no-check", "--set", "parallel.strategy_ckpt_config.only_trainable_params=true")


def write_job(folder, family="qwen3", task="lora", ranks=8, records=64, files=2, **sizes):
    model = write_folder(folder, family, **sizes)
    write_sparse_weights(model, files)
    fills_a_row = {"instruction": "a " * 200, "output": "b c d"}
    (folder / "data.json").write_text(json.dumps([fills_a_row] * records))
    data = {} if task == "predict" else {"data": folder / "data.json", "global_batch": 16, "seq_length": 256}
    api.init(model, task=task, world_size=ranks, output=folder / "job.yaml", mindformers="1.9", **data)
    return model


def without_tensor(model, name):
    for file in model.glob("*.safetensors"):
        write_safetensors(file, {key: each.shape for key, each in headers.safetensors(file).items() if key != name})
    index = json.loads((model / "model.safetensors.index.json").read_text())
    del index["weight_map"][name]
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def build(folder, *words):
    return rehearse(folder, "job.yaml", "--build-only", *words)[0]


def test_a_sound_job_shows_each_part(tmp_path):
    write_job(tmp_path)
    seldom = "callbacks=[{type: CheckpointMonitor, save_checkpoint_steps: 1000, checkpoint_format: safetensors}]"
    rank = build(tmp_path, "--set", f"{MODEL}.rms_norm_eps=0.001", "--set", seldom)
    weights, data, model = rank["weights"], rank["data"], rank["model"]
    assert (rank["passed"], rank["graphs"], rank["made_up"]) == (True, 0, {}), rank
    assert (weights["loaded"], weights["total"], weights["missing"], len(weights["new"])) == (18, 26, [], 8)
    assert (data["samples"], data["steps"], data["tokens_per_step"]) == (64, 4, 16 * 256)
    assert "b c d" in data["sample"].partition("[[")[2].partition("]]")[0]
    assert data["next_token_labels"] == data["counted_tokens"] > 0
    assert (model["name"], model["differences"]) == ("TrainingQwen3ForCausalLM", {"rms_norm_eps": [2e-6, 0.001]})
    assert 0 < model["trainable"] < model["parameters"] / 20
    assert any("saves only when it ends" in warning for warning in rank["warnings"])
    assert any("could show no mistake" in warning for warning in rank["warnings"])  # these weights are all 0


@pytest.mark.parametrize("depth", [["--build-only"], pytest.param([], marks=slow)], ids=["built", "compiled"])
def test_frozen_weights_that_stay_random_fail_it(tmp_path, depth):
    write_job(tmp_path)
    (rank,) = rehearse(tmp_path, "job.yaml", *depth, *LISTS_ONLY_TRAINABLE)
    assert (rank["passed"], rank["code"], rank["weights"]["loaded"]) == (False, "weights-not-loaded", 0)
    assert len(rank["weights"]["missing"]) == 18


def test_no_check_leaves_the_evidence_in_force(tmp_path):
    write_job(tmp_path, "qwen3_moe", "finetune")
    rank = build(tmp_path, "--no-check", "--set", f"{MODEL}.architectures=[Qwen3ForCausalLM]")
    assert (rank["passed"], rank["code"]) == (False, "model-class"), rank


def test_quick_counts_the_layers_that_it_does_not_compile(tmp_path):
    without_tensor(write_job(tmp_path, num_hidden_layers=4), "model.layers.3.mlp.down_proj.weight")
    (rank,) = rehearse(tmp_path, "job.yaml", "--quick")
    assert (rank["passed"], rank["weights"]["missing"]) == (False, ["decoder.layers.3.mlp.linear_fc2.weight"])


def test_launch_refuses_a_job_that_fails_its_proof(tmp_path):
    write_job(tmp_path)
    (tmp_path / "train.py").write_text("open('started', 'w')")
    too_little = ("--set", "train_dataset.data_loader.split=train[:8]")
    result = msctx("launch", "job.yaml", *too_little, "--prove", "--skip-host-checks", "--", "train.py", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "started").exists()) == (1, False)
    assert "0 steps" in result.stderr


@slow
@pytest.mark.parametrize(
    ("family", "task", "ranks", "changes"),
    [
        ("qwen3", "finetune", 1, []),
        ("qwen3", "finetune", 8, ["use_legacy_format=false"]),
        ("qwen3_moe", "finetune", 8, []),
        ("llama", "lora", 8, []),
        ("llama", "predict", 1, []),
        ("qwen2", "predict", 2, []),
    ],
)
def test_each_loader_is_counted(tmp_path, family, task, ranks, changes):
    model = write_job(tmp_path, family, task, ranks)
    flags = [word for change in changes for word in ("--set", change)]
    whole = build(tmp_path, "--no-check", *flags)
    assert (whole["passed"], whole["weights"]["missing"], whole["weights"]["unused"]) == (True, [], []), whole
    without_tensor(model, "model.layers.1.self_attn.o_proj.weight")
    lacking = build(tmp_path, "--no-check", *flags)
    assert (lacking["passed"], len(lacking["weights"]["missing"])) == (False, 1), lacking


@slow
def test_biases_that_the_model_lacks_are_unused(tmp_path):
    write_job(tmp_path, "qwen2", "predict", 1)
    assert len(build(tmp_path, "--no-check", "--set", f"{MODEL}.add_qkv_bias=false")["weights"]["unused"]) == 6


@slow
def test_a_conversion_that_would_hang_names_the_tensor(tmp_path):
    without_tensor(write_job(tmp_path), "model.layers.1.self_attn.k_proj.weight")
    assert "layers.1.self_attention.linear_k.weight" in build(tmp_path)["error"]


@slow
def test_weights_of_another_shape_fail(tmp_path):
    write_job(tmp_path)
    assert "same shape" in build(tmp_path, "--no-check", "--set", f"{MODEL}.vocab_size=2048")["error"]


@slow
def test_a_large_checkpoint_costs_no_memory_and_no_disk(tmp_path):
    write_job(tmp_path, task="finetune", ranks=16, files=17, **QWEN3_32B)
    rank = build(tmp_path)
    assert (rank["weights"]["loaded"], rank["weights"]["total"], rank["model"]["parameters"]) == (515, 515, 32762123264)
    assert sum(path.lstat().st_blocks for path in tmp_path.rglob("*")) * 512 < 2**28


def test_memory_is_judged_with_the_moments_that_a_dry_run_leaves_out(tmp_path):
    write_yaml(tmp_path / "job.yaml", small_job("dense", {f"{MODEL}.vocab_size": 65536}))
    (rank,) = rehearse(tmp_path, "job.yaml", "--memory", "--no-check", "--set", "context.max_device_memory=1.5GB")
    moments = 8 * rank["model"]["parameters"] / 2**20
    assert rank["needed_mib"] - rank["reserved_mib"] == pytest.approx(moments, abs=2)
    assert rank["reserved_mib"] < 1536 < rank["needed_mib"]
    assert (rank["passed"], "moments" in rank["error"]) == (False, True)


def test_a_rank_that_gets_its_data_from_another_passes(tmp_path):
    write_job(tmp_path)
    api.search(tmp_path / "job.yaml", pin={"mp": 2, "pp": 2}, write=tmp_path / "split.yaml")
    (rank,) = rehearse(tmp_path, "split.yaml", "--rank", 7)
    assert rank["passed"] and rank["graphs"], rank
