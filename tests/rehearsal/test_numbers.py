"""A rehearsal shows that MindFormers computes the model of the job's Hugging Face folder, or where it does not."""

import json

from msctx import check
from msctx.config import read_config
from msctx.config.tree import nested
from msctx.huggingface.tokens import special_tokens
from msctx.rehearsal.numbers.sample import LENGTH, make_sample
from tests.cpu.jobs import ON_THE_CPU, numbers_of, write_init_job
from tests.support import MODEL, msctx, needs_mindformers, output_of, python, rehearse, without_none, write_yaml

pytestmark = needs_mindformers
NEWER_FORMAT = {"use_legacy_format": False}
WITHOUT_MASK = {
    "train_dataset.data_loader.create_attention_mask": False,
    "train_dataset.data_loader.create_compressed_eod_mask": False,
    "train_dataset.input_columns": ["input_ids", "labels"],
    "train_dataset.construct_args_key": ["input_ids", "labels"],
    "parallel.dataset_strategy": [[1, 1], [1, 1]],
}


def job(parent, name, family, changes=(), task="finetune", **sizes):
    """Returns the config, and the folder of its model. Its samples are packed, and the reference takes each alone."""
    folder = parent / name
    folder.mkdir()
    tree = read_config(write_init_job(folder, family, task, **sizes)).to_dict()
    return write_yaml(folder / "job.yaml", without_none(nested(dict(changes), onto=tree))), folder / family


def edit_config_json(model, **changes):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))


def test_each_job_that_init_writes_computes_the_folders_model(tmp_path):
    families = ("llama", "qwen2", "qwen3", "qwen3_moe")
    jobs = [job(tmp_path, f"{each}-{task}", each, task=task) for each in families for task in ("finetune", "lora")]
    jobs.append(job(tmp_path, "transformers-5", "qwen3_moe", transformers=5, norm_topk_prob=False))
    jobs.append(job(tmp_path, "pad-is-an-end", "llama", pad_token_id=2))
    jobs.append(job(tmp_path, "newer-format", "qwen3", NEWER_FORMAT))
    jobs += [job(tmp_path, f"{each}-compressed-mask", each, length=2048, steps=200) for each in families]
    for (config, _), found in zip(jobs, numbers_of(*jobs), strict=True):
        assert found.get("numbers", {}).get("agrees"), (config, found)
        assert (found["numbers"]["layers"], found["numbers"]["tokens"]) == (2, LENGTH)
        assert 0 < found["numbers"]["largest_difference"] < 1e-4


MISTAKES = [
    ("qwen3", {f"{MODEL}.rope_theta": 10000}, "the attention of layer 0", "rope_theta", "model-differs"),
    ("qwen3", {f"{MODEL}.rms_norm_eps": 1e-5}, "the attention of layer 0", "rms_norm_eps", "model-differs"),
    ("qwen3", {f"{MODEL}.num_hidden_layers": 1}, "layer 1, which", "num_hidden_layers", "model-differs"),
    ("qwen3", {f"{MODEL}.nope_layer_interval": 2}, "attention of layer 1", "nope_layer_interval", "model-differs"),
    ("qwen3", {f"{MODEL}.pad_token_id": 2, **WITHOUT_MASK}, "attention of layer 0", "pad_token_id", "token-hidden"),
    (
        "qwen3",
        {f"{MODEL}.use_interleaved_weight_layout_mlp": False, **NEWER_FORMAT},
        "the MLP of layer 0",
        "scrambled",
        "weights-scrambled",
    ),
    (
        "qwen3_moe",
        {f"{MODEL}.use_contiguous_weight_layout_attention": True, **NEWER_FORMAT},
        "the attention of layer 0",
        "scrambled",
        "weights-scrambled",
    ),
    ("qwen3_moe", {f"{MODEL}.norm_topk_prob": False}, "the MLP of layer 0", "norm_topk_prob", "model-differs"),
    ("llama", {f"{MODEL}.tie_word_embeddings": True}, "output layer", "tie_word_embeddings", "model-differs"),
    ("llama", {f"{MODEL}.extend_method": "None"}, "the attention of layer 0", "RoPE scaling", "model-differs"),
    ("llama", {f"{MODEL}.pad_token_id": None, **WITHOUT_MASK}, "attention of layer 0", "0 by default", "token-hidden"),
]


