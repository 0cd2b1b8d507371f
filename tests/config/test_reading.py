import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msctx import ConfigError, Mode, ParallelMode, load_config
from msctx.config.document import MAX_BYTES
from tests.support import python

CLEAN = """\
use_parallel: true  # 并行
context:
  mode: 0
  device_target: Ascend
  max_device_memory: 58GB
parallel_config:
  data_parallel: 4
"""


def load(tmp_path, text, name="job.yaml", **overrides):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def errors(tmp_path, text):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    return caught.value.diagnostics


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("mode: 0", "mode: \uff10"),
        CLEAN.replace("mode: 0", "mode: graph_mode").replace("Ascend", "ascend"),
        CLEAN.replace("true", '"True"').replace(": 4", ': "4"'),
        *(CLEAN.replace("58GB", size) for size in ("58 GB", "58G", "58gb", "58.0GiB", "59392MB")),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, text):
    config = load(tmp_path, text)
    assert config.to_dict() == load(tmp_path, CLEAN, "clean.yaml").to_dict()
    assert config.origin("parallel_config.data_parallel").line == 7


@pytest.mark.parametrize(
    ("text", "cause", "line"),
    [
        (CLEAN.replace("  mode", "\tmode"), "tab", 3),
        (CLEAN.replace("  device_target", "\tdevice_target"), "tab", 4),
        (CLEAN.replace("mode: 0", "mode\uff1a 0"), "full-width colon", 3),
        (CLEAN.replace("target: ", "target\uff1a"), "full-width colon", 4),
        (CLEAN.replace("parallel: 4", "parallel\uff1a4"), "full-width colon", 7),
        (CLEAN.replace("  data_parallel", "\xa0\xa0data_parallel"), "non-breaking", 7),
        (CLEAN + "  data_parallel: 8\n", "duplicate key `parallel_config.data_parallel`: line 7", 8),
        (CLEAN.replace("data_parallel: 4", "data_parallel:4"), "not a section", 6),
        (CLEAN.replace("58GB", "58"), "cannot be 58", 5),
        (CLEAN.replace("58GB", "59GBx"), "cannot be", 5),
        (CLEAN + "when: 2020-13-45\n", "timestamp", 8),
        (CLEAN + "x: !!python/object/apply:os.getcwd []\n", "cannot read this value", 8),
        (CLEAN + "x: \x07\n", "control character", 8),
        (f"```yaml\n{CLEAN}```\n", "Markdown fence", 1),
        ("", "empty", 1),
        ("# only a comment\n", "empty", 1),
        ("a: &a [*a]\n", "contains itself", 1),
    ],
)
def test_a_slip_is_named_with_its_line(tmp_path, text, cause, line):
    (error,) = errors(tmp_path, text)
    assert cause in error.message
    assert error.line == line


def test_a_full_width_colon_in_a_value_is_text(tmp_path):
    assert load(tmp_path, "prompt: 问\uff1a你好\nmore: |\n  user\uff1ahi\n")["more"] == "user\uff1ahi\n"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DEEP_BY_ALIAS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    "text", [BOMB, DEEP_BY_ALIAS, "a: " + "[" * 100_000, "#" * (MAX_BYTES + 1)], ids=["bomb", "alias", "deep", "big"]
)
def test_limits(tmp_path, text):
    assert [error.code for error in errors(tmp_path, text)] == ["too-large"]


def test_a_dict_that_contains_itself_is_refused():
    config = {}
    config["again"] = config
    with pytest.raises(ConfigError, match="nested more than"):
        load_config(config)


def test_base_files_combine_as_in_mindformers(tmp_path):
    (tmp_path / "a.yaml").write_text("context: {mode: 1, max_call_depth: 5}\nseed: 1\n")
    (tmp_path / "b.yaml").write_text("\ncontext: {device_target: CPU, device_id: 2}\n")
    config = load(tmp_path, "base_config: [a.yaml, b.yaml]\ncontext: {device_id: 3}\n")
    assert config.to_dict() == {"context": {"device_target": "CPU", "device_id": 3}, "seed": 1}
    origin = config.origin("context.device_target")
    assert (os.path.basename(origin.path), origin.line, origin.column) == ("b.yaml", 2, 26)


