"""The sections that only the trainer reads: classes, values, releases, and the user's own code."""

import csv
import json
import re

import jsonschema
import pytest
import yaml

import msctx
from msctx.config import read_config
from msctx.config.json_schema import json_schema
from msctx.dialects import make_job
from msctx.rules import check_job, whole_job
from msctx.rules.fixing import apply_fixes
from msctx.rules.topics.examples import CORPUS
from tests.rehearsal.test_labels import SHIFT_TWICE
from tests.support import MODEL, SHARED, needs_shared, python, small_job, write_yaml
from tests.support import msctx as command

SLIPS = SHARED / "slips"
OWN_OPTIMIZER = """
raise SystemExit("this file must never run")
@MindFormerRegister.register(MindFormerModuleType.OPTIMIZER)
class AdamV:
    def __init__(self, params, learning_rate, gain, damping=0.1): ...
"""


def found(report):
    return [(each.code, each.severity) for each in report.diagnostics if each.severity != "note"]


def check(*changes, **facts):
    return msctx.check(small_job("dense", *changes), **{"mindformers": "1.9", **facts})


def slips():
    return list(csv.DictReader((SLIPS / "expected.tsv").open(), delimiter="\t")) if SLIPS.is_dir() else []


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slips")
    python(SHARED / "tools/make_corpus.py", folder / "data", check=True)
    return folder


@pytest.mark.parametrize("case", slips(), ids=lambda case: case["name"])
def test_the_trainers_verdict_on_each_slip(case, corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    config = read_config(SLIPS / f"{case['name']}.yaml")
    job = make_job(config, int(case["world_size"]), on_its_host=True, uses_every_section=True, mindformers="1.9")
    severities = {severity for _, severity in found(check_job(job))}
    assert {"fails": "error" in severities, "passes": "error" not in severities, "suspect": severities}[case["verdict"]]


def test_an_exponent_without_a_point_is_text(tmp_path):
    path = write_yaml(tmp_path / "job.yaml", small_job())
    path.write_text(path.read_text().replace("0.0001", "1e-5"))
    (error,) = msctx.check(path).errors
    assert (error.fix, error.applicability) == ({"lr_schedule.learning_rate": 1e-5}, "safe")


def test_a_dropped_class_is_named_with_its_successor():
    old = {"optimizer.type": "FP32StateAdamWeightDecay"}
    (error,) = check(old).errors
    assert error.fix["optimizer.type"] == "AdamW"
    assert msctx.check(small_job("legacy", old), mindformers="1.3").ok


def test_without_a_release_the_file_is_judged_by_those_it_suits():
    config = read_config(small_job("legacy", {"optimizer.type": "FP32StateAdamWeightDecay"}))
    report = check_job(make_job(config, uses_every_section=True))
    assert report.ok
    assert report.suited.startswith("1.0 to ")


@pytest.mark.parametrize(("name", "severity"), [("AdamV", "error"), ("Sophia", "warning")])
def test_an_unknown_name_is_an_error_only_as_a_near_miss(name, severity):
    assert found(check({"optimizer.type": name})) == [("unknown-class", severity)]


def test_own_classes_are_read_and_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_OPTIMIZER)
    mine = {"optimizer": {"type": "AdamV", "gain": 2}}
    assert found(check(mine, register_paths=[tmp_path])) == []
    assert check(mine, {"optimizer.dampin": 1}, register_paths=[tmp_path]).errors[0].help == "did you mean `damping`?"
    assert found(check(mine, {"optimizer.gain": None}, register_paths=[tmp_path])) == [("missing-argument", "error")]


def test_building_a_context_refuses_no_class_that_a_script_may_register_later():
    job = make_job(read_config(small_job("dense", {"optimizer.type": "AdamV"})), on_its_host=True, mindformers="1.9")
    assert found(check_job(job)) == [("unknown-class", "warning")]


def test_no_fix_reshapes_a_pretrained_model():
    odd = {f"{MODEL}.vocab_size": 1025, "parallel_config.model_parallel": 2, "load_checkpoint": "weights"}
    (error,) = check(odd).errors
    assert error.fix == {"parallel_config.model_parallel": 1, "parallel_config.data_parallel": 16}
    assert not check({f"{MODEL}.hidden_size": 520, "load_checkpoint": "weights"}).errors[0].fix


@needs_shared
def test_other_peoples_configs_get_no_error_from_the_trainers_sections():
    for path in sorted(SHARED.glob("*-configs/**/*.yaml")):
        named = re.search(r"/r?(\d\.\d)\.0/", str(path))
        for release in {named and named[1], None}:
            config = read_config(path)
            whole = check_job(make_job(config, uses_every_section=True, mindformers=release))
            truly_wrong = ["labels-shifted-twice"] if str(path).endswith(SHIFT_TWICE) else []
            errors = tuple(each for each in whole.errors if each.code not in truly_wrong)
            assert errors == check_job(make_job(config, mindformers=release)).errors, path


