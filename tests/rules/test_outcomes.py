"""Jobs that run, and train the wrong thing; and verdicts that were wrong."""

import json

import pytest
import yaml
from click.testing import CliRunner

import msctx
from msctx import MsctxError, api
from msctx.cli import main
from msctx.dialects import make_job
from msctx.job.config_json import in_older_form
from msctx.rehearsal.quick import cut
from msctx.rules import check_job
from msctx.rules.topics import examples as keys
from tests.authoring.folders import write_folder
from tests.rules.files import write_safetensors
from tests.support import MODEL, small_job, write_yaml

HANDLED = {f"{keys.LOADER}.type": "HFDataLoader", f"{keys.LOADER}.path": "json"}
CAUSAL = {"train_dataset_task.type": "CausalLanguageModelDataset", "train_dataset.drop_remainder": True}
RESUMES = {**keys.RESHARDS, "auto_trans_ckpt": False, "resume_training": True, "load_checkpoint": "output/checkpoint"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(*changes, kind="dense", mindformers="1.9"):
    report = msctx.check(small_job(kind, *changes), mindformers=mindformers)
    return {each.code: each for each in report.diagnostics if each.severity != "note"}


def save_eight_ranks(folder):
    for rank in range(8):
        write_safetensors(folder / f"output/checkpoint/rank_{rank}/a_rank_{rank}-1_1.safetensors", {"adam_m.w": (2,)})
    (folder / "output/strategy").mkdir()


def test_resuming_alone_is_offered_the_saved_checkpoint(tmp_path):
    save_eight_ranks(tmp_path)
    assert found({"resume_training": True})["nothing-to-resume"].fix == {"load_checkpoint": "./output/checkpoint"}
    assert found(RESUMES) == {}
    assert found(RESUMES, {"auto_trans_ckpt": True})["checkpoint-wiped"].severity == "error"


def test_a_new_layout_of_a_job_that_resumes_is_resharded_or_refused(tmp_path):
    save_eight_ranks(tmp_path)
    path = write_yaml(tmp_path / "job.yaml", small_job("dense", RESUMES))
    with pytest.raises(MsctxError, match="copy it out of"):
        api.search(path, world_size=4, write="new.yaml")
    assert not (tmp_path / "new.yaml").exists()
    (tmp_path / "kept").mkdir()
    api.search(path, world_size=4, write="new.yaml", overrides={"src_strategy_path_or_dir": "kept"})
    assert yaml.safe_load((tmp_path / "new.yaml").read_text())["auto_trans_ckpt"] is True
    assert msctx.check("new.yaml", mindformers="1.9").ok


@pytest.mark.parametrize("transformers", [4, 5])
def test_a_legacy_model_must_be_given_its_folders_rope(tmp_path, transformers):
    folder = write_folder(tmp_path, "llama", transformers)
    write_safetensors(folder / "model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    loads = {
        **keys.RESHARDS,
        "load_checkpoint": str(folder),
        f"{MODEL}.pad_token_id": -1,
        f"{MODEL}.rms_norm_eps": 2e-6,
    }
    errors = msctx.check(small_job("legacy", loads), mindformers="1.9").errors
    assert [(each.code, each.fix) for each in errors] == [
        ("setting-lost", {f"{MODEL}.theta": 5e5}),
        ("setting-lost", {}),
    ]
    stated = {f"{MODEL}.theta": 5e5, f"{MODEL}.extend_method": "LLAMA3"}
    stated |= {f"{MODEL}.num_heads": 8, f"{MODEL}.num_layers": 2}
    stated[f"{MODEL}.scaling_factor"] = in_older_form(json.loads((folder / "config.json").read_text()))["rope_scaling"]
    assert found(loads, stated, kind="legacy") == {}


def test_qwen2s_biases_and_a_folder_without_weights(tmp_path):
    predicts = {
        "run_mode": "predict",
        "use_legacy": False,
        "pretrained_model_dir": str(write_folder(tmp_path, "qwen2")),
    }
    assert [each.fix for each in msctx.check(predicts).errors] == [{f"{MODEL}.add_qkv_bias": True}]
    empty = {"run_mode": "finetune", "pretrained_model_dir": str(write_folder(tmp_path, "qwen3"))}
    assert "nothing-to-finetune" in found(empty)


def test_hugging_faces_weights_cannot_train_deepseek(tmp_path):
    write_safetensors(tmp_path / "weights/model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    error = found(keys.RESHARDS, {"load_checkpoint": "weights"}, kind="latent")["weights-need-concat"]
    assert (error.severity, "cannot load Hugging Face's weights" in error.message) == ("error", True)


@pytest.mark.parametrize(
    ("kind", "changes", "codes"),
    [
        ("dense", {keys.HANDLERS: [keys.ALPACA]}, []),
        ("dense", {keys.HANDLERS: [keys.ALPACA], f"{MODEL}.seq_length": None}, ["sequence-lengths"]),
        ("dense", {keys.HANDLERS: [keys.PACKING | {"seq_length": 1024}]}, ["sequence-lengths"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA], "train_dataset.input_columns": ["loss_mask"]}, ["data-columns"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA], f"{keys.LOADER}.load_func": "load"}, ["data-handlers"]),
        ("dense", {keys.HANDLERS: [keys.PACKING | {"pack_strategy": "packs"}]}, ["data-handlers"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA, {"type": "take"}]}, ["dataset-incomplete"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA, {"type": "tkae", "n": 8}]}, ["data-handlers"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA, {"type": "map", "seq_length": 256}]}, ["data-handlers"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA, {"type": "shuffle", "seed": 1}]}, []),
        ("dense", {keys.HANDLERS: [keys.ALPACA], f"{keys.LOADER}.create_attention_mask": True}, ["data-handlers"]),
        ("dense", {f"{keys.LOADER}.create_attention_mask": True}, []),  # the samples may have been packed before
        ("dense", {keys.HANDLERS: [keys.ALPACA], **CAUSAL}, ["data-columns"]),
        ("dense", {keys.HANDLERS: [keys.ALPACA], **CAUSAL, "train_dataset.input_columns": ["input_ids", "labels"]}, []),
        ("dense", {keys.HANDLERS: [keys.ALPACA], f"{MODEL}.window_size": True}, ["wrong-value"]),
        ("legacy", {keys.HANDLERS: [keys.ALPACA]}, ["sequence-lengths"]),
        ("legacy", {keys.HANDLERS: [keys.ALPACA | {"seq_length": 255}]}, []),
        ("legacy", {keys.HANDLERS: [keys.ALPACA], f"{MODEL}.input_sliced_sig": False}, ["labels-shifted-twice"]),
    ],
)
def test_hugging_faces_handlers_against_the_model(kind, changes, codes, tmp_path):
    folder = {"pretrained_model_dir": str(write_folder(tmp_path, "qwen3"))} if kind == "dense" else {}
    assert list(found(HANDLED, folder, changes, kind=kind)) == codes


