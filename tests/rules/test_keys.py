"""Every key takes effect, or is reported."""

import json
from pathlib import Path

import pytest

from msctx import check, rules
from msctx.config import read_config
from msctx.dialects.keys.unread import unread_keys
from msctx.rules import whole_job
from msctx.rules.topics.examples import CORPUS, FROZEN, LOADER, LORA, MODEL, RATE
from tests.cpu.jobs import ON_THE_CPU, write_job
from tests.support import SHARED, needs_mindformers, needs_shared, output_of, python, small_job, write_yaml

PET = f"{MODEL}.pet_config"
COSINE = RATE | {"type": "CosineWithWarmUpLR"}
WRAPPER = {"type": "MFTrainOneStepCell", "max_grad_norm": 0.5}
SAVER = {"type": "CheckpointMonitor", "save_checkpoint_steps": 5}


def found(changes, kind="dense", release="1.9", **options):
    report = check(small_job(kind, changes), world_size=8, mindformers=release, **options)
    return [each for each in report.diagnostics if each.severity != "note"]


@pytest.mark.parametrize(
    ("changes", "says", "fix"),
    [
        ({"pet_config": LORA | FROZEN}, f"the job has no `{PET}`", PET),
        ({PET: FROZEN | LORA | {"lora_rank": None, "r": 64}}, "lora_rank` is 8, its default", f"{PET}.lora_rank"),
        ({"lr_schedule": COSINE | {"min_lr": 1.0e-6}}, "lr_end` is 0.0, its default", "lr_schedule.lr_end"),
        ({"lr_schedule": COSINE | {"total_stepss": 5}}, "total_steps", "lr_schedule.total_steps"),
        ({"resume_from_checkpoint": "saves"}, "`resume_training` is false", None),
        ({"max_steps": 100}, "nothing reads `max_steps`", None),
        ({f"{MODEL}.untie_embeddings_and_output_weights": False}, "is false", f"{MODEL}.tie_word_embeddings"),
        ({**CORPUS, f"{LOADER}.config.eod_token_id": 2}, "is -1", f"{LOADER}.config.eod"),
        ({**CORPUS, "train_dataset.construct_args_keys": ["input_ids"]}, "has no", "train_dataset.construct_args_key"),
        ({"callbacks": [{"type": "CheckpointMonitor"}], "save_steps": 9}, "is 1", "callbacks.0.save_checkpoint_steps"),
        ({"runner_wrapper": WRAPPER}, "no gradient is clipped", "runner_wrapper.use_clip_grad"),
        ({"lr_schedule": COSINE | {"warmup_ratio": 0}}, "`warmup_ratio: 0` counts", "lr_schedule.warmup_ratio"),
        ({"lr_schedule": None, "optimizer.learning_rate": 0.1}, "a cosine from 5e-5", "lr_schedule"),
        ({PET: FROZEN | LORA | {"freeze_include": [".*"]}}, "all of them are trained", f"{PET}.freeze_include"),
        ({f"{MODEL}.rotary_dtype": "float16"}, "cannot be float16", f"{MODEL}.rotary_dtype"),
        ({f"{MODEL}.model_parallel": 2}, "set the same thing", "parallel_config.model_parallel"),
        ({"profile_level": "level1"}, "expected a whole number", None),
    ],
)
def test_a_plain_slip_is_an_error_that_says_what_the_job_does(changes, says, fix):
    (error,) = [each for each in found(changes) if each.severity == "error"]
    assert says in error.message
    assert fix in error.fix if fix else not error.fix


@pytest.mark.parametrize(
    "changes",
    [
        {"my_own_setting": 3},
        {"optimizer.learning_rate": 0.1},
        {"parallel_config.micro_batch_num": 4},
        {"callbacks": [SAVER, SAVER]},
        {"callbacks": [SAVER | {"save_checkpoint_seconds": 60}]},
        {"runner_config.stop_step": 5},
        {"lr_schedule": COSINE | {"lr_end": 0.1}},
        {"lr_schedule": COSINE | {"total_steps": 0}},
    ],
)
def test_what_may_be_meant_is_a_warning(changes):
    assert [each.severity for each in found(changes)] == ["warning"]


