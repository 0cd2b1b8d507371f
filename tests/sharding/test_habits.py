"""Ordinary habits give one rank's numbers, or an error that names the remedy."""

import pytest

from tests.sharding.cluster import launch, reports_of
from tests.support import ROOT, does_not_apply, rehearse, run, write_yaml

RELEASE_OF_STATES = "b3f138a"
ON_BOTH = ("overflow", "resuming", "whole_weights", "adapters_and_buffers", "slices_in_the_loss", "cast_after_shard")
CASES = {
    "dp": ("early_buckets", *ON_BOTH, "references", "metrics", "model_train", "branches"),
    "mp": (*ON_BOTH, "one_head"),
}
# For the parameter server, for Ascend alone, or for another optimizer.
NOT_FOR_THE_CPU = ("SyncBatchNorm", "Thor", "MultiFieldEmbeddingLookup")


def check(ranks):
    for rank in ranks:
        for case, found in rank.items():
            assert {name: gap for name, gap in found.get("gaps", {}).items() if not gap < 2e-5} == {}, case
            for ours, expected in found.get("equal", ()):
                assert ours == expected, case
            for phrase, refusal in found.get("refusals", {}).items():
                assert phrase in refusal, case


@pytest.mark.parametrize("axis", CASES)
def test_habits(tmp_path, axis):
    check(reports_of(tmp_path, "habits_rank.py", *CASES[axis], settings=["seed=42"], **{axis: 2}))


def test_ranks_that_free_a_network_at_different_times_stay_together(tmp_path):
    check(reports_of(tmp_path, "habits_rank.py", "dropped_network", settings=["seed=42"], dp=2, timeout=120))


def test_the_job_checks_its_copies_and_its_place_in_the_data(tmp_path):
    check(
        reports_of(tmp_path, "habits_rank.py", "copies", "unequal_batches", "other_batch", settings=["seed=42"], dp=2)
    )


@pytest.mark.parametrize(
    ("dp", "mp", "seeds"),
    [
        (2, 1, range(8)),
        (1, 2, range(8, 14)),
        pytest.param(2, 1, range(100, 250), marks=pytest.mark.slow),
        pytest.param(1, 2, range(300, 400), marks=pytest.mark.slow),
        pytest.param(2, 2, range(500, 530), marks=pytest.mark.slow),
    ],
)
def test_random_habits_give_one_ranks_numbers_or_an_error(tmp_path, dp, mp, seeds):
    ranks = reports_of(tmp_path, "random_habits_rank.py", seeds.start, seeds.stop, dp=dp, mp=mp, jit=True, timeout=3000)
    for trials in ranks:
        assert len(trials) == len(seeds)
        is_right = {seed: each["gap"] < 2e-5 if "gap" in each else each["may_refuse"] for seed, each in trials.items()}
        assert {seed: trials[seed] for seed in trials if not is_right[seed]} == {}


def test_graph_mode_draws_other_numbers_on_each_rank_and_normalises_over_all(tmp_path):
    settings = ["context.mode=GRAPH_MODE", "parallel.parallel_mode=DATA_PARALLEL", "seed=42"]
    first, second = reports_of(tmp_path, "graph_habits_rank.py", dp=2, settings=settings, jit=True)
    assert [first[name] != second[name] for name in ("mask", "operator", "function")] == [True] * 3
    for rank in (first, second):
        assert max(rank["gaps"].values()) < 2e-5, rank["gaps"]


@pytest.mark.slow
def test_habits_with_mindspores_own_queues(tmp_path):
    check(reports_of(tmp_path, "habits_rank.py", *CASES["dp"], settings=["seed=42"], dp=2, blocking=False, timeout=900))


@pytest.mark.slow
def test_one_policy_trains_a_conformer_with_an_lstm_under_each_state(tmp_path):
    check(reports_of(tmp_path, "habits_rank.py", "speech", dp=2, timeout=900))


@pytest.mark.slow
def test_each_layer_class_under_each_state(tmp_path):
    for rank in reports_of(tmp_path, "layers_rank.py", dp=2, timeout=1500):
        gaps = {name: gap for name, gap in rank.items() if not isinstance(gap, str)}
        assert {name: gap for name, gap in gaps.items() if not gap < 1e-4} == {}
        assert {"nn.LSTM", "nn.GRU", "nn.Conv2d", "nn.Transformer", "mint.nn.Linear"} <= set(gaps)
        untried = [name for name, gap in rank.items() if gap == "is not tried"]
        assert [name for name in untried if not name.endswith(NOT_FOR_THE_CPU)] == []


def test_launch_names_a_rank_that_ends_while_another_runs_the_network(tmp_path):
    script = tmp_path / "uneven.py"
    script.write_text(
        "import msctx, mindspore as ms\n"
        "ctx = msctx.build_context()\n"
        "net = ctx.shard(ms.nn.Dense(4, 4), msctx.Policy(state='zero3'))\n"
        "for _ in range(2 - ctx.rank_id):\n"
        "    net(ms.ops.ones((1, 4)))\n"
    )
    result = launch(tmp_path, script, dp=2)
    assert result.returncode == 1
    assert "rank 1 left early: its script ended while rank 0 waited for it" in result.stderr


@pytest.mark.slow
def test_the_loss_scaling_example_backs_off_and_learns(tmp_path):
    lines = [line.split() for line in launch(tmp_path, ROOT / "examples/loss_scaling.py", dp=2).stdout.splitlines()]
    losses, scales = ([float(words[at]) for words in lines if words[:1] == ["step"]] for at in (3, 5))
    assert (len(losses), scales[-1] < 2**18, losses[-1] < losses[0]) == (20, True, True)


@pytest.mark.slow
def test_a_state_of_the_first_release_still_loads(tmp_path):
    """training_rank.py saves on its first leg, and resumes on its second."""
    if run("git", "archive", "--output", tmp_path / "old.tar", RELEASE_OF_STATES, "msctx", cwd=ROOT).returncode:
        pytest.skip(does_not_apply("the repository's history is not here"))
    run("tar", "xf", "old.tar", cwd=tmp_path, check=True)
    reports_of(tmp_path, "training_rank.py", 0, dp=2, env={"PYTHONPATH": str(tmp_path)})
    (tmp_path / "msctx").rename(tmp_path / "old")
    for state in (each for rank in reports_of(tmp_path, "training_rank.py", 1, mp=2) for each in rank.values()):
        assert (state["steps"], state["weights"] < 1e-4) == ([2, 4], True)


@pytest.mark.slow
def test_buckets_start_early_in_the_ascend_dry_run(tmp_path):
    job = {"use_parallel": True, "context": {"mode": 1}, "parallel_config": {"data_parallel": 4}}
    path = write_yaml(tmp_path / "job.yaml", job | {"parallel": {"parallel_mode": "STAND_ALONE"}})
    (tmp_path / "train.py").write_text(
        "import msctx, mindspore as ms\n"
        "net = msctx.build_context().shard(ms.nn.SequentialCell([ms.nn.Dense(2048, 2048) for _ in range(4)]))\n"
        "real, calls = ms.mint.distributed.all_reduce, []\n"
        "ms.mint.distributed.all_reduce = lambda *a, **k: calls.append(k['async_op']) or real(*a, **k)\n"
        "ms.grad(net, None, net.trainable_params())(ms.ops.ones((1, 2048)))\n"
        "assert calls == [True] * 3, calls\n"
    )
    (rank,) = rehearse(tmp_path, path, "--memory", "--", "train.py")
    assert rank["passed"], rank
