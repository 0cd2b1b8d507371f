"""Configs that were written without sight of the rules, with the verdict of MindFormers' trainer on each."""

import csv

import pytest

from msctx import check
from tests.support import SHARED, needs_mindformers, needs_shared, python, rehearse

pytestmark = needs_shared
FOLDER = SHARED / "feature-slips"
CASES = list(csv.DictReader((FOLDER / "expected.tsv").open(), delimiter="\t")) if FOLDER.is_dir() else []
FAILS_IN_THE_COMPILE = ("fp16-dynamic-scale",)
FAILS_ON_ITS_EVIDENCE = ("hf-architectures-mismatch",)
SHIFTS_ITS_LABELS_TWICE = ("hf-base",)  # its verdict says only that the trainer runs
FAILS_IN_A_LATER_BATCH = ("hf-streaming",)  # its verdict is of the first; see the last test here


@pytest.fixture
def case(request, tmp_path, monkeypatch):
    python(SHARED / "tools/make_data.py", cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"], indirect=True)
def test_check_agrees_with_the_trainer(case):
    """The verdicts say whether the trainer runs, and not whether its labels are right."""
    path = FOLDER / f"{case['name']}.yaml"
    report = check(path, world_size=int(case["world_size"]), mindformers="1.9", ignore=["labels-shifted-twice"])
    if case["verdict"] == "suspect":
        assert [each for each in report.diagnostics if each.severity != "note"] != []
    else:
        assert report.ok == (case["verdict"] == "passes"), report.diagnostics


@pytest.mark.slow
@needs_mindformers
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"], indirect=True)
def test_building_finds_it_with_no_rule_of_ours(case, tmp_path):
    (rank,) = rehearse(tmp_path, FOLDER / f"{case['name']}.yaml", "--build-only", "--no-check", "--world-size", 8)
    fails = case["verdict"] == "fails" and case["name"] not in FAILS_IN_THE_COMPILE
    if case["name"] in FAILS_IN_A_LATER_BATCH:
        assert "generator raised StopIteration" in rank["error"]
    elif case["name"] in SHIFTS_ITS_LABELS_TWICE:
        assert "the labels are shifted twice" in rank["error"]
    elif case["name"] != "hf-llama3-rope":
        assert rank["passed"] == (not fails and case["name"] not in FAILS_ON_ITS_EVIDENCE), rank


PACK_A_STREAM = """
import datasets
from mindformers.dataset.dataloader.hf_dataloader import HFIterableDataset, HFStreamingConfig
samples = [{"input_ids": [number] * 2, "labels": [number] * 2} for number in range(1, 8)]
packing = [{"type": "PackingHandler", "seq_length": 4}]
config = HFStreamingConfig(load={}, process=packing, streaming=True, size=3, dataset_state_dir="state")
stream = HFIterableDataset(config, datasets.Dataset.from_list(samples).to_iterable_dataset(), None, None)
print("packed", stream[0][0].tolist())
stream[1]
"""


@pytest.mark.slow
@needs_mindformers
def test_mindformers_alone_skips_samples_of_a_packed_stream_and_fails_at_its_end(tmp_path):
    result = python("-c", PACK_A_STREAM, cwd=tmp_path)
    assert "packed [1, 1, 3, 3]" in result.stdout, result.stderr
    assert "StopIteration" in result.stderr
