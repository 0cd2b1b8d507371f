"""`estimate FILE -- SCRIPT`, against sizes that follow from the network's shapes."""

import pytest

from msctx import MsctxError, api
from msctx.host.versions import mindspore_release
from tests.support import NOT_APPLICABLE, write_yaml

pytestmark = pytest.mark.skipif(mindspore_release() < (2, 9), reason=f"{NOT_APPLICABLE}it needs MindSpore 2.9")

WIDTH, LAYERS, ROWS, RANKS = 2048, 4, 4096, 4
SCRIPT = f"""
import mindspore as ms, msctx
from mindspore import mint, nn, ops
ctx = msctx.build_context()
net = ctx.shard(nn.SequentialCell([nn.Dense({WIDTH}, {WIDTH}, has_bias=False) for _ in range({LAYERS})]), "body")
optimizer = mint.optim.AdamW(net.trainable_params())
while True:
    optimizer(ms.grad(lambda x: net(x).sum(), None, optimizer.parameters)(ops.ones(({ROWS}, {WIDTH}))))
"""
STATE = "msctx.sharding.networks.body.state"
JOB = {
    "use_parallel": True,
    "context": {"mode": 1},
    "parallel": {"parallel_mode": "STAND_ALONE"},
    "msctx": {"sharding": {"networks": {"body": {"state": "zero3"}}}},
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "train.py").write_text(SCRIPT)
    return write_yaml(tmp_path / "job.yaml", JOB)


def test_it_gives_each_networks_memory_and_the_work_of_a_step(job):
    result = api.estimate(job, script=["train.py"], world_size=RANKS, memory_cap="0.125GB")
    whole = LAYERS * WIDTH**2 * 4
    share = whole / RANKS / 2**20
    (network,) = result.networks
    assert (network["name"], network["state"], network["parameters"]) == ("body", "zero3", LAYERS * WIDTH**2)
    assert [network[f"{name}_mib"] for name in ("weights", "gradients")] == [share, share]
    assert network["optimizer_mib"] in (2 * share, 3 * share)  # MindSpore may keep a third moment, for amsgrad
    outputs = LAYERS * ROWS * WIDTH * 4 / 2**20
    assert outputs <= network["activations_mib"] <= outputs + whole / LAYERS / 2**20  # and the last gathered weight
    # The first layer's input needs no gradient.
    assert result.profile.matrix_operations == pytest.approx(2 * ROWS * WIDTH**2 * (3 * LAYERS - 1), rel=0.1)
    (exchange,) = result.profile.exchanges  # gathered, gathered again, and scattered
    assert (exchange.ranks, exchange.bytes) == (RANKS, pytest.approx(3 * whole, rel=0.1))
    assert (result.verdict, result.to_dict()["fits"]) == ("too large", False)


@pytest.mark.slow
def test_a_script_that_fails_gets_no_number(job):
    with pytest.raises(MsctxError, match="no policy under"):
        api.estimate(job, script=["train.py"], world_size=RANKS, overrides={"msctx.sharding": None})


@pytest.mark.slow
def test_search_shards_a_network_that_does_not_fit_whole_and_writes_that(job):
    whole = api.estimate(job, script=["train.py"], world_size=RANKS, overrides={STATE: "no_shard"})
    cap = f"{(whole.needed_mib - 64) / 1024:.3f}GB"
    result = api.search(job, script=["train.py"], world_size=RANKS, memory_cap=cap, write="best.yaml")
    best = result.to_dict()["candidates"][0]
    assert (best["networks"]["body"]["state"] != "no_shard", best["rehearsed"]) == (True, True)
    written = api.estimate("best.yaml", script=["train.py"])
    assert (written.verdict, written.peak_mib, written.job.world_size) == ("fits", best["peak_mib"], RANKS)
