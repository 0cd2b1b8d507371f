"""A tower with fewer model-parallel ranks than the job."""

import pytest

from tests.sharding.cluster import reports_of

NETWORKS = "{vision: {model_parallel: 1, state: zero2}, projector: {model_parallel: 1}, language: {}}"


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_splits_a_real_batch_and_has_one_ranks_gradients(tmp_path, dp):
    for rank in reports_of(tmp_path, "towers_rank.py", dp=dp, mp=2, settings=[f"msctx.sharding.networks={NETWORKS}"]):
        assert {name: found["gap"] for name, found in rank.items() if not found["gap"] < 2e-5} == {}
        samples = {"pair": 4, "zero3": 4, "off": 8, "no batch": 8}
        assert {name: found["batch"] * dp for name, found in rank.items()} == {name: samples[name] for name in rank}
