"""The interfaces that other programs rely on: JSON fields and exit statuses."""

import json
import os
import re
import sys

import pytest
from click.testing import CliRunner

from msctx import load_config
from msctx.cli import main
from msctx.dialects import make_job
from tests.host.hosts import A2, fake_npu_smi, npu_smi_table, write_host
from tests.support import ROOT, needs_mindformers, run, small_job, write_yaml

EIGHT = ROOT / "configs/ascend_8.yaml"


def invoke(*words, status=0, env=None):
    result = CliRunner().invoke(main, [str(word) for word in words], env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*words, **options):
    return json.loads(invoke(*words, "--format", "json", **options).stdout)


def test_check_takes_folders_and_files_and_reports_each(tmp_path):
    (tmp_path / "bad.yaml").write_text("context:\n  mode: 7\n")
    files = as_json("check", ROOT / "configs", tmp_path / "bad.yaml", "absent.yaml", status=1)["files"]
    assert [file["diagnostics"] for file in files[:-2]] == [[]] * len(list((ROOT / "configs").iterdir()))
    (found,) = files[-2]["diagnostics"]
    assert [found[name] for name in ("code", "severity", "key", "line")] == ["bad-value", "error", "context.mode", 2]
    assert (files[-1]["path"], files[-1]["diagnostics"][0]["code"]) == ("absent.yaml", "unreadable-file")


def test_strict_and_ignore():
    few = ("check", EIGHT, "--set", "parallel_config.micro_batch_num=1")
    assert "1 warning" in invoke(*few).stdout
    invoke(*few, "--strict", status=1)
    invoke(*few, "--strict", "--ignore", "few-micro-batches")


def test_users_text_cannot_forge_an_annotation_or_steer_the_terminal(tmp_path):
    (tmp_path / "a,b.yaml").write_text('context:\n  "x\\n::error::\\e[2J": 1\n')
    (line,) = invoke("check", tmp_path, "--format", "github", status=1).stdout.splitlines()
    assert line.startswith(f"::error file={tmp_path}/a%2Cb.yaml,title=unknown-key,line=2,col=")
    assert "\x1b" not in CliRunner().invoke(main, ["check", str(tmp_path)], color=True).stdout.partition(": ")[2]


@pytest.mark.parametrize(
    "words",
    [
        ["check"],
        ["check", EIGHT, "--set", "novalue"],
        ["check", EIGHT, "--set", "a=[1"],
        ["check", EIGHT, "--world-size", 0],
        ["show", EIGHT, "--rank", 8],
        ["explain", "wrld-size"],
        ["search", EIGHT, "--pin", "colour"],
    ],
)
def test_wrong_usage(words):
    assert invoke(*words, status=2).stdout == ""


def test_show():
    plan = as_json("show", EIGHT, "--rank", 5, "--set", "context.max_device_memory=30 G")
    assert (plan["rank"], plan["world_size"], plan["context"]["max_device_memory"]) == (5, 8, "30GB")
    assert plan["groups"] == {"dp": [5, 7], "mp": [4, 5], "cp": [5], "pp": [1, 5], "ep": [5]}
    assert (plan["auto_parallel"]["parallel_mode"], plan["auto_parallel"]["pipeline_stages"]) == (
        "semi_auto_parallel",
        2,
    )
    assert (plan["origins"]["context.max_device_memory"], plan["origins"]["parallel.full_batch"]) == (
        "override",
        "default",
    )
    assert plan["origins"]["context.mode"].endswith("ascend_1.yaml:6")
    assert "mindspore.communication.init()" in invoke("show", EIGHT).stdout


def test_a_refused_config_leaves_json_alone_on_standard_output():
    assert as_json("show", EIGHT, "--world-size", 16, status=1)["diagnostics"][0]["code"] == "world-size"


def test_topo(tmp_path):
    flags = ("--sysroot", write_host(tmp_path / "a2", A2), "--ranks", 2, "--bind-file", tmp_path / "bind.json")
    ranks = as_json("topo", *flags, env={"ASCEND_RT_VISIBLE_DEVICES": "4,5"})["ranks"]
    assert ranks[1] == {"local_rank": 1, "device": 5, "cpus": list(range(24, 48)), "nodes": [1]}
    assert json.loads((tmp_path / "bind.json").read_text())["bind_cpu"]["device5"] == {"main": "24-47"}
    assert f"socket 3  node 6   [{'0' * 24}] <- NPU 0-1" in invoke("topo", *flags).stdout


def test_this_host_can_be_saved_and_read_back(tmp_path):
    assert as_json("topo", "--save", tmp_path / "here") == as_json("topo", "--sysroot", tmp_path / "here")


