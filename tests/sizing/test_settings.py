"""Settings of a PyNative file that change its memory, and the step times of published runs."""

import json
from collections import Counter
from statistics import median

import pytest

from msctx import api
from msctx.authoring.search.ranking import rank
from msctx.authoring.search.space import Space
from msctx.diagnostics import MsctxError
from msctx.sizing.estimate import estimate
from tests.sizing.references import real_runs
from tests.support import SHARED, msctx, needs_shared

pytestmark = needs_shared

PYNATIVE = SHARED / "open-faults/sizing/pynative-31b.yaml"


def sized(**parallelism):
    overrides = {f"parallelism.{name}": value for name, value in parallelism.items()}
    return api.estimate(PYNATIVE, world_size=64, overrides=overrides).estimate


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


def test_a_search_does_not_call_it_fitting_either():
    arguments = ("search", PYNATIVE, "--world-size", 64, "--top", 2, "--set", "parallelism.cpu_offload=true")
    assert "each of these is tight, since the memory leaves out `parallelism.cpu_offload`" in msctx(*arguments).stdout
    listed = json.loads(msctx(*arguments, "--format", "json").stdout)["candidates"]
    assert [each["verdict"] for each in listed] == ["tight", "tight"]


@pytest.mark.parametrize("limit", ["20GB", "59GB"])
def test_the_cap_is_mindspores_default_since_the_trainer_never_applies_the_limit(limit):
    result = api.estimate(PYNATIVE, world_size=64, overrides={"context.max_device_memory": limit}).estimate
    assert result.cap_mib == (65536 - 3104) * 15 / 16
    assert any("never applies `max_device_memory`" in each for each in result.assumptions)
    with pytest.raises(MsctxError, match=r"msctx\.cluster\.memory"):
        api.estimate(PYNATIVE, world_size=64, memory_cap=limit)


def test_a_search_lists_the_degrees_of_every_published_run():
    published = [job for _, server, job, _ in real_runs() if server]
    verdicts = Counter()
    for job in published:
        degrees = {each.key: each.value for each in job.parallelism.degrees.values()}
        ranking = rank(Space.of(job, job.global_batch, degrees), job.world_size, top=1)
        listed = [*ranking.candidates, *ranking.tight]
        assert listed[0].layout.mesh == job.mesh
        verdicts[listed[0].estimate.verdict] += 1
    assert set(verdicts) == {"fits", "tight"}


def test_one_real_lora_run_predicts_another_teams(tmp_path):
    first, second = SHARED / "runs/llama3-lora-batch32", SHARED / "runs/llama3-lora-four-ranks"
    api.report(first / "worker_0.log", config=first / "config.yaml", save=tmp_path / "run.json")
    predicted = api.estimate(second / "config.yaml", measured=tmp_path / "run.json").estimate.time.total
    assert predicted == pytest.approx(api.report(second).step_seconds, rel=0.05)


def test_a_real_run_predicts_the_same_job_with_recomputation(tmp_path):
    """A user measured 0.577 and 0.755 seconds."""
    (tmp_path / "worker_0.log").write_text("".join(f"step {n} loss 2 step_time: 0.577s\n" for n in range(9)))
    api.report(tmp_path / "worker_0.log", config=PYNATIVE.with_name("plain.yaml"), save=tmp_path / "run.json")
    predicted = api.estimate(PYNATIVE.with_name("recompute.yaml"), measured=tmp_path / "run.json").estimate.time.total
    assert predicted == pytest.approx(0.755, rel=0.05)