def test_a_files_ending_is_not_its_format(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}')
    error = found(HANDLED, {f"{keys.LOADER}.path": "jsonl", f"{keys.LOADER}.data_files": "data.jsonl"})["data-handlers"]
    assert error.fix == {f"{keys.LOADER}.path": "json"}


def test_the_length_belongs_to_the_handlers(tmp_path):
    (tmp_path / "data.json").write_text('{"text": "a"}')
    error = found(HANDLED, {f"{keys.LOADER}.seq_length": 256, f"{keys.LOADER}.data_files": "data.json"})[
        "data-handlers"
    ]
    assert error.key == f"{keys.LOADER}.seq_length"


def test_a_mindrecord_folder_of_shards_and_its_columns(tmp_path):
    from mindspore.mindrecord import FileWriter

    (tmp_path / "data").mkdir()
    writer = FileWriter(str(tmp_path / "data/wiki.mindrecord"), shard_num=2)
    writer.add_schema({"input_ids": {"type": "int32"}})
    writer.write_raw_data([{"input_ids": 1}] * 4)
    writer.commit()
    loader = {keys.LOADER: {"type": "MindDataset", "dataset_dir": "data"}}
    assert found(loader, {"train_dataset.input_columns": ["input_ids"]}) == {}
    assert list(found(loader, {"train_dataset.input_columns": ["input_ids", "labels"]})) == ["data-columns"]


@pytest.mark.parametrize(
    ("changes", "release", "code", "text"),
    [
        ({"callbacks": {"type": "MFLossMonitor"}}, "1.9", "section-form", "must be a list"),
        ({"generation": {"max_length": 8}}, "1.9", "unread-key", "generation_config"),
        ({"parallel_config.micro_batch_interleave_num": 1}, "1.9", "unknown-key", "at the top level"),
        ({keys.OFFSET: [0, 0, 0, 0]}, "1.7", "layers-per-stage", "only one"),
        ({f"{MODEL}.colour": 1}, "1.7", "model-key", "error"),
        ({f"{MODEL}.n_group": None, f"{MODEL}.topk_group": None}, "latent", "router-groups", "4 of 8 groups"),
    ],
)
def test_mistakes_that_passed(changes, release, code, text):
    if release == "latent":
        assert text in str(found(changes, {f"{MODEL}.num_experts_per_tok": 2}, kind="latent")[code])
    else:
        assert text in str(found(changes, mindformers=release)[code])


def test_a_withdrawn_class_never_makes_an_mcore_file_an_old_one():
    job = make_job(
        msctx.load_config(small_job("dense", {"optimizer.type": "FP32StateAdamWeightDecay"})), uses_every_section=True
    )
    report = check_job(job)
    assert (report.mindformers, [(each.code, each.key) for each in report.errors]) == (
        "1.9",
        [("unknown-class", "optimizer.type")],
    )


def test_a_list_of_expert_layers_can_be_cut():
    changes = {keys.LAYERS: 4, f"{MODEL}.moe_layer_freq": [0, 0, 1, 1], f"{MODEL}.first_k_dense_replace": 0}
    values, _ = cut(make_job(msctx.load_config(small_job("latent", changes))))
    assert values[f"{MODEL}.moe_layer_freq"] == [0, 1]


def test_odd_text_stays_valid_json_and_plain_text(tmp_path):
    path = write_yaml(
        tmp_path / "job.yaml", small_job("dense", {"optimizer.tpye": float("nan"), "optimizer.type": None})
    )
    output = CliRunner().invoke(main, ["check", str(path), "--format", "json"]).stdout
    assert json.loads(output, parse_constant=pytest.fail)["files"][0]["diagnostics"]
    output = CliRunner().invoke(main, ["search", str(write_yaml(path, small_job())), "--write", "a\x1b[2J\n::b.yaml"])
    assert (output.exit_code, "a\ufffd[2J\ufffd::b.yaml" in output.stdout) == (0, True)
