"""From a model's folder to a config that passes `check --strict`, fits, and rehearses."""

import json
import shlex

import pytest
import yaml
from click.testing import CliRunner

from msctx.cli import main
from tests.authoring.folders import NEED_CONVERTED_WEIGHTS, OFFERED, write_folder
from tests.rules.files import write_safetensors

QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 40960}
QWEN3_32B |= {"tie_word_embeddings": False}


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def init(folder, task, *flags, world_size=4):
    output = folder.parent / "job.yaml"
    flags = ("--task", task, "--world-size", world_size, "--output", output, "--mindformers", "1.9", *flags)
    return command("init", folder, *flags), output


@pytest.mark.parametrize(("family", "task"), OFFERED)
def test_what_init_writes_passes_and_fits(tmp_path, family, task):
    folder = write_folder(tmp_path, family)
    write_safetensors(folder / "model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    result, output = init(folder, task)
    assert result.exit_code == 0, result.output
    checked = command("check", "--strict", "--world-size", 4, "--mindformers", "1.9", output)
    assert checked.exit_code == 0, checked.output
    assert json.loads(command("estimate", output, "--format", "json").stdout)["verdict"] == "fits"
    assert yaml.safe_load(output.read_text())["use_legacy"] == (
        family == "llama" or (family == "qwen2" and task != "predict")
    )


@pytest.mark.parametrize(
    ("family", "changes", "task", "cause"),
    [
        ("telechat3_moe", {}, "predict", "can only train TeleChat3MoeForCausalLM"),
        ("glm4_moe", {}, "lora", "can only predict with Glm4MoeForCausalLM"),
        (
            "llama",
            {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
            "lora",
            "has no MistralForCausalLM",
        ),
        (
            "llama",
            {"architectures": ["LlamaForSequenceClassification"]},
            "lora",
            "has no LlamaForSequenceClassification",
        ),
        *((family, {}, "finetune", "cannot load Hugging Face's weights") for family in NEED_CONVERTED_WEIGHTS),
        ("llama", {"hidden_size": "4096"}, "lora", "hidden_size"),
        ("llama", {"hidden_size": "wide", "head_dim": 64}, "lora", "head_dim"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "lora", "`rope_scaling: "),
        ("llama", {"partial_rotary_factor": 0.5}, "lora", "`partial_rotary_factor: 0.5`"),
        ("qwen3", {"use_sliding_window": True}, "predict", "`use_sliding_window: true`"),
        ("qwen3", {"attention_bias": True}, "pretrain", "`attention_bias: true`"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "pretrain", "`rope_scaling` is yarn"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "pretrain", "`mlp_only_layers: [0]`"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "pretrain", "`scoring_func: softmax`"),
        ("deepseek_v3", {"qk_head_dim": 192}, "predict", "refuses `qk_head_dim`"),
        ("llama", {"head_dim": 32}, "finetune", "`head_dim: 32`"),
        ("qwen3", {"quantization_config": {"bits": 4}}, "predict", "are quantised"),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, "predict", "use a --world-size of 1"),
        ("qwen3", {"hidden_size": "wide"}, "lora", "hidden_size"),
        ("qwen3", QWEN3_32B, "finetune", "the smallest cluster that fits has"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, family, changes, task, cause):
    result, output = init(write_folder(tmp_path, family, **changes), task, world_size=2)
    assert (result.exit_code, output.exists()) == (1, False)
    assert cause in result.stderr


def test_a_file_is_never_replaced_unasked_and_paths_stay_text(tmp_path):
    folder, data = write_folder(tmp_path, "qwen3"), tmp_path / "a: #b [c].json"
    (tmp_path / "job.yaml").write_text("mine")
    result, output = init(folder, "lora", "--data", data)
    assert (result.exit_code, output.read_text()) == (1, "mine")
    result, _ = init(folder, "lora", "--data", data, "--force", "--format", "json")
    assert shlex.split(json.loads(result.stdout)["next"][0])[:4] == ["msctx", "prepare", str(folder), str(data)]


def test_a_prediction_is_sized_from_a_folder(tmp_path):
    folder = write_folder(tmp_path, "qwen3", **QWEN3_32B)
    flags = ("--task", "predict", "--world-size", 2, "--format", "json")
    result = json.loads(command("estimate", folder, *flags).stdout)
    (stage,), serving = result["stages"], result["serving"]
    assert result["parameters"] == 32_762_123_264  # as its model card says
    assert stage["weights_mib"] == pytest.approx(result["parameters"] / 2**20, rel=0.001)  # 2 bytes over 2 ranks
    assert stage["cache_mib"] * 2**20 == serving["cache_tokens"] * 64 * 2 * 4 * 128 * 2
    assert serving["cache_tokens"] <= serving["tokens_that_fit"] < (58 - 30) * 2**30 / (64 * 2 * 4 * 128 * 2)
    assert (result["verdict"], result["compared_with_dry_run"]) == ("fits", False)
    (best,) = json.loads(command("search", folder, *flags).stdout)["candidates"]
    assert best["set"]["parallel_config.model_parallel"] == 2


def test_a_key_that_nothing_reads_is_named(tmp_path):
    result, _ = init(write_folder(tmp_path, "llama", is_llama_config=True), "lora", "--format", "json")
    assert json.loads(result.stdout)["left_out"] == ["is_llama_config"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm4", "glm4_moe"])
def test_every_key_that_transformers_writes_is_carried_or_plain(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    folder = write_folder(tmp_path, family)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    result, _ = init(folder, "predict" if "glm" in family else "pretrain", "--format", "json")
    assert json.loads(result.stdout)["left_out"] == []
