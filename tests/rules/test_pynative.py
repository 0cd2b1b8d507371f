"""`check` against MindFormers 2's own loader and trainer."""

import csv
import random

import jsonschema
import pytest

import msctx
from msctx import api
from msctx.config.schema.pynative import LIMITS, fields_of, section_in
from msctx.config.tree import nested
from msctx.diagnostics import ConfigError
from tests.dialects.pynative_oracles import SLIPS, changed, loader_verdicts, trainer_verdicts
from tests.support import REFERENCES, SHARED, needs_shared, small_job, write_yaml

WRONG_VALUES = ["2", "1e-5", 0, -1, 1.5, True, None, [1], ["a"], {"a": 1}, "text", []]


def keys_of(schema, section=""):
    for name, field in section_in(schema)["properties"].items():
        yield section + name
        if section_in(field):
            yield f"{section}{name}.no_such_key"
            yield from keys_of(field, f"{section}{name}.")


@pytest.mark.parametrize("release", ["2.0", "2.1"])
def test_whatever_the_real_loader_refuses_is_an_error_and_no_other_type_is(tmp_path, release):
    draw, base = random.Random(0), small_job("pynative")
    slips = [{key: value} for key in keys_of(fields_of("2.1")) for value in draw.sample(WRONG_VALUES, 2)]
    files = [write_yaml(tmp_path / f"{n}.yaml", nested(slip, onto=base)) for n, slip in enumerate(slips)]
    disagreements = []
    for slip, file, verdict in zip(slips, files, loader_verdicts(files, release), strict=True):
        errors = msctx.check(file, world_size=8, mindformers=release).errors
        of_types = [each for each in errors if each.code == "pynative-field" and each.key not in LIMITS]
        if (verdict != "loads" and not errors) or (verdict == "loads" and of_types):
            disagreements.append((slip, verdict, [each.message for each in errors]))
    assert (len(slips) > 250, disagreements) == (True, [])


@needs_shared
def test_each_shared_slip_is_found_and_no_clean_file_gets_an_error():
    with (SLIPS / "expected.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            report = msctx.check(SLIPS / row["file"], world_size=8)
            telling = (each for each in report.diagnostics if each.code != "leftover-keys")
            found = [each for each in telling if "data/corpus" not in each.message]
            assert bool(found) == (row["verdict"] != "passes"), row
            assert not report.ok or row["verdict"] != "fails", row


@needs_shared
def test_files_that_run_on_real_cards_get_no_error():
    files = [*SHARED.glob("runs/ci/pynative-*.yaml"), *SHARED.glob("mindformers-configs/2.1.0/**/*.yaml")]
    assert [msctx.check(file).errors for file in files] == [()] * 5
    for file in files:
        jsonschema.validate(msctx.load_config(file).to_dict(), api.schema().to_dict())


def test_the_schema_knows_a_pynative_files_fields():
    with pytest.raises(jsonschema.ValidationError, match="max_nrom"):
        jsonschema.validate(small_job("pynative", {"training.max_nrom": 1}), api.schema().to_dict())


def test_the_script_needs_mode_1():
    script = ["run_mindformer.py", "--config", str(REFERENCES / "pynative.yaml")]
    assert api.estimate(script=[*script, "--mode", "1"]).fits
    with pytest.raises(ConfigError, match="--mode 1"):
        api.estimate(script=script)


WRONG_IN_THE_MODEL = [
    *(("init_method_std", 0.01), ("head_dim", 63), ("hidden_size", 258), ("nope_layer_interval", 0)),
    *(("hidden_act", "swiglu"), ("normalization", "BatchNorm"), ("compute_dtype", "bf17"), ("hidden_dropout", 0)),
    *(("position_embedding_type", "yarn"), ("rms_norm_eps", "1e-6")),
]


@pytest.mark.parametrize(("name", "value"), WRONG_IN_THE_MODEL)
def test_the_models_values_are_checked_as_in_graph_mode(name, value):
    errors = msctx.check(small_job("pynative", {f"model.{name}": value}), world_size=8).errors
    assert [each.key for each in errors] == [f"model.{name}"]


LATE_SLIPS = [
    *(("clean", {"optimizer.weight_decay": 0}), ("clean", {"optimizer.betas": [0.9]})),
    *(("clean", {"training.rampup_batch_size": [4, 3, 8]}), ("clean", {"training.rampup_batch_size": [4, 4, 8]})),
    *(("clean", {"parallelism.dense_fsdp_shard_size": 3}), ("clean", {"parallelism.dense_fsdp_shard_size": 2})),
    *(("clean", {"callbacks": [{"type": "MFLossMonitor"}]}), ("clean", {"model.hiden_dropout": 0.0})),
    *(("clean", {"lr_scheduler.type": "ConstantWarmupLR"}), ("clean", {"lr_scheduler.warmup_ratio": None})),
    *(("clean", {"lora_config.target_modules": "q_proj"}), ("clean", {"lora_config.target_modules": "linear_qkv"})),
    ("clean", {"recompute": {"mode": "full", "full_recompute_layer": ["0-4"]}}),
    ("clean", {"recompute": {"mode": "full", "full_recompute_layer": [0, "2-3"]}}),
    ("clean", {"swap": {"enable": True, "layer_swap": [{"layers": ["0-3"]}]}}),
    ("clean", {"swap": {"enable": True, "layer_swap": [{"layers": ["0-2"]}]}}),
    *(("clean", {"train_dataset.dataloader.sizes": [4, 0, 0]}), ("clean", {"model.intermediate_size": 514})),
    *(("clean-moe", {"model.moe_grouped_gemm": False}), ("clean-moe", {"model.q_lora_rank": None})),
    ("clean-moe", {"model.moe_router_load_balancing_type": "gbs_aux_loss"}),
    ("clean-moe", {"model.moe_router_load_balancing_type": "global_aux_loss"}),
    ("clean-moe", {"model.n_group": 3}),
    ("clean-pipeline", {"parallelism.pipeline_parallel_interleave_num": 2}),
    ("clean-pipeline", {"parallelism.pipeline_parallel_schedule": "interleaved_1f1b"}),
    ("clean-pipeline", {"parallelism.pipeline_parallel_layers_per_stage": ["0", "1-3"]}),
    *(
        ("clean-context", {"parallelism.context_parallel_async": True}),
        ("clean-context", {"model.apply_rope_fusion": True}),
    ),
    ("clean-context", {"parallelism.context_parallel_method": "ulysses"}),
    *(("clean", {f"model.{name}": value}) for name, value in WRONG_IN_THE_MODEL),
    *(("clean", {"model.use_ring_attention": True}), ("clean", {"optimizer.type": "Muon"})),
    *(("clean-moe", {"model.first_k_dense_replace": 9}), ("clean-moe", {"model.num_experts_per_tok": 99})),
]


@needs_shared
@pytest.mark.slow
def test_it_agrees_with_the_real_trainer(tmp_path):
    files = [write_yaml(tmp_path / f"{n}.yaml", changed(*slip)) for n, slip in enumerate(LATE_SLIPS)]
    results = zip(LATE_SLIPS, files, trainer_verdicts(tmp_path, 8, *files), strict=True)
    assert [
        (slip, verdict.get("error"), [each.message for each in errors])
        for slip, file, verdict in results
        if bool(errors := msctx.check(file, world_size=8).errors) != ("error" in verdict)
    ] == []
