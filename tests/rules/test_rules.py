import csv
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import msctx
from msctx.config import read_config
from msctx.config.json_schema import json_schema
from msctx.config.schema.options import OPTIONS
from msctx.config.schema.releases import RELEASES
from msctx.config.tree import nested
from msctx.dialects import make_job
from msctx.rules import RULES, check_job
from msctx.rules.topics import examples as keys
from tests.rehearsal.test_labels import SHIFT_TWICE
from tests.rules.files import write_example_files
from tests.support import MODEL, ROOT, SHARED, needs_shared, small_job, write_yaml


def example(rule, tmp_path, *changes):
    config = read_config(write_yaml(tmp_path / "job.yaml", small_job(rule.example, *changes)))
    return make_job(config, **rule.facts, uses_every_section=True, mindformers="1.9")


def codes(report, *severities):
    return [each.code for each in report.diagnostics if each.severity in (severities or ("error",))]


@pytest.mark.parametrize("rule", RULES.values(), ids=list(RULES))
def test_each_rules_examples(rule, tmp_path, monkeypatch):
    monkeypatch.chdir(write_example_files(tmp_path))
    job = example(rule, tmp_path, rule.bad)
    bad = check_job(job)
    assert codes(bad, rule.severity).count(rule.code) == 1
    assert codes(bad) == [rule.code] * (rule.severity == "error")
    good = check_job(example(rule, tmp_path, rule.bad, rule.good))
    assert good.ok
    assert rule.code not in codes(good, "warning", "note")
    assert check_job(job, ignore=[rule.code]).diagnostics.count(bad.diagnostics[0]) == (
        bad.diagnostics[0].code != rule.code
    )


def test_a_diagnostic_reads_as_designed(tmp_path):
    path = tmp_path / "pretrain.yaml"
    path.write_text(
        "use_parallel: true\nparallel_config: {pipeline_stage: 8, micro_batch_num: 8}\n"
        "model:\n  model_config:\n    num_layers: 45\n    offset: 0\n"
    )
    assert str(msctx.check(path).errors[0]) == (
        "error[layers-per-stage]: 45 layers do not fill 8 pipeline stages evenly\n"
        f"  --> {path}:6\n"
        "6 |     offset: 0\n"
        "  |             ^ the offsets must add up to 5\n"
        "  help: offset: [0, 1, 1, 1, 1, 1, 0, 0]"
    )


def test_one_cause_gives_one_diagnostic_and_two_give_two():
    three_way = {keys.MP: 3, keys.SEQUENCE_PARALLEL: True, "parallel.full_batch": True}
    assert codes(msctx.check(small_job("dense", three_way))) == ["heads-per-rank"]
    also_batch = small_job("dense", three_way, {"micro_batch_interleave_num": 2, "context.mode": 7})
    assert codes(msctx.check(also_batch)) == ["bad-value", "heads-per-rank", "batch-interleave"]


def test_a_wrong_world_size_hides_no_other_mistake():
    job = small_job("dense", {keys.DP: 1, keys.MP: 4, keys.PP: 4, f"{MODEL}.vocab_size": 1001})
    assert codes(msctx.check(job, world_size=8)) == ["world-size", "vocab-per-rank"]


@pytest.mark.parametrize(
    ("changes", "fails"),
    [
        ({keys.FULL_BATCH: True, keys.DATASET_STRATEGY: [[4, 1]]}, True),
        ({keys.FULL_BATCH: False}, True),
        ({keys.DATASET_STRATEGY: [[8, 1]], "train_dataset.input_columns": ["input_ids", "labels"]}, True),
        ({keys.FULL_BATCH: False, **keys.CORPUS}, False),
    ],
)
def test_dataset_strategies(changes, fails):
    assert codes(msctx.check(small_job("dense", changes))) == ["dataset-strategy"] * fails


def test_in_mcore_ulysses_cp_alone_asks_nothing_of_the_batch():
    changes = {keys.DP: 2, keys.MP: 2, keys.CP: 2, keys.CP_ALGORITHM: "ulysses_cp"}
    assert msctx.check(small_job("dense", changes)).ok


