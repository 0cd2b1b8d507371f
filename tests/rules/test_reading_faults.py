"""A value that is present but unusable is an error at its line, and the last line never claims too much."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import msctx
from msctx.rules.topics import examples as keys
from tests.cli.test_cli import EIGHT, as_json, invoke
from tests.support import MODEL, small_job, write_yaml

SIZES = ["num_layers", "num_hidden_layers", "n_layer", "hidden_size", "n_embd", "embedding_size", "seq_length"]
SIZES += ["num_heads", "num_attention_heads", "n_head", "vocab_size", "padded_vocab_size", "intermediate_size"]
SIZES += ["n_kv_heads", "num_key_value_heads", "num_query_groups", "multi_query_group_num", "ffn_hidden_size"]
sizes = st.sampled_from(SIZES)


@given(sizes, st.sampled_from(["4096,", "4k", -36, 2.5, True, "", 2**40]))
def test_an_unusable_size_is_an_error_at_its_line(tmp_path_factory, name, value):
    path = write_yaml(tmp_path_factory.getbasetemp() / "size.yaml", {"model": {"model_config": {name: value}}})
    assert [(error.code, error.key, error.line) for error in msctx.check(path).errors] == [
        ("bad-value", f"{MODEL}.{name}", 3)
    ]


def test_limits_are_named():
    assert "from 1 to 10,000" in msctx.check(small_job("dense", {keys.LAYERS: 10_004})).errors[0].help
    flags = ("--set", f"{keys.DP}=65536", "--set", f"{keys.MP}=65536")
    assert "the limit is 1,048,576" in invoke("show", EIGHT, *flags, status=1).stderr


def test_a_broken_config_json_is_named_with_its_place(tmp_path):
    (tmp_path / "config.json").write_text('{\n  "model_type": "qwen3",}')
    (error,) = msctx.check({"pretrained_model_dir": str(tmp_path)}).errors
    assert (error.code, error.origin.path, error.line) == ("syntax", str(tmp_path / "config.json"), 2)


@pytest.mark.parametrize("command", ["check", "show", "estimate", "search"])
def test_an_ignored_misspelling_is_ignored_by_every_command(command):
    words = (command, EIGHT, "--set", "parallel.gradient_mean=true")
    assert "unknown-key" in invoke(*words, status=1).output
    invoke(*words, "--ignore", "unknown-key")


def test_a_fix_names_the_key_that_is_wrong_and_has_its_type():
    loaders = f"{keys.LOADER}.config.seq_length"
    changes = {keys.DP: 4, keys.MP: 2, keys.SEQUENCE_PARALLEL: True, f"{MODEL}.seq_length": None, loaders: 4095}
    assert msctx.check(small_job("dense", keys.CORPUS, changes)).errors[0].fix == {loaders: 4096}
    assert msctx.check({"use_parallel": "flase"}).errors[0].fix["use_parallel"] is False


def test_a_stray_section_switches_no_rule_off():
    job = small_job("pynative", {keys.MP: 2, "training.global_batch_size": 12})
    assert [each.code for each in msctx.check(job, world_size=8).diagnostics] == ["pynative-batch", "unread-key"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({**keys.PYNATIVE_EXPERTS, "parallelism.expert_parallel": 16}, "expert-degree"),
        (
            {"parallelism": {"tensor_parallel": 4, "sequence_parallel": True}, "model.num_attention_heads": 6},
            "heads-per-rank",
        ),
        (
            {
                "parallelism": {"context_parallel": 4, "context_parallel_method": "ulysses"},
                "model.use_attn_mask_compression": True,
                "model.seq_length": 2048,
                "train_dataset.dataloader.config.seq_length": 2048,
                "model.num_attention_heads": 6,
            },
            "ulysses-heads",
        ),
    ],
)
def test_rules_of_both_trainers_have_one_code_and_stored_configs_ignore_them_as_before(changes, code):
    job = small_job("pynative", changes)
    assert [each.code for each in msctx.check(job, world_size=8).diagnostics] == [code]
    assert msctx.check(job, world_size=8, ignore=[code]).diagnostics == ()
    stored = {"msctx.ignore": ["pynative-heads", "pynative-expert-degree"]}
    assert msctx.check(job, world_size=8, overrides=stored).diagnostics == ()
    assert code in invoke("explain", code).stdout


@pytest.mark.parametrize(
    "policy",
    [{"networks": {"vae": {"stat": "zero3"}}}, {"networks": {"vae": {"degree": 2}}}, {"networks": 1}, {"up": "colum"},
     {"up": {"style": "row", "split": True}}],
)  # fmt: skip
def test_a_policy_is_checked(policy):
    assert [error.code for error in msctx.check({"msctx": {"sharding": policy}}).errors] == ["sharding-policy"]


def test_the_device_note_is_explained_and_ignored_like_a_rule():
    words = ("show", EIGHT, "--set", "context.device_id=3")
    assert "device-id" in [note["code"] for note in as_json(*words)["notes"]]
    assert "device-id" not in invoke(*words, "--ignore", "device-id").output
    assert "warning" in invoke("explain", "device-id").stdout


def test_mcore_has_mindformers_default_sequence_length():
    assert as_json("estimate", EIGHT, "--set", f"{MODEL}.seq_length=null") == as_json("estimate", EIGHT)


def test_advice_for_too_many_stages_passes():
    job = small_job("dense", {keys.DP: 1, keys.PP: 8, keys.LAYERS: 4, keys.DATASET_STRATEGY: [[1, 1]] * 4})
    (error,) = msctx.check(job, world_size=8).errors
    assert msctx.check(job, overrides=error.fix, world_size=8).ok


@pytest.mark.parametrize(
    ("tree", "ending"),
    [
        ({"actor": {"use_parallel": True}}, "1 warning, no known key in 1 file"),
        (small_job("dense", {keys.LAYERS: None, "pretrained_model_dir": "org/model"}), "not checked"),
    ],
)
def test_the_last_line_says_what_was_not_checked(tmp_path, tree, ending):
    assert invoke("check", write_yaml(tmp_path / "job.yaml", tree)).stdout.endswith(f"{ending}\n")
