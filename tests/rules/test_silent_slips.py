"""Slips that were written without sight of the rules, each with what MindFormers' trainer does with it."""

import csv
import shutil

import pytest

from msctx import api, check
from tests.cpu.jobs import ON_THE_CPU, move_to_the_cpu
from tests.support import SHARED, msctx, needs_mindformers, needs_shared, output_of, python, rehearse

pytestmark = needs_shared

FOLDERS = ("silent-slips", "feature-slips", "slips")
FAULTS = SHARED / "open-faults/configs"
TRUE_OF_THEIR_BASE = ["labels-shifted-twice"]


def cases_in(folder):
    path = SHARED / folder / "expected.tsv"
    rows = csv.DictReader(path.read_text().splitlines(), delimiter="\t") if path.exists() else ()
    return [pytest.param(SHARED / folder / f"{row['name']}.yaml", row, id=row["name"]) for row in rows]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for tool, *words in (["make_data.py"], ["make_model.py", "hf-weights"], ["make_old_checkpoint.py"]):
        python(SHARED / "tools" / tool, *words, cwd=folder, check=True)
    python(SHARED / "tools/make_corpus.py", "data", cwd=folder, check=True)
    return folder


@pytest.fixture
def folder(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@needs_mindformers
@pytest.mark.parametrize(("path", "case"), cases_in("silent-slips"))
def test_check_agrees_with_the_trainer(path, case, folder):
    report = check(path, world_size=int(case["world_size"]), mindformers="1.9", ignore=TRUE_OF_THEIR_BASE)
    severities = {each.severity for each in report.diagnostics} - {"note"}
    if case["verdict"] == "fails":
        assert "error" in severities
    else:
        assert bool(severities) == (case["verdict"] == "suspect"), report.diagnostics


@pytest.mark.slow
@needs_mindformers
@pytest.mark.parametrize(("path", "case"), [case for folder in FOLDERS for case in cases_in(folder)])
def test_the_trainer_builds_the_fixed_job(path, case, folder):
    ranks = int(case["world_size"])
    options = {"world_size": ranks, "mindformers": "1.9", "ignore": TRUE_OF_THEIR_BASE}
    shutil.copyfile(path, "job.yaml")
    result = api.check("job.yaml", unsafe_fixes=True, **options)
    if result.fixed and result.ok:
        (rank,) = rehearse(folder, "job.yaml", "--build-only", "--world-size", ranks, "--ignore", *TRUE_OF_THEIR_BASE)
        assert rank["passed"], rank["error"]
    else:
        assert all(each.help for report in result.reports for each in report.errors)


@needs_mindformers
@pytest.mark.parametrize(
    ("name", "built"),
    [
        ("lr-in-optimizer-only", "the learning rate is 5e-05"),
        pytest.param("lora-outdented", "the model has no adapter", marks=pytest.mark.slow),
        pytest.param("lora-type-upper-case", "the model has no adapter", marks=pytest.mark.slow),
        pytest.param("clip-norm-without-switch", "are clipped is none", marks=pytest.mark.slow),
        pytest.param("checkpoint-save-steps", "the interval of saves is 1", marks=pytest.mark.slow),
        pytest.param("moe-hf-aux-coef", "the router's loss factor is 0", marks=pytest.mark.slow),
    ],
)
def test_a_rehearsal_finds_the_contradiction_with_no_rule_of_ours(name, built, folder):
    (rank,) = rehearse(folder, SHARED / f"silent-slips/{name}.yaml", "--build-only", "--no-check")
    assert (rank["code"], built in rank["error"]) == ("contradicts-config", True), rank["error"]
    if name == "lr-in-optimizer-only":  # a cosine over 4 steps
        assert rank["training"]["learning_rates"] == [pytest.approx([5e-5, 4.268e-5, 7.322e-6], rel=1e-3)]


@needs_mindformers
@pytest.mark.slow
def test_a_rehearsal_builds_the_evaluation(folder):
    (rank,) = rehearse(folder, SHARED / "silent-slips/eval-empty-split.yaml", "--build-only", "--no-check")
    assert (rank["passed"], "evaluation" in rank["real"]) == (False, True)


@needs_mindformers
@pytest.mark.slow
def test_the_real_trainer_fails_at_an_mcore_models_perplexity(folder):
    job = move_to_the_cpu(shutil.copyfile(SHARED / "silent-slips/eval-perplexity.yaml", folder / "job.yaml"))
    result = msctx("launch", job, "--ignore", "cannot-evaluate", env=ON_THE_CPU, timeout=300)
    assert "PerplexityCell.construct() missing 2 required positional arguments" in output_of(result)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pynative-typos", ["optimizer.weight_decays", "train_dataset.dataloader.handlers"]),
        ("affinity-past-ranks", ["context.affinity_config"]),
        ("as-ckpt", ["load_ckpt_format"]),
        ("as-safetensors", ["load_checkpoint"]),
    ],
)
def test_open_faults(name, keys, monkeypatch):
    monkeypatch.chdir(FAULTS)
    errors = check(f"{name}.yaml").errors
    assert [each.key for each in errors] == keys
    assert not any(each.fix for each in errors if name.startswith("as-"))  # either format would fail


def test_diff_sees_each_of_two_savers():
    result = api.diff(FAULTS / "two-savers-a.yaml", FAULTS / "two-savers-b.yaml").to_dict()
    assert [(each["before"], each["after"]) for each in result["changes"]] == [(500, 5)]