def test_a_misspelt_degree_does_not_also_break_the_world_size():
    report = msctx.check(small_job("dense", {keys.DP: None, "parallel_config.data_paralel": 8}), world_size=8)
    assert codes(report) == ["unknown-key"]
    assert "world-size" in [skipped.code for skipped in report.not_checked]


def test_a_missing_figure_is_listed_and_never_passed():
    elsewhere = {f"{MODEL}.num_hidden_layers": None, "pretrained_model_dir": "/on/the/cluster"}
    report = msctx.check(small_job("dense", {keys.DP: 4, keys.PP: 2}, elsewhere))
    assert ("layers-per-stage", f"{MODEL}.num_hidden_layers") in [
        (each.code, each.needs) for each in report.not_checked
    ]


def test_a_network_of_ones_own_is_free_of_mindformers_rules():
    config = {
        "use_parallel": True,
        "parallel": {"parallel_mode": 1, "full_batch": False},
        "parallel_config": {"context_parallel": 2, "pipeline_stage": 2, "use_seq_parallel": True},
    }
    assert msctx.check(config, world_size=16) == msctx.check({})
    assert codes(msctx.check(config, world_size=2)) == ["world-size"]


def test_inference_copies_key_value_heads_and_training_does_not():
    few = {keys.DP: 1, keys.MP: 8, f"{MODEL}.num_key_value_heads": 2, "parallel.full_batch": True}
    assert codes(msctx.check(small_job("dense", few))) == ["kv-heads-per-rank"]
    assert msctx.check(small_job("dense", few, {"run_mode": "predict", keys.PARALLEL_MODE: "STAND_ALONE"})).ok


def test_the_config_can_ignore_a_rule_but_not_a_bad_value():
    report = msctx.check(
        {"msctx": {"ignore": ["unknown-key", "bad-value", "wrld-size"]}, "context": {"x": 1, "mode": 9}}
    )
    assert [each.code for each in report.diagnostics] == ["bad-value", "unknown-rule"]
    assert report.diagnostics[1].help == "did you mean world-size?"


def test_a_bind_file_needs_mindspore_2_9():
    config = {"context": {"affinity_config": "bind.json"}}
    assert [codes(msctx.check(config, mindspore=release)) for release in ("2.8", "2.9")] == [["not-in-release"], []]


@pytest.mark.parametrize(
    ("option", "last", "removed_in"),
    [({"memory_offload": "ON"}, "2.7", "2.7.1"), ({"grad_for_scalar": True}, "2.9", "2.10")],
)
def test_an_option_is_refused_from_the_release_that_removed_it(option, last, removed_in):
    found = [codes(msctx.check({"context": option}, mindspore=release)) for release in (last, removed_in)]
    assert found == [[], ["not-in-release"]]


def test_a_small_card_cannot_give_58_gigabytes():
    config = {"context": {"max_device_memory": "58GB"}}
    assert msctx.check(config, device="910B4").errors[0].help == 'max_device_memory: "28GB"'
    assert msctx.check(config, device="910B3").diagnostics == ()


