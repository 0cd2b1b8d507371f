"""A safe fix is the one reading of a file that cannot run, and changes nothing else of it."""

import csv
import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import msctx
from msctx import api
from msctx.config.tree import entries, lookup, nested, thaw
from msctx.rules.topics.examples import CORPUS
from tests.support import MODEL, SHARED, needs_shared, small_job, write_yaml

TRAINS = "run_mode: train\ntrainer: {type: CausalLanguageModelingTrainer}\n"
SLIP = "lr_schedule: {type: ConstantWarmUpLR, warmup_steps: 0, learning_rate: 1e-5}\n"
OWN = [(small_job(kind, CORPUS), "1.9") for kind in ("dense", "moe", "latent", "legacy")]


def shipped():
    for path in sorted((SHARED / "mindformers-configs").rglob("*.yaml")):
        yield path, path.relative_to(SHARED).parts[1].removeprefix("r")[:3]


def fixed(path, **options):
    api.check(path, **{"fix": True, "mindformers": "1.9", **options})
    return path.read_bytes()


def slips_of(tree, key):
    """What a hand may make of one setting: each is the changes to the tree."""
    section, _, name = key.rpartition(".")
    value = lookup(tree, key)
    if not name.isdecimal():
        for typed in {name[:-1], name + "s", name[:2] + name[3:], name[:2] + name[2:4][::-1] + name[4:]} - {name, ""}:
            yield {key: None, f"{section}.{typed}".lstrip("."): value}
    if isinstance(value, bool):
        yield from ({key: other} for other in (not value, str(value), "flase"))
    elif isinstance(value, int | float):
        yield from ({key: other} for other in (str(value), value * 2, value + 1, float(value)))
    elif isinstance(value, str):
        yield from ({key: other} for other in (value.lower(), value[:-1], f"N{value[1:]}"))


def without_none(tree):
    return {key: value for key, value in entries(tree) if value is not None}


def check_a_slip(folder, tree, release, data):
    """The file ends as it was before the slip, or is left alone."""
    key = data.draw(st.sampled_from([key for key, value in entries(tree) if value is not None]))
    changes = data.draw(st.sampled_from(list(slips_of(tree, key)) or [{}]))
    slipped = nested(changes, onto=tree)
    if changes.get(key, key) is None:
        del (lookup(slipped, key.rpartition(".")[0]) if "." in key else slipped)[key.rpartition(".")[2]]
    result = yaml.safe_load(
        fixed(write_yaml(folder / "job.yaml", json.loads(json.dumps(slipped))), mindformers=release)
    )
    original, before, after = map(without_none, (tree, slipped, result))
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    # A key that a new value demands may be added, since nothing else could be meant by that value.
    assert {name: after.get(name) for name in changed if name in original | before} == {
        name: original.get(name) for name in changed if name in original | before
    } or all(float(before[name]) == after[name] for name in changed)


@settings(max_examples=300)
@given(st.sampled_from(OWN), st.data())
def test_a_safe_fix_only_ever_undoes_the_slip(tmp_path_factory, case, data):
    check_a_slip(tmp_path_factory.mktemp("slip"), *case, data)


@needs_shared
@settings(max_examples=300)
@given(st.data())
def test_so_it_does_in_huaweis_configs(tmp_path_factory, data):
    path, release = data.draw(st.sampled_from(list(shipped())))
    if msctx.check(path, mindformers=release).ok:
        check_a_slip(tmp_path_factory.mktemp("slip"), thaw(msctx.load_config(path).written), release, data)


@needs_shared
def test_no_file_that_runs_has_a_safe_fix():
    runs = [(path, {"mindformers": each}) for path, release in shipped() for each in (release, None)]
    runs += [(path, {}) for path in (SHARED / "peaks").glob("*.yaml")]
    for table in (SHARED / name / "expected.tsv" for name in ("slips", "feature-slips", "verdicts")):
        rows = (row for row in csv.DictReader(table.open(), delimiter="\t") if row["verdict"] != "fails")
        runs += [(table.with_name(f"{row['name']}.yaml"), {"world_size": int(row["world_size"])}) for row in rows]
    reports = (msctx.check(path, **facts) for path, facts in runs)
    safe = {(Path(each.path).name, error.code) for each in reports for error in each.diagnostics if error.fix.safe}
    assert safe == set()


