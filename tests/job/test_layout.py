import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msctx import load_config
from msctx.config import UnknownValue
from msctx.dialects import make_job
from msctx.job.mesh import AXES, INFERENCE_ORDER, Mesh
from msctx.job.stages import balanced_chunks, layers_per_chunk, offset_for
from tests.support import MODEL, small_job

degree = st.integers(1, 3)


def test_groups_follow_mindspores_device_matrix():
    mesh = Mesh(dp=2, mp=2, cp=2, pp=2, ep=4)
    groups = {axis: mesh.group(axis, 13) for axis in AXES}
    assert groups == {"mp": [12, 13], "cp": [13, 15], "dp": [9, 13], "pp": [5, 13], "ep": [12, 13, 14, 15]}
    assert Mesh(dp=2, mp=2, pp=2, order=INFERENCE_ORDER).group("pp", 1) == [1, 3]


@given(degree, degree, degree, degree, st.sampled_from(AXES))
def test_groups_partition_the_ranks(dp, mp, cp, pp, axis):
    mesh = Mesh(dp, mp, cp, pp, ep=dp)
    groups = {tuple(mesh.group(axis, rank)) for rank in range(mesh.size)}
    assert sorted(rank for group in groups for rank in group) == list(range(mesh.size))
    assert {len(group) for group in groups} == {mesh.degree(axis)}


def test_spare_layers_go_to_the_middle():
    assert offset_for(balanced_chunks(45, 8)) == [0, 1, 1, 1, 1, 1, 0, 0]


@given(st.integers(1, 99), st.integers(1, 8), st.integers(1, 3))
def test_balanced_offsets_are_accepted(spare, stages, interleave):
    layers = max(stages * interleave - 3, 0) + spare
    counts = balanced_chunks(layers, stages, interleave)
    assert layers_per_chunk(layers, stages, interleave, offset_for(counts)) == counts


@pytest.mark.parametrize(("layers", "interleave", "offset"), [(30, 1, 2), (34, 2, [0, 1, 1, 0])])
def test_offsets_that_mindformers_accepts_for_another_model_are_refused(layers, interleave, offset):
    with pytest.raises(ValueError, match="plans 36 layers"):
        layers_per_chunk(layers, 4, interleave, offset)


def test_the_shape_comes_from_config_json_under_the_files_own_figures(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 7, "num_attention_heads": 4}))
    config = {"pretrained_model_dir": str(tmp_path), "model": {"model_config": {"num_heads": "8"}}}
    model = make_job(load_config(config)).model
    assert (model.layers.value, model.heads.value, model.kv_heads.value) == (7, 8, 8)
    with pytest.raises(UnknownValue):
        _ = model.vocab.value


def test_legacy_llama_derives_its_feed_forward_size():
    changes = {f"{MODEL}.intermediate_size": None, f"{MODEL}.hidden_size": 4096}
    assert make_job(load_config(small_job("legacy", changes))).model.ffn.value == 11008


@pytest.mark.parametrize(
    ("degrees", "reduce", "mesh"),
    [
        ({"model_parallel": 2}, False, Mesh(dp=2, mp=2)),
        ({"model_parallel": "auto"}, False, Mesh(mp=4)),
        ({"model_parallel": 2, "context_parallel": "auto"}, False, Mesh(mp=2, cp=2)),
        ({"model_parallel": 8}, True, Mesh(mp=4)),
    ],
)
def test_degrees_for_inference_on_four_devices(degrees, reduce, mesh):
    config = {"run_mode": "predict", "use_parallel": True, "parallel_config": degrees}
    assert make_job(load_config(config, {"msctx.reduce_degrees": reduce}), 4).mesh == mesh
