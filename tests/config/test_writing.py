"""A write changes what was asked, and nothing else."""

import copy
import json
import os
import pickle
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from msctx import ConfigError, SetupError, api, load_config
from msctx.config.text import with_value
from msctx.config.tree import entries, nested
from msctx.config.writing import write_config
from msctx.system.outputs import OutputFile
from tests.support import ROOT

DP, MP = "parallel_config.data_parallel", "parallel_config.model_parallel"


@pytest.mark.parametrize(
    ("before", "path", "value", "after"),
    [
        ("a: &n 1  # one\nb: *n\n", "a", 2, "a: &n 2  # one\nb: *n\n"),
        ("a: &n 1\nb: *n  # 同\n", "b", 2, "a: &n 1\nb: 2  # 同\n"),
        ("a:  # list\n  - 1\n  - 2\n\n# next\nb: 1\n", "a", [3], "a: [3]  # list\n\n# next\nb: 1\n"),
        ("a:\n  b: 1  # one\n\n# next\nc: 1\n", "ade", 1, "a:\n  b: 1  # one\n  d:\n    e: 1\n\n# next\nc: 1\n"),
        ("a: {b: 1}\n", "ac", 2, "a: {b: 1, c: 2}\n"),
        ("a:\nb: 1\n", "ac", 2, "a: {c: 2}\nb: 1\n"),
        ("x: &x {b: 1}\na: *x\n", "ac", 2, "x: &x {b: 1}\na: {b: 1, c: 2}\n"),
        ("x: &x {b: {c: 1}}\na:\n  <<: *x\n", "abd", 2, "x: &x {b: {c: 1}}\na:\n  <<: *x\n  b:\n    c: 1\n    d: 2\n"),
        ("a:\n  b: 1  # gone\n  c: 2\n", "ab", None, "a:\n  c: 2\n"),
        ("a:\n- b: 1  # one\n- b: 2\n", ("a", 1, "c"), 3, "a:\n- b: 1  # one\n- b: 2\n  c: 3\n"),
        ("a: &n 1\nb: *n\n", "a", None, "b: 1\n"),
        ("a: |\n  text\n\nb: 1\n", "a", "x\ny", 'a: "x\\ny"\n\nb: 1\n'),
    ],
)
def test_an_edit_leaves_the_rest_of_the_text_alone(before, path, value, after):
    assert with_value(before, tuple(path), value) == after


names = st.sampled_from(["a", "b", "c"])
scalars = st.integers(0, 3) | st.sampled_from([1e-5, 1e22, True, "1e-5", "yes", "a: b", "x\ny", "#", "损", "*a", ""])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(names, inner, min_size=1),
    max_leaves=6,
)


@given(
    st.dictionaries(names, values, min_size=1),
    st.data(),
    st.sampled_from([False, None, True]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["in.yaml", "in.json"]),
    st.sampled_from(["out.yaml", "out.json", "elsewhere/out.yaml"]),
)
def test_pyyaml_reads_exactly_the_change(tmp_path_factory, tree, data, flow, ending, source, target):
    folder = tmp_path_factory.mktemp("write")
    text = json.dumps(tree) if source.endswith("json") else yaml.safe_dump(tree, default_flow_style=flow)
    (folder / source).write_bytes(text.replace("\n", ending).encode())
    key = data.draw(st.sampled_from([key + more for key, _ in entries(tree) for more in ("", ".new")]))
    settings = {key: data.draw(values)}
    write_config(folder / source, OutputFile(folder / target, "--write", force=True), settings)
    load = json.loads if source.endswith("json") and target.endswith("json") else yaml.safe_load  # 1e-05 stays as it is
    assert load((folder / target).read_text()) == nested(settings, onto=tree)


def test_only_a_copy_of_a_setting_follows_its_anchor_and_each_change_is_listed(tmp_path):
    text = (
        "parallel_config:\n  data_parallel: &n 2\n  model_parallel: *n\nepochs: *n\nx:\n- data_parallel: *n\n- [*n]\n"
    )
    (tmp_path / "in.yaml").write_text(text)
    changes = write_config(tmp_path / "in.yaml", OutputFile(tmp_path / "out.yaml", "--write", force=True), {DP: 4})
    assert yaml.safe_load((tmp_path / "out.yaml").read_text()) == {
        "parallel_config": {"data_parallel": 4, "model_parallel": 2},
        "epochs": 2,
        "x": [{"data_parallel": 4}, [2]],
    }
    assert [change.key for change in changes] == [DP, "x"]


def test_an_item_of_an_inherited_list_changes_and_an_inherited_key_is_unset(tmp_path):
    (tmp_path / "base.yaml").write_text("callbacks: [{type: A}, {type: B, steps: 1}]\nseed: 1\n")
    (tmp_path / "in.yaml").write_text("base_config: base.yaml\n")
    write_config(
        tmp_path / "in.yaml",
        OutputFile(tmp_path / "out.yaml", "--write", force=True),
        {"callbacks.1.steps": 9, "seed": None},
    )
    written = load_config(tmp_path / "out.yaml").to_dict()
    assert written == {"callbacks": [{"type": "A"}, {"type": "B", "steps": 9}], "seed": None}
    with pytest.raises(ConfigError, match="list of 2, which has no item `7`"):
        load_config(tmp_path / "in.yaml", {"callbacks.7.steps": 1})


@pytest.mark.parametrize("target", ["ascend_8.yaml", "ascend_1.yaml", "link", "hard", "read-only", "fifo", "loop"])
def test_what_must_not_be_replaced(tmp_path, target):
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (folder / "link").symlink_to("ascend_1.yaml")
    (folder / "hard").hardlink_to(folder / "ascend_8.yaml")
    (folder / "loop").symlink_to("loop")
    (folder / "read-only").touch(0o444)
    os.mkfifo(folder / "fifo")
    before = {path.name: path.lstat()[:7] for path in folder.iterdir()}
    with pytest.raises(SetupError, match=r"cannot write|is an input"):
        api.search(folder / "ascend_64.yaml", write=folder / target, force=True, top=1)
    assert {path.name: path.lstat()[:7] for path in folder.iterdir()} == before


@pytest.mark.parametrize("target", ["far/away/out.yaml", "link.yaml", "linked/out.yaml"])
def test_a_config_written_elsewhere_still_finds_its_base_and_its_model(tmp_path, target):
    for folder in ("source/model", "far/away"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link.yaml").symlink_to("far/away/out.yaml")
    (tmp_path / "linked").symlink_to("far/away")
    (tmp_path / "source/base.yaml").write_text("pretrained_model_dir: model\n")
    (tmp_path / "source/in.yaml").write_text("base_config: base.yaml\n")
    write_config(tmp_path / "source/in.yaml", OutputFile(tmp_path / target, "--write", force=True), {DP: 4})
    for path in (target, "far/away/out.yaml"):
        assert os.path.samefile(load_config(tmp_path / path)["pretrained_model_dir"], tmp_path / "source/model")


def test_a_config_can_be_copied_and_pickled():
    config = load_config(ROOT / "configs/ascend_64.yaml", {MP: 4})
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