@needs_shared
def test_every_measured_verdict():
    with (SHARED / "verdicts/expected.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            report = msctx.check(SHARED / f"verdicts/{row['name']}.yaml", world_size=int(row["world_size"]))
            assert len(report.errors) == (row["verdict"] == "fails"), row["name"]


@needs_shared
def test_the_only_errors_in_mindformers_own_files_are_true():
    paths = list((SHARED / "mindformers-configs").rglob("*.yaml"))
    assert len(paths) == 236
    releases = {path: path.relative_to(SHARED).parts[1].removeprefix("r")[:3] for path in paths}
    reports = {path: msctx.check(path, mindformers=releases[path]) for path in paths}
    assert sorted((path.name, error.code) for path, report in reports.items() for error in report.errors) == [
        *sorted((Path(name).name, "labels-shifted-twice") for name in SHIFT_TWICE),
        ("predict_llama2_7b_prefixtuning.yaml", "flash-without-cache"),
        ("predict_llama2_7b_ptuning2.yaml", "bad-value"),
        ("predict_llama2_7b_ptuning2.yaml", "flash-without-cache"),
        ("pretrain_mixtral-8x7b_32k.yaml", "experts-need-sequence-parallel"),
        ("pretrain_telechat3_105b_a4b_4k.yaml", "layers-per-stage"),
    ]


@needs_shared
def test_mindformers_own_files_are_not_called_too_large():
    reports = map(msctx.check, (SHARED / "mindformers-configs").rglob("*.yaml"))
    too_large = [report.path.rpartition("/")[2] for report in reports if "will-not-fit" in codes(report, "warning")]
    # As they are written, these train 6B parameters with Adam on one card: 12 bytes for each, with the gradients.
    assert set(too_large) == {"run_glm2_6b.yaml", "run_glm3_6b.yaml"}


def test_the_schema_takes_our_configs_and_refuses_mistakes():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    validator = jsonschema.Draft202012Validator(json_schema())
    for path in (ROOT / "configs").iterdir():
        validator.validate(yaml.safe_load(path.read_text()))
    for mistake in ({"context.mode": "FAST"}, {"parallel.ful_batch": True}, {keys.DP: 0}):
        assert not validator.is_valid(nested(mistake))


scalars = st.none() | st.booleans() | st.integers() | st.integers(0, 9) | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(scalars, inner, max_size=3), max_leaves=6
)
read_by_rules = {key for rule in RULES.values() for key in (*rule.bad, *rule.good)}
read_by_rules |= {f"{MODEL}.{name}" for name, field in RELEASES["1.9"].model_keys.items() if field}
any_key = st.sampled_from(sorted({*OPTIONS, *read_by_rules, *(key.rpartition(".")[0] or key for key in read_by_rules)}))


@settings(max_examples=500)
@given(
    st.sampled_from(list(RULES.values())),
    st.dictionaries(any_key, values, max_size=5),
    st.none() | st.integers(1, 2**16),
)
def test_no_mapping_makes_check_raise(rule, changes, world_size):
    report = msctx.check(small_job(rule.example, rule.bad), overrides=changes, world_size=world_size)
    assert all(str(each) and each.help for each in report.diagnostics)


pieces = [
    *"-:[]{}&*!|>'\"#,?%\t\n \0\x85",
    "\n  ",
    ": ",
    "<<",
    "!!int ",
    "!!set ",
    "&a ",
    "*a",
    "context",
    "base_config",
    "1",
]


@settings(max_examples=500)
@given(
    st.binary(max_size=40) | st.lists(st.sampled_from(pieces), max_size=20).map(lambda parts: "".join(parts).encode())
)
def test_no_byte_string_makes_check_raise(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "bytes.yaml"
    path.write_bytes(data)
    assert all(str(each) and each.help for each in msctx.check(path).diagnostics)


degrees = st.sampled_from([1, 2, 3, 4, 8])
sizes = {
    f"{MODEL}.{name}": st.integers(1, 70)
    for name in ("num_hidden_layers", "vocab_size", "seq_length", "num_key_value_heads")
}
layouts = st.fixed_dictionaries(
    {}, optional={**dict.fromkeys([keys.DP, keys.MP, keys.CP, keys.PP, keys.EP], degrees), **sizes}
)


@settings(max_examples=200)
@given(st.sampled_from(list(RULES.values())), layouts, st.none() | st.sampled_from([4, 8, 24]))
def test_a_suggested_fix_clears_its_diagnostic(rule, layout, world_size):
    config = read_config(small_job(rule.example, rule.bad, {} if rule.example == "pynative" else layout))
    job = replace(make_job(config, **rule.facts), ranks=world_size)
    for found in (each for each in check_job(job).diagnostics if each.fix):
        after = check_job(job.with_values(found.fix))
        assert (found.code, found.key) not in [(each.code, each.key) for each in after.diagnostics]