def test_the_schema_covers_the_trainers_sections():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(json_schema())))
    assert validator.is_valid(small_job("dense", {"optimizer.type": "Mine"}))
    slips = {"lr_schedule.learning_rate": "1e-5", f"{MODEL}.params_dtype": "torch.float32", "optimizer.eps": "1e-8"}
    for key, value in slips.items():
        assert not validator.is_valid(small_job("dense", {key: value})), key


def untidy(tmp_path):
    text = yaml.safe_dump(small_job(), sort_keys=False)
    text = text.replace("learning_rate: 0.0001", "learning_rate: 1e-5  # 学习率").replace("AdamW", "adamw")
    text = text.replace("  batch_size: 1", "  batch_sise:   1  # one sample").replace("  offset: 0", "  foo: 0")
    (tmp_path / "job.yaml").write_bytes(f"# my job\n\n{text}".replace("\n", "\r\n").encode())
    return tmp_path / "job.yaml"


def test_fix_changes_only_what_is_wrong_and_only_once(tmp_path):
    path = untidy(tmp_path)
    checking = ("check", "--mindformers", "1.9")
    before = path.read_bytes()
    diff = command(*checking, "--diff", path)
    assert (diff.returncode, path.read_bytes()) == (1, before)
    assert "+  batch_size:   1  # one sample" in diff.stdout
    assert command(*checking, "--fix", path).returncode == 1  # removing `foo` is not safe
    after = before.replace(b"1e-5", b"1.0e-05").replace(b"adamw", b"AdamW").replace(b"batch_sise", b"batch_size")
    assert path.read_bytes() == after
    assert command(*checking, "--diff", path).returncode == 0
    assert command(*checking, "--fix", "--unsafe-fixes", path).returncode == 0
    assert path.read_bytes() == after.replace(b"    foo: 0\r\n", b"")


@pytest.mark.parametrize("case", slips(), ids=lambda case: case["name"])
def test_each_fix_of_a_slip_clears_it_and_brings_no_new_error(case, tmp_path):
    path, facts = tmp_path / "job.yaml", {"world_size": int(case["world_size"]), "mindformers": "1.9"}
    path.write_bytes((SLIPS / f"{case['name']}.yaml").read_bytes())
    without_fix = {each.code for each in msctx.check(path, **facts).errors if not each.fix}
    if data := apply_fixes(whole_job(read_config(path), **facts), unsafe=True).data:
        path.write_bytes(data)
    assert {each.code for each in msctx.check(path, **facts).errors} <= without_fix
    assert apply_fixes(whole_job(read_config(path), **facts), unsafe=True).data is None


@pytest.mark.parametrize(("targets", "codes"), [(".*q_proj", ["lora"]), (".*linear_qkv", [])])
def test_hugging_faces_layer_names_match_nothing_in_mcore(targets, codes):
    lora = {"pet_type": "lora", "target_modules": targets, "freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
    assert [error.code for error in check({f"{MODEL}.pet_config": lora}).errors] == codes


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"recompute_config.recompute": 1}, "needs-msctx-builder"),
        ({"trainer.type": "Trainer"}, "unknown-class"),
        ({f"{MODEL}.architectures": ["Qwen3Model"]}, "unknown-class"),
        ({"callbacks": [{}]}, "section-form"),
        ({"context.mode": "0"}, "needs-msctx-builder"),
        ({"optimizer.type": "Adam", "optimizer.betas": [0.9, 0.95]}, "unknown-argument"),
        ({f"{MODEL}.use_ring_attention": True}, "model-unsupported"),
        ({**CORPUS, "train_dataset.drop_remainder": None}, "dataset-incomplete"),
        ({**CORPUS, "train_dataset.data_loader.config.data_path": ["", "corpus"]}, "wrong-value"),
    ],
)
def test_slips_that_the_trainer_fails_on(changes, code):
    assert [error.code for error in check(changes).errors] == [code]


def test_a_spelling_that_only_msctx_reads_stops_no_job_that_msctx_starts():
    job = make_job(read_config(small_job("dense", {"context.mode": "0"})), mindformers="1.9")
    assert [(each.code, each.severity) for each in check_job(job).diagnostics] == [("needs-msctx-builder", "warning")]


@pytest.mark.parametrize(("dtype", "codes"), [("bfloat16", ["muon-needs-latent"]), ("float32", [])])
def test_muon_needs_float32_weights(dtype, codes):
    job = small_job("latent", {"optimizer.type": "Muon", f"{MODEL}.params_dtype": dtype})
    assert [error.code for error in msctx.check(job, mindformers="1.9").errors] == codes


def test_advice_writes_a_small_number_as_yaml_reads_it():
    (error,) = check({"lr_schedule.learning_rate": "1e-5"}).errors
    assert yaml.safe_load(error.help) == {"learning_rate": 1e-5}
