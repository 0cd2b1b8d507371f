"""Sharded networks against whole ones on real CPU clusters, and their slices in the Ascend dry run."""

import json
from pathlib import Path

import pytest

from msctx.host.versions import mindspore_release
from tests.sharding.cluster import reports_of
from tests.support import ROOT, does_not_apply, msctx, output_of, rehearse, reports, write_yaml

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("dp", "mp", "cp"),
    [(1, 2, 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, 2, 1), (2, 2, 1), (1, 4, 1)])],
)
def test_eager_sharding_computes_what_the_whole_network_does(tmp_path, dp, mp, cp):
    if dp * cp > 1 and mindspore_release() < (2, 7, 2):
        pytest.skip(does_not_apply("before 2.7.2, the CPU backend reduces only over all ranks"))
    mode = f"parallel.parallel_mode={'SEMI_AUTO_PARALLEL' if dp > 1 else 'STAND_ALONE'}"
    ranks = reports_of(tmp_path, "eager_rank.py", dp=dp, mp=mp, cp=cp, settings=[mode])
    assert [rank["saves"] for rank in ranks] == ([True] + [False] * (mp * cp - 1)) * dp
    for network in (network for rank in ranks for network in rank["networks"].values()):
        assert max(network["output"], network["weight"]) < 1e-5
        assert network["gradient"] < 1e-4 * network["largest_gradient"]
        assert 0 <= network["share"] - 1 / mp < 0.05 * (1 - 1 / mp)  # under 5% stays whole, such as norms
        assert network["not_loaded"] == []


def compiled(tmp_path, network, options, *flags, save=(), stages=1):
    degrees = {"data_parallel": 4, "model_parallel": 2, "pipeline_stage": stages}
    write_yaml(tmp_path / "job.yaml", {"use_parallel": True, "parallel_config": degrees})
    ranks = rehearse(tmp_path, "job.yaml", *flags, "--", HERE / "graph_rank.py", network, json.dumps(options), *save)
    for rank in ranks:
        assert rank["passed"], rank
        assert Path(rank["strategy_file"]).read_bytes().count(b"weight") > 3
    local = [{name: shapes[1] for name, shapes in rank["slices"].items()} for rank in ranks]
    return local, reports(tmp_path)[0], ranks[0]["peak_mib"]


def test_pynative_mode_calls_ascends_own_collectives(tmp_path):
    degrees = {"data_parallel": 2, "model_parallel": 2, "context_parallel": 2}
    job = {"use_parallel": True, "context": {"mode": 1}, "parallel_config": degrees}
    job["parallel"] = {"parallel_mode": "STAND_ALONE"}
    (rank,) = rehearse(tmp_path, write_yaml(tmp_path / "job.yaml", job), "--memory", "--", HERE / "ascend_rank.py")
    assert rank["passed"], rank
    (report,) = reports(tmp_path)
    assert report["called"] == ["AllGather", "AllReduce", "AlltoAll", "ReduceScatter"]
    assert report["dtypes"] == ["BFloat16", "Float32"]


def test_convolutions_and_group_norm_are_sliced(tmp_path):
    (local,), _, _ = compiled(tmp_path, "autoencoder", {})
    names = ("conv1.weight", "norm.gamma", "conv2.weight", "conv2.bias")
    assert [local[f"encoder.1.{name}"] for name in names] == [[8, 16, 3, 3, 3], [8], [16, 8, 3, 3, 3], [16]]


@pytest.mark.parametrize(
    ("options", "rows", "level", "units"),
    [
        ({"state": "no_shard"}, 512, [False, False], 1),
        ({"state": "zero2"}, 128, [True, False], 1),
        ({"state": "zero3", "units": "Block"}, 128, [False, True], 3),
        ({"state": "model"}, 128, [False, True], 3),
    ],
    ids=lambda value: value["state"] if isinstance(value, dict) else "",
)
def test_state_sharding(tmp_path, options, rows, level, units):
    (local,), report, _ = compiled(tmp_path, "transformer", options)
    assert local["blocks.0.up.weight"] == local["moments.blocks.0.up.weight"] == [rows, 256]
    assert local["blocks.0.down.weight"] == [rows // 2, 512]
    assert (report["level"][1], len(set(report["units"].values()))) == (level[1], units)
    assert report["level"][0] >= level[0]
    one_block, other = (report["units"][f"blocks.{n}.up.weight"] for n in (0, 1))
    assert (one_block != other) == (options["state"] == "zero3")


@pytest.mark.slow
def test_a_pipeline_slices_only_a_stages_own_layers_and_saves_whole_shapes(tmp_path):
    options = {"stages": "blocks", "layers": 3, "state": "zero2"}
    (first, last), report, _ = compiled(tmp_path, "transformer", options, "--memory", save=["full.ckpt"], stages=2)
    assert report["stages"] == [0, 0, 1]
    sliced = [[stage.get(f"blocks.{n}.up.weight") == [128, 256] for n in range(3)] for stage in (first, last)]
    assert sliced == [[True, True, False], [False, False, True]]
    assert json.loads((tmp_path / "saved.json").read_text()) == report["whole"]


@pytest.mark.slow
def test_recomputation_lowers_the_peak(tmp_path):
    size = {"layers": 4, "repeat": 32}
    kept, recomputed = (
        compiled(tmp_path, "transformer", size | more, "--memory")[2] for more in ({}, {"recompute": "Block"})
    )
    assert recomputed < 0.8 * kept


@pytest.mark.parametrize(
    ("mode", "parallel_mode", "mean"),
    [
        ("PYNATIVE_MODE", "DATA_PARALLEL", True),
        ("GRAPH_MODE", "DATA_PARALLEL", False),
        ("PYNATIVE_MODE", "HYBRID_PARALLEL", False),
        *(
            pytest.param(mode, parallel_mode, False, marks=pytest.mark.slow)
            for mode, parallel_mode in [
                ("PYNATIVE_MODE", "DATA_PARALLEL"),
                ("PYNATIVE_MODE", "STAND_ALONE"),
                ("PYNATIVE_MODE", "SEMI_AUTO_PARALLEL"),
                ("PYNATIVE_MODE", "AUTO_PARALLEL"),
                ("GRAPH_MODE", "STAND_ALONE"),
                ("GRAPH_MODE", "HYBRID_PARALLEL"),
            ]
        ),
    ],
)
def test_gradients_are_averaged_once_in_every_mode(tmp_path, mode, parallel_mode, mean):
    settings = (f"context.mode={mode}", f"parallel.parallel_mode={parallel_mode}", f"parallel.gradients_mean={mean}")
    flags = [word for setting in settings for word in ("--set", setting)]
    result = msctx("launch", ROOT / "configs/cpu.yaml", *flags, "--", HERE / "gradient_rank.py", cwd=tmp_path)
    assert [(rank["grad"], rank["cell"], rank["jit"]) for rank in reports(tmp_path)] == [(1.5,) * 3] * 2, output_of(
        result
    )
    if parallel_mode == "DATA_PARALLEL":  # MindSpore goes on reducing the networks that `shard` was not given
        assert reports(tmp_path)[0]["not_sharded"] == (1.5 if mean else 3)
