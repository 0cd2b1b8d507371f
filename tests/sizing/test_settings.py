"""Settings of a PyNative file that change its memory, and the step times of published runs."""

from statistics import median

import pytest

from msctx import api
from msctx.sizing.estimate import estimate
from tests.sizing.references import real_runs
from tests.support import SHARED, needs_shared

pytestmark = needs_shared


def sized(**parallelism):
    overrides = {f"parallelism.{name}": value for name, value in parallelism.items()}
    return api.estimate(SHARED / "open-faults/sizing/pynative-31b.yaml", world_size=64, overrides=overrides).estimate


def test_weights_that_are_shared_by_two_ranks_take_half_of_the_whole():
    result = sized(dense_fsdp_shard_size=2)
    assert result.memories[0].static == pytest.approx(32 * sized().memories[0].static, rel=0.01)
    assert result.verdict == "too large"


def test_weights_that_are_never_resharded_stay_whole_in_bfloat16():
    plain, kept = sized(), sized(reshard_after_forward_policy="never")
    extra = kept.memories[0].passes - plain.memories[0].passes
    assert extra == pytest.approx(2 * plain.shape.parameters, rel=0.05)


def test_a_setting_that_is_not_counted_never_fits():
    assert [sized(cpu_offload=value).verdict for value in (False, True)] == ["fits", "tight"]
    assert "`parallelism.cpu_offload` is not counted" in sized(cpu_offload=True).assumptions[-1]


def test_the_rates_give_the_published_step_times():
    errors = [abs(estimate(job).time.total / seconds - 1) for _, _, job, seconds in real_runs()]
    assert len(errors) >= 44
    assert median(errors) < 0.06