def test_base_cycles_chains_and_absences(tmp_path):
    assert errors(tmp_path, "base_config: job.yaml\n")[0].code == "cycle"
    assert "no base file" in errors(tmp_path, "base_config: absent.yaml\n")[0].message
    for number in range(40):
        (tmp_path / f"{number}.yaml").write_text(f"base_config: {number + 1}.yaml\n")
    assert errors(tmp_path, "base_config: 0.yaml\n")[0].code == "too-large"


def test_anchors_and_merges(tmp_path):
    config = load(tmp_path, "x: &x {mode: 1, device_id: &n 2}\ncontext:\n  device_id: 5\n  <<: *x\nseed: *n\n")
    assert (config["context.mode"], config["context.device_id"], config["seed"]) == (Mode.PYNATIVE_MODE, 5, 2)
    assert (config.origin("context.device_id").line, config.origin("seed").line) == (3, 5)


def test_json_keeps_its_numbers_and_may_use_tabs(tmp_path):
    text = json.dumps({"lr": 1e-5, "context": {"mode": 1}}, indent="\t")
    config = load(tmp_path, text, "job.json")
    assert (config["lr"], config.origin("context.mode").line) == (1e-5, 4)


@given(st.dictionaries(st.text(min_size=1), st.text() | st.floats(allow_nan=False), min_size=1), st.booleans())
def test_any_json_is_read_as_json(tmp_path_factory, values, escaped):
    text = json.dumps({"mine": values | {"emoji": "\U0001f600\x85"}}, ensure_ascii=escaped)
    assert load(tmp_path_factory.getbasetemp(), text, "any.json").to_dict() == json.loads(text)


def test_defaults_differ_between_a_file_and_a_dict(tmp_path):
    keys = ("parallel.parallel_mode", "parallel.full_batch", "context.max_device_memory")
    assert [load(tmp_path, "seed: 1")[key] for key in keys] == [ParallelMode.SEMI_AUTO_PARALLEL, True, "58GB"]
    assert [load_config({})[key] for key in keys] == [ParallelMode.DATA_PARALLEL, None, "1024GB"]


def test_origins(tmp_path):
    config = load(tmp_path, CLEAN, **{"context.mode": "PYNATIVE_MODE"})
    kinds = [config.origin(f"context.{name}").kind for name in ("mode", "device_target", "device_id")]
    assert kinds == ["override", "file", "default"]
    assert config["context.mode"] is Mode.PYNATIVE_MODE


@pytest.mark.parametrize(
    ("spelling", "mode"),
    [(0, "data_parallel"), ("1", "semi_auto_parallel"), (2, "auto_parallel"), (3, "hybrid_parallel"),
     ("MANUAL_PARALLEL", "stand_alone"), ("semi_auto_parallel", "semi_auto_parallel")],
)  # fmt: skip
def test_parallel_modes(spelling, mode):
    assert load_config({"parallel": {"parallel_mode": spelling}})["parallel.parallel_mode"].value == mode


def test_all_errors_come_at_once_with_their_fixes():
    with pytest.raises(ConfigError) as caught:
        load_config({"context": {"mode": True, "max_device_memroy": "1GB", "full_batch": 1}, "use_parallel": "Flase"})
    assert [error.help for error in caught.value.diagnostics] == [
        "expected one of GRAPH_MODE, PYNATIVE_MODE, 0, 1",
        "did you mean `max_device_memory`?",
        "move it: the option is `parallel.full_batch`",
        "expected true or false; did you mean false?",
    ]


def test_the_config_is_frozen_and_the_source_untouched():
    source = {"context": {"mode": "graph_mode"}, "model": {"sizes": [1]}}
    config = load_config(source)
    source["model"]["sizes"].append(2)
    assert source["context"] == {"mode": "graph_mode"}
    assert config["model.sizes"] == (1,)
    with pytest.raises(TypeError):
        config["context"]["mode"] = 1


def test_deciding_imports_no_framework(tmp_path):
    code = """
import sys
from msctx.cli import main
for words in (["check", "configs"], ["show", "configs/ascend_8.yaml"], ["estimate", "configs/ascend_8.yaml"],
              ["search", "configs/ascend_8.yaml", "--top", "1"], ["topo"], ["schema"], ["explain"], ["--help"]):
    try:
        main(words)
    except SystemExit as stop:
        assert not stop.code, words
print("loaded:", sorted({"mindspore", "mindformers", "numpy"} & set(sys.modules)))
"""
    result = python("-c", code, cwd=os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    assert result.stdout.endswith("loaded: []\n"), result.stderr