def test_a_difference_is_placed_and_named_and_check_finds_it_too(tmp_path):
    jobs = [job(tmp_path, str(number), *case[:2]) for number, case in enumerate(MISTAKES)]
    for (config, _), found, (_, _, begins, named, code) in zip(jobs, numbers_of(*jobs), MISTAKES, strict=True):
        numbers = found.get("numbers")
        assert numbers and not numbers["agrees"], (config, found)
        assert begins in numbers["begins"]
        (setting,) = numbers["settings"]
        assert named in setting
        assert code in [each.code for each in check(config).diagnostics]


def test_a_large_model_is_cut_and_what_the_cpu_cannot_run_is_listed(tmp_path):
    wide = {"vocab_size": 600_000, "num_hidden_layers": 10, "tie_word_embeddings": False}
    fused = {"recompute_config.recompute": True, f"{MODEL}.apply_rope_fusion": True, f"{MODEL}.hidden_dropout": 0.1}
    hidden = {f"{MODEL}.pad_token_id": 500_000, **WITHOUT_MASK}
    right, wrong = numbers_of(job(tmp_path, "a", "qwen3", fused, **wide), job(tmp_path, "b", "llama", hidden, **wide))
    assert (right["numbers"]["agrees"], right["numbers"]["layers"], right["numbers"]["of_layers"]) == (True, 8, 10)
    assert right["numbers"]["vocabulary_rows"] <= LENGTH
    assert sorted(right["numbers"]["turned_off"]) == sorted(fused)
    assert wrong["numbers"]["agrees"] is False


def test_what_cannot_be_computed_or_shown_is_never_agreed_in_silence(tmp_path):
    jobs = [job(tmp_path, name, "qwen3", {f"{MODEL}.seq_length": 8192}) for name in ("key", "window")]
    edit_config_json(jobs[0][1], attention_multiplier=0.5)
    edit_config_json(jobs[1][1], use_sliding_window=True, sliding_window=4096, max_window_layers=0)
    key, window = numbers_of(*jobs)
    assert "attention_multiplier" in key["unproven"]
    assert "window of 4096" in window["numbers"]["not_shown"][0]


def test_an_operator_that_the_cpu_lacks_is_named(tmp_path):
    config, model = job(tmp_path, "job", "qwen3")
    script = f"""
from tests.cpu import forks
forks.import_mindformers()
from msctx.rehearsal.numbers import operators
del operators._REPLACEMENTS[operators.primitives.RmsNorm]
print(forks.numbers({str(config)!r}, {str(model)!r}))
"""
    assert "the CPU has no operator RmsNorm" in python("-c", script, env=ON_THE_CPU, cwd=tmp_path).stdout


def test_a_token_that_is_only_padding_may_be_hidden(tmp_path):
    added = {"1": "<s>", "2": "</s>", "5": "<pad>", "6": "<|turn|>"}
    settings = {"added_tokens_decoder": {id: {"content": text, "special": True} for id, text in added.items()}}
    settings |= {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": "<|turn|>{{ messages }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    special = special_tokens(tmp_path)
    assert [token for token in range(8) if special.is_only_padding(token)] == [5]
    sample = make_sample([9, 8, 5, 5], special, 5, 32, is_packed=False, seed=0)
    assert (sample.tokens[:2], sample.tokens.index(5), sample.compared) == ([9, 8], LENGTH - 1, LENGTH - 1)
    assert {0, 1, 2, 6} <= set(sample.tokens)
    assert make_sample([9, 5, 8], special, 5, 32, is_packed=False, seed=0).compared == LENGTH  # the data uses it


def test_a_difference_fails_the_rehearsal_and_the_launch_unless_it_is_meant(tmp_path):
    config, _ = job(tmp_path, "job", "qwen3", {f"{MODEL}.rope_theta": 10000})
    proof = msctx("launch", config, "--prove", "--skip-host-checks", cwd=config.parent)
    assert (proof.returncode, "`rope_theta` is 10000" in proof.stderr) == (1, True), output_of(proof)
    assert "begins in the attention of layer 0" in proof.stderr
    assert not (config.parent / "output/job/launch").exists()
    (rank,) = rehearse(config.parent, config, "--build-only", "--ignore", "different-numbers")
    assert (rank["passed"], rank["numbers"]["agrees"]) == (True, False)