def test_estimate():
    result = as_json("estimate", EIGHT, "--device", "A3")
    assert (result["fits"], [stage["stage"] for stage in result["stages"]]) == (True, [0, 1])
    assert all(0 < stage["static_mib"] < stage["peak_mib"] for stage in result["stages"])
    assert result["step_seconds"] < as_json("estimate", EIGHT, "--device", "910B3")["step_seconds"]
    assert "too large" in invoke("estimate", EIGHT, "--memory-cap", "8GB", status=1).stdout
    assert "no estimate" in invoke("estimate", ROOT / "configs/cpu.yaml", status=1).stderr


def test_estimate_takes_a_global_batch_for_a_folder_and_never_drops_it():
    folder = ROOT / "examples/tutorial/model"
    small, large = (as_json("estimate", folder, "--task", "lora", "--global-batch", size) for size in (32, 128))
    assert large["step_seconds"] == pytest.approx(4 * small["step_seconds"], rel=0.2)
    assert "not 7" in invoke("estimate", EIGHT, "--global-batch", 7, status=1).stderr


def test_search_scales_a_detected_host_and_writes_what_check_accepts(tmp_path):
    env = fake_npu_smi(tmp_path, npu_smi_table(4, total=32768))
    result = as_json(
        "search",
        EIGHT,
        "--detect",
        "--nodes",
        4,
        "--global-batch",
        64,
        "--pin",
        "mp=4",
        "--write",
        tmp_path / "out.yaml",
        env=env,
    )
    best = result["candidates"][0]
    assert (result["considered"] > 10, best["set"]["parallel_config.model_parallel"]) == (True, 4)
    assert best["peak_mib"] < 30 * 1024
    assert as_json("estimate", tmp_path / "out.yaml", "--world-size", 16)["step_seconds"] == best["step_seconds"]
    invoke("check", tmp_path / "out.yaml", "--world-size", 16)


@pytest.mark.parametrize("held", ["--pin pp=1", "--pin dp=4", "--pin mp=4", "--set parallel_config.pipeline_stage=1"])
def test_a_held_dimension_changes_neither_the_global_batch_nor_the_world(tmp_path, held):
    result = as_json("search", EIGHT, *held.split(), "--set", "callbacks.0.eps=1e-5", "--write", tmp_path / "out.yaml")
    job = make_job(load_config(tmp_path / "out.yaml"))
    assert (job.global_batch, job.world_size) == (32, 8)
    assert job.config["callbacks"] == ({"type": "MFLossMonitor", "eps": 1e-5},)
    assert {"key": "callbacks.0.eps", "old": None, "new": 1e-5} in result["changed"]


@pytest.mark.parametrize("command", ["check", "check --format github", "show", "estimate", "search", "explain"])
@pytest.mark.parametrize("key", ["model.model_config.model_type", "context.graph_kernel_flags", "optimizer.type", "x"])
def test_users_text_stays_text_in_every_command(tmp_path, command, key):
    text = "a\x1b[31m\x9b\n::error::forged"
    path = write_yaml(tmp_path / f"{text}.yaml", small_job("dense", {key: text}))
    output = CliRunner().invoke(main, [*command.split(), str(path)], color=True, catch_exceptions=False).output
    assert not re.search(r"a\x1b|\x9b|^\s*::error::forged", output, re.MULTILINE)


def test_a_snapshot_never_replaces_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "working folder" in invoke("topo", "--save", ".", status=1).stderr
    assert os.path.samefile(".", tmp_path)


def test_a_folder_that_cannot_be_listed_is_named(tmp_path):
    (tmp_path / "closed").mkdir(0)
    command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    result = run(*command, sys.executable, "-m", "msctx", "check", tmp_path)
    assert (result.returncode, "closed: Permission denied" in result.stdout) == (1, True)


@pytest.mark.parametrize("field", ['"server_count": Infinity', '"device_id": "-1"', '"rank_id": 0.5'])
def test_a_rank_tables_numbers_are_whole(tmp_path, field):
    name = field.split('"')[1]
    device = '{"device_id": "0", "rank_id": "0", ' + field + "}"
    (tmp_path / "table.json").write_text(
        '{"server_list": [{"server_id": "a", "device": [' + device + "]}], " + field + "}"
    )
    assert (
        f"`{name}` is" in invoke("launch", EIGHT, "--rank-table", tmp_path / "table.json", "--", "x", status=1).stderr
    )


def test_a_search_that_finds_nothing_writes_nothing(tmp_path):
    output = invoke(
        "search", ROOT / "configs/ascend_64.yaml", "--world-size", 4, "--write", tmp_path / "out", status=1
    ).stdout
    assert "closest layout" in output
    assert "smallest cluster" in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@needs_mindformers
def test_verify_rehearses_the_best(tmp_path):
    config = write_yaml(tmp_path / "job.yaml", small_job("dense", {"parallel.full_batch": True}))
    result = as_json("search", config, "--world-size", 8, "--global-batch", 16, "--pin", "pp=2", "--verify")
    assert len(result["candidates"]) == 3
