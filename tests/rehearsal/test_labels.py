"""What MindFormers' real loaders give the model, and what `check` and a rehearsal say of it."""

import json
import shutil

import numpy as np
import pytest

from msctx import api, check
from msctx.config import read_config
from msctx.config.tree import nested
from tests.cpu.jobs import write_model
from tests.huggingface.chats import add_tokenizer, many_chats, samples_in, write_records
from tests.support import MODEL, SHARED, needs_mindformers, needs_shared, python, rehearse, without_none, write_yaml

pytestmark = needs_mindformers

LOADER = "train_dataset.data_loader"
ALPACA = {"type": "AlpacaInstructDataHandler", "seq_length": 512, "tokenizer": {"padding_side": "right"}}
BATCHES = """
import sys, numpy
from mindformers import MindFormerConfig, build_context
from mindformers.dataset import build_dataset, check_dataset_config
config = MindFormerConfig(sys.argv[1], use_parallel=False)
config.context.device_target, config.parallel_config.data_parallel = "CPU", 1
build_context(config)
config.runner_config.batch_size = 2
check_dataset_config(config)
batches = list(build_dataset(config.train_dataset_task).create_dict_iterator(output_numpy=True, num_epochs=1))
numpy.savez("batches.npz", **{name: [batch[name] for batch in batches] for name in batches[0]})
"""


@pytest.fixture
def folder(tmp_path):
    model = add_tokenizer(write_model(tmp_path, vocab_size=320))
    data = write_records(tmp_path / "chats.jsonl", many_chats(200))
    options = {"task": "lora", "world_size": 1, "global_batch": 2, "seq_length": 2048}
    api.init(model, data=data, output=tmp_path / "job.yaml", **options)
    return tmp_path


def with_handlers(folder, *handlers, changes=()):
    """The job, as MindFormers' own recipes read data. One answer in four is too long."""
    answers = ["a card", "the host runs", "small loss", "step " * 600]
    (folder / "alpaca.json").write_text(json.dumps([{"instruction": "a", "output": each} for each in answers * 8]))
    loader = {"type": "HFDataLoader", "path": "json", "data_files": str(folder / "alpaca.json"), "split": "train"}
    tree = read_config(folder / "job.yaml").to_dict()
    tree["train_dataset"]["data_loader"] = loader | {"handler": list(handlers)}
    own = {f"train_dataset.{key}": ["input_ids", "labels"] for key in ("input_columns", "construct_args_key")}
    own |= {f"{MODEL}.seq_length": 512, "parallel.dataset_strategy": [[1, 1]] * 2}
    return write_yaml(folder / "theirs.yaml", without_none(nested(own | dict(changes), onto=tree)))


def test_the_real_loader_gives_each_prepared_sample_alone(folder):
    assert python("-c", BATCHES, "job.yaml", cwd=folder).returncode == 0
    batches = np.load(folder / "batches.npz")
    found = []
    for tokens, labels, positions, ends in zip(
        *(batches[name] for name in ("input_ids", "labels", "position_ids", "actual_seq_len")), strict=True
    ):
        assert ends[-1, -1] == tokens.size  # counted through the whole batch, which `sample-ends` is about
        cuts = np.unique(ends)[:-1]
        assert np.flatnonzero(positions.ravel() == 0).tolist() == [0, *cuts]
        parts = zip(np.split(tokens.ravel(), cuts), np.split(labels.ravel(), cuts), strict=True)
        found += [(part.tolist(), own.tolist()) for part, own in parts if (own != -100).any()]
    written = samples_in(folder / "job.data.parquet")
    assert len(found) > 180  # an odd row fills no batch
    assert all(sample in written for sample in found)


def test_the_alpaca_handler_never_teaches_the_end_token(folder):
    job = with_handlers(folder, ALPACA)
    (error,) = check(job).errors
    assert (error.code, "msctx prepare" in error.help) == ("never-stops", True)
    (rank,) = rehearse(folder, job, "--build-only", "--no-check")
    data = rank["data"]
    assert (rank["passed"], rank["code"], data["learns_to_stop"], data["end_tokens"]) == (
        False,
        "never-stops",
        False,
        [0],
    )
    assert (data["cut"], 0.1 < data["padding"] < 0.6) == (0.25, True)
    assert "a card</s>]]" in data["sample"]


@pytest.mark.slow
def test_tokens_past_the_vocabulary_fail(folder):
    job = with_handlers(folder, ALPACA)
    shutil.rmtree(folder / "qwen3")
    add_tokenizer(write_model(folder, vocab_size=4))
    (rank,) = rehearse(folder, job, "--build-only", "--no-check")
    assert "past a vocabulary of 4" in rank["error"]


@pytest.mark.slow
def test_samples_that_are_cut_before_their_answer_fail(folder):
    job = with_handlers(folder, ALPACA)
    (folder / "alpaca.json").write_text(json.dumps([{"instruction": "step " * 600, "output": "a card"}] * 32))
    (rank,) = rehearse(folder, job, "--build-only", "--no-check")
    assert "no token" in rank["error"]


def test_packing_after_the_alpaca_handler_shifts_twice(folder):
    packing = {"type": "PackingHandler", "seq_length": 512, "pack_strategy": "pack"}
    masked = {f"{LOADER}.create_attention_mask": True, "parallel.dataset_strategy": None}
    masked |= {"train_dataset.input_columns": None, "train_dataset.construct_args_key": None}
    job = with_handlers(folder, ALPACA | {"padding": False}, packing, changes=masked)
    assert "labels-shifted-twice" in [each.code for each in check(job).errors]
    (rank,) = rehearse(folder, job, "--build-only", "--no-check")
    assert (rank["passed"], rank["code"]) == (False, "labels-shifted-twice")


SHIFT_TWICE = (
    "deepseek3/finetune_deepseek3_12b_16p_pp16.yaml",
    "deepseek3/finetune_deepseek3_671b.yaml",
    "general/llm_finetune_dense_template.yaml",
    "general/llm_finetune_moe_template.yaml",
    "qwen3/finetune_qwen3.yaml",
)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", SHIFT_TWICE)
def test_huaweis_fine_tuning_data_has_both_faults(folder, name):
    with_handlers(folder)
    theirs = SHARED / "mindformers-configs/r1.9.0/configs" / name
    tree = read_config(folder / "job.yaml").to_dict() | {
        "train_dataset": read_config(theirs).to_dict()["train_dataset"]
    }
    tree["train_dataset"]["data_loader"] |= {"path": "json", "data_files": str(folder / "alpaca.json")}
    tree["train_dataset"]["num_parallel_workers"] = 1
    for handler in tree["train_dataset"]["data_loader"]["handler"]:
        if handler["type"] == "take":
            handler["n"] = 32
    job = write_yaml(
        folder / "theirs.yaml",
        without_none(nested({f"{MODEL}.seq_length": 4096, "parallel.dataset_strategy": None}, onto=tree)),
    )
    assert {each.code for each in check(job).errors} == {"never-stops", "labels-shifted-twice"}
    (rank,) = rehearse(folder, job, "--build-only", "--no-check")
    data = rank["data"]
    assert data["labels_two_ahead"] > 0.9 * data["counted_tokens"]
    assert rank["passed"] is False
