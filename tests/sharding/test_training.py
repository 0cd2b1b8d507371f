"""One ordinary loop gives one rank's numbers on every layout, and resumes on every other."""

import numpy as np
import pytest

from msctx.host.versions import mindspore_release
from tests.sharding.cluster import launch, reports_of
from tests.support import slow_cases


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, 1), (1, 2)],
        pytest.param([(1, 1), (4, 1), (1, 2), (2, 2), (1, 4), (2, 1)], marks=pytest.mark.slow),
    ],
    ids=["two", "six"],
)
def test_a_run_that_moves_between_layouts_keeps_one_ranks_numbers(tmp_path, layouts):
    for leg, (dp, mp) in enumerate(layouts):
        blocking = leg < 5  # the slow run's last leg uses MindSpore's queues, as a real job does
        for rank in reports_of(tmp_path, "training_rank.py", leg, dp=dp, mp=mp, blocking=blocking):
            for state, run in rank.items():
                assert run["steps"] == [2 * leg, 2 * leg + 2]
                np.testing.assert_allclose(run["found"], run["expected"], rtol=2e-4, err_msg=f"{state} {dp}x{mp}")
                assert run["weights"] < 1e-4, (state, dp, mp)
                assert run["share"] == 1 / (mp if state == "no_shard" else dp * mp)


def check_random_numbers(axis, first, second):
    assert (
        (first["seed"], first["numpy"]) == (second["seed"], second["numpy"]) == (42, np.random.RandomState(42).rand())
    )
    # a and b are split by mp, and c and d are whole.
    same = {name for name in "abcd" if first["masks"][name] == second["masks"][name]}
    assert same == ({"c", "d"} if axis == "mp" else set())
    assert (first["sampled"] == second["sampled"]) == (axis == "mp")
    for rank in (first, second):
        assert all(rank["masks"][name] != rank["next"][name] for name in "abcd")
        assert rank["resumed"] == rank["masks"]
        assert rank["recomputed"] < 1e-5


def check_misuse(axis, rank):
    assert "make the optimizer after `shard`" in rank["early"]
    assert rank["unchanged"] and rank["nested"]
    if axis == "mp" or mindspore_release() > (2, 7, 0):  # as the manual says
        assert "scale was unfrozen after `shard`" in rank["unfrozen"]
        assert "Lamb needs whole weights" in rank["lamb"]
        assert "added.weight was added after `shard`" in rank["added"]
        assert rank["branches"] == ([2, 2] if axis == "dp" else [4, 0])  # each used by one rank alone
    assert rank["hooked"] == (6**2 if axis == "dp" else 4**2)  # the script's hook squares the mean over the ranks
    assert rank["aliased"] == [1, 1.5 if axis == "dp" else 1]
    if axis == "dp":
        assert "3 samples do not divide among 2" in rank["uneven"]
    assert rank["gathered"] == list(range(4 if axis == "dp" else 5))


def check_states(rank):
    causes = {
        "flipped": "is damaged: model/up.weight is not as it was saved",
        "missing": ".safetensors is missing",
        "edited": "msctx_state.json is damaged",
        "newer": "has version 2",
        "absent": "absent holds no saved state",
        "wider": "model/up.weight was saved as F32 [32, 8], and is F32 [64, 8] here",
        "optimizer": "optimizer/moments.up.weight was not saved",
        "bad_extra": "`extra` cannot hold",
    }
    for name, cause in causes.items():
        assert rank[name].startswith("SetupError") and cause in rank[name], rank[name]
    assert rank["untouched"] and rank["loaded"]
    assert rank["extra"] == {"step": 7, "best": [0.5, float("inf")], "note": "检查点"}


def check_weights_from_files(rank):
    assert rank["never_made"]
    assert rank["gap"] < 1e-5
    assert "up.weight has the shape (32, 8), but the network's is (64, 8)" in rank["wider"]
    assert rank["half"] == ["Float16", "Float32", "Float32"]
    assert 0 < rank["half_gap"] < 1e-2


@pytest.mark.parametrize("axis", ["dp", "mp"])
def test_pitfalls(tmp_path, axis):
    ranks = reports_of(tmp_path, "pitfalls_rank.py", settings=["seed=42"], **{axis: 2})
    check_random_numbers(axis, *(rank["random_numbers"] for rank in ranks))
    for rank in ranks:
        check_misuse(axis, rank["misuse"])
        check_states(rank["states"])
        check_weights_from_files(rank["from_files"])
        if mindspore_release() >= (2, 9):
            assert rank["bfloat16"]["types"] == ["BFloat16", "Float32", "Float32"]
            assert 2**-11 < rank["bfloat16"]["gap"] < 2**-6  # three roundings to 8 bits


@pytest.mark.parametrize(
    ("rank", "call", "step"),
    [(0, 3, 1), *slow_cases((1, 1, 1), (0, 1, 1), (0, 2, 1), (0, 4, 2), (0, 6, 2))],
)
def test_a_rank_that_is_killed_while_saving_leaves_a_whole_state(tmp_path, rank, call, step):
    assert "SIGKILL" in launch(tmp_path, "killed_rank.py", rank, call, dp=2).stderr
    assert reports_of(tmp_path, "killed_rank.py", dp=2) == [{"step": step, "values": [step]}] * 2
    assert len(list((tmp_path / "state").glob("*.safetensors"))) == 2  # the next save clears what was left
