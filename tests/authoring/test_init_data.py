"""`init --data` prepares the data, and takes the length of the job from it. `check` holds the job to that file."""

import json
import shlex

import pytest
import yaml

from msctx import api, check
from msctx.diagnostics import MsctxError, UsageError
from tests.authoring.folders import QWEN3_32B, write_folder, write_sparse_weights
from tests.authoring.test_init import command
from tests.huggingface.chats import PLAIN_CHATML, add_tokenizer, many_chats, write_records
from tests.rules.files import write_corpus
from tests.support import MODEL

pytest.importorskip("transformers")

LOADER = "train_dataset.data_loader"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "chats.jsonl", many_chats(600))
    folder = add_tokenizer(write_folder(tmp_path, "qwen3", max_position_embeddings=32768))
    write_sparse_weights(folder, 1)
    return folder


def init(model, **options):
    usual = {"task": "lora", "world_size": 2, "output": "job.yaml", "data": "chats.jsonl", "mindformers": "1.9"}
    result = api.init(model, **usual | options, force=True)
    with open(result.output) as file:
        return result, yaml.safe_load(file)


def errors(**changes):
    return check("job.yaml", overrides=changes.get("set"), mindformers="1.9").errors


def test_the_steps_and_the_saves_follow_the_data(model):
    result, tree = init(model, epochs=3, overrides={"lr_schedule.learning_rate": 0.0003})
    batch = result.best.job.global_batch
    assert (result.data.samples, result.diagnostics) == (600, ())
    assert result.data.padding < 0.03
    assert 24 <= batch * 600 / result.data.rows <= 48  # samples in a step
    assert result.steps == 3 * (result.data.rows // batch) >= 30
    assert 4 <= result.steps / tree["callbacks"][-1]["save_checkpoint_steps"] <= 5
    assert (tree["runner_config"]["epochs"], tree["lr_schedule"]["learning_rate"]) == (3, 0.0003)
    assert tree["model"]["model_config"]["seq_length"] == result.data.seq_length
    with pytest.raises(UsageError, match="--seq-length"):
        init(model, overrides={f"{MODEL}.seq_length": 512})


def test_a_prepared_file_is_taken_as_it_is(model, tmp_path):
    for pack, columns in ((True, 5), (False, 2)):
        api.prepare(model, "chats.jsonl", output="a [1].parquet", seq_length=768, pack=pack)
        result, tree = init(model, data="a [1].parquet")
        assert (result.data, result.diagnostics, tree["model"]["model_config"]["seq_length"]) == (None, (), 768)
        assert len(tree["train_dataset"]["input_columns"]) == columns
    assert not (tmp_path / "job.data.parquet").exists()


def test_too_little_data_or_no_layout_writes_nothing(model, tmp_path):
    with pytest.raises(MsctxError, match="one step takes 4096"):
        init(model, global_batch=4096)
    with pytest.raises(MsctxError):
        init(model, overrides={"context.max_device_memory": "0.01GB"})
    assert list(tmp_path.glob("job*")) == []


def test_without_the_tokenizer_it_prints_the_command_that_prepares_the_data(model):
    tokenizer = (model / "tokenizer.json").rename("tokenizer.json")
    result, _ = init(model, seq_length=512, global_batch=4, drop="note")
    assert [each.code for each in result.diagnostics] == ["missing-path"]
    tokenizer.rename(model / "tokenizer.json")
    assert command(*shlex.split(result.next[0])[1:]).exit_code == 0
    assert check("job.yaml", mindformers="1.9").diagnostics == ()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{MODEL}.seq_length": 4096}, "has rows of 2048 tokens"),
        ({f"{LOADER}.create_attention_mask": False}, "would attend to one another"),
        ({f"{LOADER}.compressed_eod_mask_length": 4}, "its padding needs an entry too"),
        ({f"{LOADER}.handler": [{"type": "PackingHandler", "seq_length": 2048}]}, "holds whole rows already"),
        ({"runner_config.batch_size": 64}, "and one step takes"),
    ],
)
def test_a_job_that_reads_the_file_wrongly_is_refused(model, changes, message):
    init(model, seq_length=2048)
    assert any(each.code == "prepared-data" and message in each.message for each in errors(set=changes))


def test_another_tokenizer_or_template_is_refused_but_not_the_same_one_saved_again(model):
    init(model)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(tokenizer, sort_keys=True))
    assert errors() == ()
    (model / "chat_template.jinja").write_text(PLAIN_CHATML.replace("\n", " "))
    assert ["another chat template" in each.message for each in errors()] == [True]
    add_tokenizer(model, kind="qwen")
    assert ["another tokenizer" in each.message for each in errors()] == [True]


def test_a_file_that_was_cut_short_is_refused(model, tmp_path):
    init(model)
    file = tmp_path / "job.data.parquet"
    file.write_bytes(file.read_bytes()[:-100])
    assert [each.code for each in errors()] == ["data-format"]


def test_pre_training_follows_its_corpus_and_says_that_it_starts_from_nothing(model, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", documents=100, tokens=600)
    result, tree = init(model, task="pretrain", data=f"{corpus}.bin", seq_length=100, global_batch=8, epochs=2)
    assert (result.steps, tree["train_dataset"]["data_loader"]["sizes"][0]) == (2 * 599 // 8, 1192)
    assert "starts from random weights" in result.choices[0]


def test_optimizer_swap_is_said_and_sized(tmp_path):
    folder = write_folder(tmp_path, "qwen3", **QWEN3_32B)
    result = api.init(folder, task="finetune", world_size=16, output=tmp_path / "job.yaml", mindformers="1.9")
    (said,) = [each for each in result.choices if "optimizer.swap" in each]
    assert "about 131 GB of each host's memory" in said  # 8 bytes for each of 32.8e9 parameters, on two hosts


def test_a_legacy_prediction_stops_at_each_of_the_models_end_tokens(tmp_path):
    folder = write_folder(tmp_path, "llama")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    api.init(folder, task="predict", world_size=1, output=tmp_path / "job.yaml")
    assert yaml.safe_load((tmp_path / "job.yaml").read_text())["model"]["model_config"]["eos_token_id"] == [2, 9]