@pytest.mark.parametrize(
    "text",
    [
        "context: {device_target: NPU}\n",
        "parallel: {parallel_mode: MODEL_PARALLEL}\n",
        TRAINS + "context: {max_devce_memory: 30GB}\n",  # MindFormers passes it over, and runs
        TRAINS + "optimizer: {type: adamw, beta1: 0.9}\n",  # another optimizer in 1.3
        "use_parallel: true\nparallel_config: {pipeline_stage: 2}\nmodel: {model_config: {num_layers: 3}}\n",
    ],
)
def test_what_has_two_readings_is_left_alone(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    assert not msctx.check(tmp_path / "job.yaml", mindformers="1.9").ok
    assert fixed(tmp_path / "job.yaml") == text.encode()


def test_an_unsafe_fix_carries_the_betas_over(tmp_path):
    (tmp_path / "job.yaml").write_text(TRAINS + "optimizer: {type: adamw, beta1: 0.8, beta2: 0.95}\n")
    result = yaml.safe_load(fixed(tmp_path / "job.yaml", unsafe_fixes=True))
    assert result["optimizer"] == {"type": "AdamW", "betas": [0.8, 0.95]}


@pytest.mark.parametrize("named", [".", "base.yaml"])
def test_a_base_is_never_edited(tmp_path, named):
    (tmp_path / "base.yaml").write_text(TRAINS + SLIP)
    (tmp_path / "job.yaml").write_text("base_config: base.yaml\nlr_schedule: {learning_rate: 0.1}\n")
    result = api.check(tmp_path / named, fix=True, mindformers="1.9")
    assert (result.fixed, (tmp_path / "base.yaml").read_text()) == ((), TRAINS + SLIP)
    assert "job.yaml is built on it" in result.unfixable[0]


@pytest.mark.parametrize("text", ["contexts: []\n", "seed: 1\nmodel: {width: 4}\nrun_modes: [a]\noptimizers: [adam]\n"])
def test_other_yaml_is_left_alone(tmp_path, text):
    (tmp_path / "other.yaml").write_text(text)
    assert fixed(tmp_path / "other.yaml", unsafe_fixes=True) == text.encode()


@pytest.mark.parametrize(
    "data",
    [
        f"# a\r\n{TRAINS}{SLIP}# z".encode(),
        f"\ufeff{TRAINS}{SLIP}".encode(),
        f"{TRAINS}output_dir: /data/Müller\n{SLIP}".encode("latin-1"),
        f"{TRAINS}output_dir: /数据\n{SLIP}".encode("gbk"),
        f"{TRAINS}lr_schedule:\n  type: cosine\n  warmup_steps: 0\n  learning_rate:\n    # low\n    1e-5\n".encode(),
    ],
)
def test_only_the_fixed_bytes_change(tmp_path, data):
    (tmp_path / "job.yaml").write_bytes(data)
    assert fixed(tmp_path / "job.yaml") == data.replace(b"1e-5", b"1.0e-05")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_keeps_its_encoding(tmp_path, encoding):
    (tmp_path / "job.yaml").write_text(TRAINS + SLIP, encoding)
    assert fixed(tmp_path / "job.yaml") == (TRAINS + SLIP.replace("1e-5", "1.0e-05")).encode(encoding)


def test_json_keeps_its_layout(tmp_path):
    text = '{"seed":1,\n\t"parallel_config": {\n\t\t"data_paralel": 2,\n\t\t"colour": 1\n\t}}'
    (tmp_path / "job.json").write_text(text)
    expected = text.replace("paralel", "parallel").replace(',\n\t\t"colour": 1', "")
    assert fixed(tmp_path / "job.json", unsafe_fixes=True) == expected.encode()


@pytest.mark.parametrize("is_linked", [False, True])
def test_the_owner_and_other_names_stay(tmp_path, is_linked):
    path, owner = tmp_path / "job.yaml", 1234 if os.geteuid() == 0 else os.geteuid()
    path.write_text(TRAINS + SLIP)
    os.chown(path, owner, -1)
    (os.link if is_linked else os.symlink)(path, tmp_path / "other-name")
    assert b"1.0e-05" in fixed(path) == (tmp_path / "other-name").read_bytes()
    assert path.stat().st_uid == owner


def test_a_key_under_an_anchor_is_renamed_and_a_fix_that_cannot_be_made_blocks_no_other(tmp_path):
    dataset = "train_dataset: &data\n  data_loaedr: {type: MindDataset, dataset_dir: 'obs://a'}\n"
    task = "train_dataset_task: {type: CausalLanguageModelDataset, dataset_config: *data}\n"
    (tmp_path / "base.yaml").write_text("parallel: {enable_altoall: true}\n")
    text = f"base_config: base.yaml\n{TRAINS}{dataset}{task}{SLIP}"
    (tmp_path / "job.yaml").write_text(text)
    assert fixed(tmp_path / "job.yaml") == text.replace("loaedr", "loader").replace("1e-5", "1.0e-05").encode()


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (f"{TRAINS}# 注释\n".encode("gbk"), 3),
        (TRAINS.encode("utf-16"), 1),
        (TRAINS.encode("utf-16-le"), 1),
        (f"{TRAINS}seed: 1\t# a tab\n".encode(), 3),
    ],
)
def test_what_mindformers_cannot_load_is_an_error_only_for_its_jobs(tmp_path, data, line):
    (tmp_path / "job.yaml").write_bytes(data)
    (error,) = msctx.check(tmp_path / "job.yaml").errors
    assert (error.code, error.line) == ("mindformers-cannot-read", line)
    assert msctx.check(tmp_path / "job.yaml", overrides={"trainer": None}).ok


def test_a_value_whose_encoding_is_a_guess_is_named(tmp_path):
    (tmp_path / "job.yaml").write_bytes("output_dir: /数据\n".encode("gbk"))
    assert [each.code for each in msctx.check(tmp_path / "job.yaml").diagnostics] == ["guessed-encoding"]
    assert msctx.load_config(tmp_path / "job.yaml")["output_dir"] == "/数据"


def test_a_model_key_is_resolved_as_its_release_does():
    older_name = small_job("latent", {f"{MODEL}.moe_grouped_gemm": None, f"{MODEL}.use_gmm": True})
    (error,) = msctx.check(older_name, mindformers="1.9").errors
    assert (error.fix.renames, error.fix.safe) == ({f"{MODEL}.use_gmm": f"{MODEL}.moe_grouped_gemm"}, True)
    assert "model-unsupported" not in [each.code for each in msctx.check(older_name, mindformers="1.8").diagnostics]
