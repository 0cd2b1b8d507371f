import csv
from contextlib import suppress
from statistics import mean

import pytest

import msctx
from msctx.config import UnknownValue, read_config
from msctx.dialects import make_job
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.estimate import estimate
from msctx.sizing.shape import shape_of
from tests.sizing.references import error_of, estimated_peak, measured_peaks
from tests.support import MODEL, REFERENCES, ROOT, SHARED, needs_shared, small_job


@pytest.mark.parametrize(("set_aside", "mean_percent", "worst_percent"), [(False, 1.0, 11.9), (True, 1.7, 16.9)])
def test_peaks_are_as_close_as_the_manual_says(set_aside, mean_percent, worst_percent):
    errors = [100 * abs(error_of(row)) for row in measured_peaks() if row["set_aside"] == set_aside]
    assert round(mean(errors), 1) <= mean_percent
    assert round(max(errors), 1) <= worst_percent


@needs_shared
def test_the_shared_peaks():
    with (SHARED / "peaks/expected.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            job = make_job(msctx.load_config(SHARED / f"peaks/{row['name']}.yaml"))
            assert estimated_peak(job, int(row["rank"])) == pytest.approx(int(row["peak_mib"]), rel=0.05)


@pytest.mark.parametrize(
    ("base", "changes", "count"),
    [  # the trainable parameters of the network that MindFormers builds
        ("dense", {"num_hidden_layers": 2}, 243_280_384),
        ("legacy", {"num_layers": 2}, 243_279_872),
        ("moe", {}, 356_592_128),
        ("latent", {}, 431_966_720),
    ],
)
def test_parameter_counts_are_exact(base, changes, count):
    config = msctx.load_config(REFERENCES / f"{base}.yaml", {f"{MODEL}.{key}": value for key, value in changes.items()})
    assert shape_of(make_job(config)).parameters == count


@pytest.mark.parametrize("row", measured_peaks(), ids=lambda row: row["name"])
def test_the_lowest_estimate_is_below_the_dry_run_yet_not_far(row):
    """The margin for legacy models was drawn from published runs, so it is judged on these peaks instead."""
    job = make_job(msctx.load_config(REFERENCES / f"{row['base']}.yaml", row["set"]))
    result = estimate(job)
    own = result.memories[job.mesh.index("pp", row["rank"])]
    on_a_device = row["peak_mib"] + own.moments / 2**20
    assert result.least_mib > 0.4 * row["peak_mib"]
    if own.needed == max(memory.needed for memory in result.memories):
        assert result.least_mib < on_a_device


def test_a_device_needs_adams_moments_which_the_dry_run_leaves_out():
    memory = estimate(make_job(msctx.load_config(ROOT / "configs/ascend_8.yaml"))).memories[1]
    assert memory.moments == 2 * memory.weights
    assert memory.needed > memory.peak + memory.moments


def test_a_bubble_shrinks_with_interleaving_and_recomputation_costs_a_third_more():
    def time(changes):
        return estimate(
            make_job(msctx.load_config(ROOT / "configs/ascend_8.yaml", {f"{MODEL}.vocab_size": 8, **changes}))
        ).time

    plain = time({})
    interleaved = {"parallel.pipeline_config.pipeline_interleave": True, f"{MODEL}.pp_interleave_num": 2}
    assert time(interleaved).bubble == pytest.approx(plain.bubble / 2, rel=0.02)
    assert time({"recompute_config.recompute": True}).compute == pytest.approx(plain.compute * 4 / 3, rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {f"{MODEL}.model_type": "t5"},
        {"run_mode": "eval"},
        {"parallel.parallel_mode": 2},
        {"optimizer.type": "Lamb"},
        {f"{MODEL}.params_dtype": "int4"},
    ],
)
def test_what_is_not_understood_gets_no_number(changes):
    with pytest.raises(NotUnderstood, match="no estimate"):
        estimate(make_job(msctx.load_config(small_job("dense", changes))))


@pytest.mark.parametrize("row", measured_peaks(), ids=lambda row: row["name"])
def test_no_dry_run_needs_more_than_the_highest_estimate(row):
    """So whatever the cap, no job is said to fit that the dry run finds too large."""
    job = make_job(msctx.load_config(REFERENCES / f"{row['base']}.yaml", row["set"]))
    memory = estimate(job).memories[job.mesh.index("pp", row["rank"])]
    assert row["reserved_mib"] + memory.moments / 2**20 <= memory.most / 2**20


def test_a_class_of_ones_own_is_sized_aloud():
    result = estimate(make_job(msctx.load_config(small_job("legacy", {"model.arch.type": "MyPairwiseModel"}))))
    assert "MyPairwiseModel is sized as a plain LlamaForCausalLM" in result.assumptions[0]
    assert not result.is_compared


def test_quantised_weights_and_a_cache_that_is_too_large():
    def predicting(**model):
        changes = {f"{MODEL}.{name}": value for name, value in {"params_dtype": "bfloat16", **model}.items()}
        return estimate(make_job(msctx.load_config(small_job("dense", {"run_mode": "predict"}, changes))))

    plain, int8 = predicting(), predicting(quantization_config={"quant_method": "ptq", "weight_dtype": "int8"})
    linear_values = 2 * 512 * (2 * 16 * 128 + 2 * 4 * 128 + 3 * 1024)
    assert plain.memories[0].weights - int8.memories[0].weights == linear_values
    assert (plain.verdict, predicting(num_blocks=2**20).verdict) == ("fits", "too large")


def test_each_groups_buffers_lower_the_cap():
    config = msctx.load_config(
        REFERENCES / "dense.yaml", {"parallel_config": {"data_parallel": 4, "model_parallel": 2}}
    )
    assert estimate(make_job(config, environ={"HCCL_BUFFSIZE": "2048"})).cap_mib == 62432 - 3 * 4096


@needs_shared
@pytest.mark.parametrize(("folder", "share"), [("mindformers-configs/r1.9.0", 0.9), ("third-party-configs", 0.8)])
def test_most_real_configs_get_a_number(folder, share):
    jobs = [make_job(read_config(path)) for path in (SHARED / folder).rglob("*.yaml")]
    with_a_model, sized = [job for job in jobs if job.model.layers.given], 0
    for job in with_a_model:
        with suppress(NotUnderstood, UnknownValue):
            sized += estimate(job).needed_mib > 0
    assert sized >= share * len(with_a_model)
