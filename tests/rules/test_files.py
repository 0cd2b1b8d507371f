"""The files that a job names."""

import json
import os

import pytest

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.rules import check_job
from msctx.rules.topics.examples import CORPUS, LOADER
from tests.rules.files import write_corpus, write_safetensors
from tests.support import MODEL, python, small_job

LOADS = {"load_checkpoint": "weights", "load_ckpt_format": "safetensors", "auto_trans_ckpt": True}
LOADS |= {f"{MODEL}.qkv_concat": True}
SHAPES = {
    "model.embed_tokens.weight": (1024, 512),
    "model.layers.0.self_attn.q_proj.weight": (16 * 128, 512),
    "model.layers.0.self_attn.k_proj.weight": (4 * 128, 512),
    "model.layers.0.mlp.down_proj.weight": (512, 1024),
    "model.layers.1.mlp.down_proj.weight": (512, 1024),
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(*changes, on_its_host=True):
    config = read_config(small_job("dense", *changes))
    report = check_job(make_job(config, on_its_host=on_its_host, uses_every_section=True, mindformers="1.9"))
    return [(each.code, each.severity) for each in report.diagnostics if each.severity != "note"]


def test_a_missing_path_is_an_error_only_on_the_jobs_host():
    assert found(LOADS) == [("missing-path", "error")]
    assert found(LOADS, on_its_host=False) == [("missing-path", "warning")]
    assert found({"load_checkpoint": "obs://bucket/weights"}) == []
    assert found({"pretrained_model_dir": "models/qwen3"}) == [("missing-path", "error")]  # it takes no hub's name


@pytest.mark.parametrize("name", list(SHAPES)[:4])
def test_weights_must_have_the_models_shapes(tmp_path, name):
    write_safetensors(tmp_path / "weights/a.safetensors", SHAPES)
    assert found(LOADS) == []
    write_safetensors(tmp_path / "weights/a.safetensors", SHAPES | {name: (64, 512)})
    assert found(LOADS) == [("weight-shapes", "error")]


def test_weights_that_are_cut_short_or_incomplete(tmp_path):
    file = write_safetensors(tmp_path / "weights/a.safetensors", SHAPES)
    index = tmp_path / "weights/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}))
    assert found(LOADS) == [("checkpoint-files", "error")]
    index.unlink()
    os.truncate(file, file.stat().st_size - 1)
    assert found(LOADS) == [("checkpoint-files", "error")]


def test_resharding_ranks_needs_their_strategy(tmp_path):
    for rank in range(2):
        write_safetensors(tmp_path / f"weights/rank_{rank}/a.safetensors", {"adam_m.w": (2,)})
    assert found(LOADS, {"resume_training": True}) == [("checkpoint-ranks", "error")]
    (tmp_path / "kept").mkdir()
    assert found(LOADS, {"resume_training": True, "src_strategy_path_or_dir": "kept"}) == []


def test_published_weights_cannot_be_resumed(tmp_path):
    write_safetensors(tmp_path / "weights/a.safetensors", SHAPES)
    assert found(LOADS, {"resume_training": True}) == [("nothing-to-resume", "warning")]


@pytest.mark.parametrize("ending", ["idx", "bin"])
def test_a_corpus_that_was_cut_short(tmp_path, ending):
    write_corpus(tmp_path / "corpus")
    assert found(CORPUS) == []
    os.truncate(tmp_path / f"corpus.{ending}", (tmp_path / f"corpus.{ending}").stat().st_size - 1)
    assert found(CORPUS) == [("data-format", "error")]


def test_a_real_mindrecord_passes_until_its_index_is_lost(tmp_path):
    writes = "w = m.FileWriter('a.mindrecord'); w.add_schema({'x': {'type': 'int32'}}); w.write_raw_data([{'x': 1}])"
    python("-c", f"import mindspore.mindrecord as m; {writes}; w.commit()", check=True)
    loader = {LOADER: {"type": "MindDataset", "dataset_dir": str(tmp_path)}}
    assert found(loader) == []
    (tmp_path / "a.mindrecord.db").unlink()
    assert found(loader) == [("data-format", "error")]


def test_json_data_must_be_json(tmp_path):
    loader = {LOADER: {"type": "HFDataLoader", "path": "json", "data_files": "a.json"}}
    (tmp_path / "a.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert found(loader) == [("data-format", "error")]
    (tmp_path / "a.json").write_text('[{"text": ""}]')
    assert found(loader) == []


def test_a_pynative_file_is_told_to_load_no_optimizer(tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").write_text("{}")
    config = read_config(small_job("pynative", {"checkpoint.load_path": "hf"}))
    assert [each.fix for each in check_job(make_job(config)).diagnostics] == [{"checkpoint.no_load_optim": True}]