@pytest.mark.parametrize(
    "changes",
    [
        {"bf16": True, "fp16": False, "gradient_checkpointing": False, "seq_length": 256},
        {"use_wrapper": True, f"{MODEL}.use_cache": True},
        {"runner_wrapper": WRAPPER, "runner_config.gradient_accumulation_steps": 2},  # that wrapper clips by default
        {"profile": False, "profile_start_step": 3},
    ],
)
def test_what_changes_nothing_is_at_most_a_note(changes):
    assert found(changes) == []


def test_a_key_of_a_later_release():
    changes = {"use_legacy_format": False, "checkpoint": {"save_max": 2}}
    assert "it is in 1.9 to 2.1" in found(changes, release="1.7")[0].message
    assert found(changes) == []


def test_a_pynative_file_reads_no_key_of_graph_mode():
    (error,) = found({"load_checkpoint": "weights"}, "pynative", "2.1", ignore=["missing-path"])
    assert (error.severity, error.fix) == ("error", {"load_checkpoint": None, "checkpoint.load_path": "weights"})


def test_four_strategies_do_not_serve_five_packed_columns():
    loader = {"type": "HFDataLoader", "path": "json", "create_attention_mask": True}
    (error,) = found({"train_dataset": {"data_loader": loader}, "parallel.dataset_strategy": [[8, 1]] * 4})
    assert error.fix == {"parallel.dataset_strategy": [[8, 1]] * 4 + [[8, 1, 1, 1]]}


def test_a_key_that_the_users_class_reads_is_fine(tmp_path):
    (tmp_path / "mine.py").write_text("from mindformers import MindFormerRegister\nprint(config.max_steps)")
    assert found({"max_steps": 100}, register_paths=[tmp_path]) == []


def test_an_anchor_is_read_through_its_alias(tmp_path):
    path = write_yaml(tmp_path / "job.yaml", small_job("dense", {"seed": None}))
    path.write_text(f"my_seed: &seed 7\nseed: *seed\n{path.read_text()}")
    assert check(path, world_size=8).diagnostics == check(small_job("dense"), world_size=8).diagnostics


def test_a_failure_in_one_file_does_not_end_the_check(monkeypatch):
    monkeypatch.setattr(rules.engine, "_run_rules", lambda *_: 1 / 0)
    assert [each.code for each in check(small_job("dense")).errors] == ["internal-error"]


@needs_shared
def test_mindformers_own_files_get_few_warnings():
    paths = list((SHARED / "mindformers-configs").rglob("*.yaml"))
    reports = [check(path, mindformers=path.relative_to(SHARED).parts[1].removeprefix("r")[:3]) for path in paths]
    codes = ("unread-key", "lost-value", "token-ids", "schedule-length")
    warned = [report.path for report in reports if any(each.code in codes for each in report.diagnostics)]
    assert len(warned) < len(paths) / 10, warned


@needs_mindformers
@pytest.mark.parametrize(
    "job",
    [{"task": "lora"}, pytest.param({"task": "pretrain", "family": "llama"}, marks=pytest.mark.slow)],
    ids=["mcore", "legacy"],
)
def test_the_table_has_each_key_that_the_real_trainer_asks_for(tmp_path, job):
    """Each name that the trainer looks up in a section is put there, and must then count as read."""
    path = write_job(tmp_path, steps=2, **job)
    result = python(Path(__file__).with_name("asked_keys.py"), path, "asked.json", cwd=tmp_path, env=ON_THE_CPU)
    assert result.returncode == 0, output_of(result)
    asked = json.loads((tmp_path / "asked.json").read_text())
    assert len(asked) > 100
    config = read_config(path)
    sections = {key: key.rpartition(".")[0] for key in asked}
    added = {key: 1 for key, section in sections.items() if key not in config and (not section or section in config)}
    unread = {each.setting.key for each in unread_keys(whole_job(read_config(config, added)))}
    assert unread & set(asked) == set()
