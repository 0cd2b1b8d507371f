"""A job resumes only from its own saves, along its latest line of starts, and overwrites none."""

import json
import os
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msctx import api
from msctx.diagnostics import MsctxError, SetupError
from msctx.run.resume.choice import StartMode
from tests.run.resume.folders import DP, MP, chosen, contents, cut, dry_run, save, save_iteration, start
from tests.support import MODEL, small_job, write_yaml

pytestmark = pytest.mark.usefixtures("job")
NEWER = {"use_legacy_format": False}
EVERY_500 = {"callbacks.0.save_checkpoint_steps": 500}
LORA = {"pet_type": "lora", "lora_rank": 8, "target_modules": ".*linear_qkv", "freeze_include": ["*"]}
LORA |= {"freeze_exclude": ["*lora*"]}


def named(name):
    return {"load_checkpoint": "output/checkpoint", "resume_training": name, "load_ckpt_format": "safetensors"}


def record_in(folder):
    return json.loads((folder / "output/msctx_run.json").read_text())


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"run_mode": "finetune"}, "run_mode: train -> finetune"),
        ({f"{MODEL}.num_hidden_layers": 4}, "layers: 2 -> 4"),
        ({f"{MODEL}.hidden_size": 1024}, "hidden_size: 512 -> 1024"),
        ({f"{MODEL}.pet_config": LORA}, "adapters.type: none -> lora"),
        ({"callbacks.0.prefix": "other"}, "prefix: job -> other"),
    ],
)
def test_another_job_is_refused_with_the_difference(tmp_path, change, difference):
    start()
    save(tmp_path, 500)
    with pytest.raises(SetupError, match=difference):
        chosen(**change)


def test_base_weights_may_move_but_not_change(tmp_path):
    for name, content in (("base", b"a"), ("moved", b"a"), ("other", b"b")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}" + content)
    loading = {"load_ckpt_format": "safetensors", "auto_trans_ckpt": True}
    start(load_checkpoint="base", **loading)
    save(tmp_path, 500)
    assert chosen(load_checkpoint="moved", **loading)["step"] == 500
    with pytest.raises(SetupError, match="base weights"):
        chosen(load_checkpoint="other", **loading)


def test_a_change_of_hyperparameters_is_said_as_diff_says_it(tmp_path):
    start(seed=1)
    save(tmp_path, 500)
    assert "changed" not in dry_run({"seed": 1}, resume=True)[1]
    assert "seed: 1 -> 2" in dry_run({"seed": 2}, resume=True)[1]


def test_other_data_under_the_same_name_is_said(tmp_path):
    data = {"train_dataset.data_loader": {"type": "HFDataLoader", "path": "json", "data_files": "data.json"}}
    data |= {"train_dataset.data_loader.split": "train"}
    (tmp_path / "data.json").write_text('[{"a": 1}]')
    start(**data)
    save(tmp_path, 500)
    (tmp_path / "data.json").write_text('[{"a": 2}]')
    assert "the content of data.json" in dry_run(data, resume=True)[1]


def test_without_a_record_only_saves_with_the_jobs_prefix_count(tmp_path):
    save(tmp_path, 1000, prefix="pretrain")
    with pytest.raises(SetupError, match="prefix: pretrain -> job"):
        chosen()
    save(tmp_path, 500)
    assert chosen()["step"] == 500


def layers(count=2, hidden=512, mp=2, **more):
    """The slices of a rank, without optimizer shards."""
    shapes = {f"decoder.layers.{n}.mlp.linear_fc2.weight": (hidden, 1024 // mp) for n in range(count)}
    return shapes | {"embedding.word_embeddings.weight": (1024 // mp, hidden)} | more


@pytest.mark.parametrize(
    ("tensors", "difference"),
    [
        (layers(count=3), "3 layers"),
        (layers(count=1), "1 layers"),
        (layers(hidden=256), r"as \[512, 256\]"),
        (layers(hidden=1024), "as .1024, 512"),
        (layers(**{"decoder.layers.0.mlp.linear_fc1.lora_B.weight": (8, 8)}), "it has adapters"),
        (layers(**{"decoder.layers.0.mlp.experts.weight1": (8, 8)}), "it has experts"),
    ],
)
def test_without_a_record_the_shapes_must_be_the_jobs(tmp_path, tensors, difference):
    save(tmp_path, 100, tensors=layers())
    assert chosen()["step"] == 100
    save(tmp_path, 500, tensors=tensors)
    with pytest.raises(SetupError, match=difference):
        chosen()


def test_a_run_that_began_again_beats_the_one_it_left(tmp_path):
    save(tmp_path, 100)
    save(tmp_path, 2000)
    later = save(tmp_path, 500, run="_1")
    assert chosen()["checkpoint"] == str(later[0])
    cut(later[3])
    assert chosen()["step"] == 100


def test_in_the_newer_format_the_tracker_shows_what_was_left(tmp_path):
    os.utime(save_iteration(tmp_path, 2000)[0].parent, (0, 0))
    save_iteration(tmp_path, 500)
    (tmp_path / "output/checkpoint/latest_checkpointed_iteration.txt").write_text("500")
    assert chosen(**NEWER)["step"] == 500


def test_a_named_save_wins_until_the_job_has_gone_on_from_it(tmp_path):
    start()
    first = save(tmp_path, 100)
    save(tmp_path, 2000)
    config = named(first[0].name)
    assert chosen(**config)["step"] == dry_run(config)[0]["resume"]["step"] == 100
    start(**config)
    assert chosen(**config)["step"] == chosen()["step"] == 100
    save(tmp_path, 500, run="_1")
    assert chosen(**config)["step"] == chosen()["step"] == 500
    assert chosen(**named("job_rank_0-2000_1"))["step"] == 2000


def test_a_named_save_that_is_damaged_or_absent_is_not_replaced_by_another(tmp_path):
    save(tmp_path, 100)
    cut(save(tmp_path, 500)[2])
    for step in (500, 700):
        with pytest.raises(SetupError, match="the config resumes from"):
            chosen(**named(f"job_rank_0-{step}_1.safetensors"))


def test_going_back_in_the_newer_format_keeps_the_later_saves(tmp_path):
    early = save_iteration(tmp_path, 100)[0].parent
    kept = {path.name: path.read_bytes() for path in save_iteration(tmp_path, 2000)}
    start(load_checkpoint=str(early), resume_training=True, **NEWER)
    assert [path.name for path in early.parent.glob("iteration_*")] == [early.name]
    (moved,) = tmp_path.glob("output/earlier/*/checkpoint/iteration_*")
    assert {path.name: path.read_bytes() for path in moved.iterdir()} == kept


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.none() | st.integers(0, 9), st.integers(0, 2), st.booleans()), min_size=1, max_size=4))
def test_whatever_the_starts_it_goes_on_from_the_last_save_of_the_last_line(tmp_path, history):
    """Each start may name any earlier save, saves a few times, and ends or is killed. Then the folder is copied."""
    shutil.rmtree(tmp_path / "output", ignore_errors=True)
    every, last, runs = [], None, 0
    for name, saves, is_killed in history:
        if name is not None and every:
            start()(1)  # so that the name is new to the job
            last = every[name % len(every)]
        end = start(**named(last[1].name) if name is not None and every else {})
        for _ in range(saves):
            step = 100 + (last[0] if last else 0)
            last = step, save(tmp_path, step, run=f"_{runs}" if runs else "")[0]
            every.append(last)
        runs += bool(saves)
        if not is_killed:
            end()
    for path in tmp_path.glob("output/checkpoint/*/*"):
        os.utime(path, (hash(path.name) % 1000,) * 2)
    assert (chosen() or {}).get("checkpoint") == (str(last[1]) if last else None)


def test_without_sinking_the_step_in_a_name_starts_again(tmp_path):
    save(tmp_path, 100, ending="1_100")
    save(tmp_path, 200, ending="1_200")
    later = save(tmp_path, 300, ending="1_100", run="_1")
    assert (chosen()["step"], chosen()["checkpoint"]) == (300, str(later[0]))


@pytest.mark.parametrize("make", [save, save_iteration])
def test_a_start_without_a_flag_is_refused_and_starting_over_deletes_nothing(tmp_path, make):
    start()
    make(tmp_path, 500)
    before = contents(tmp_path / "output")
    with pytest.raises(SetupError, match=r"--resume.*--start-over"):
        dry_run()
    assert dry_run(start_over=True)[0]["resume"] is None
    assert contents(tmp_path / "output") == before
    start(StartMode.START_OVER)
    (aside,) = tmp_path.glob("output/earlier/*")
    assert {tmp_path / "output" / path.relative_to(aside): data for path, data in contents(aside).items()} == before
    assert chosen() is None


def test_starting_over_does_not_move_what_the_config_loads(tmp_path):
    save(tmp_path, 500)
    with pytest.raises(SetupError, match="would move"):
        dry_run({"load_checkpoint": "output/checkpoint", "load_ckpt_format": "safetensors"}, start_over=True)


def test_an_evaluation_may_use_the_folder_and_leaves_the_strategy(tmp_path):
    end = start()
    save(tmp_path, 500)
    end()
    start(StartMode.FRESH, run_mode="eval")(0)
    shutil.rmtree(tmp_path / "output/strategy")
    assert chosen(**{DP: 2})["set"]["auto_trans_ckpt"]


def test_saves_that_have_vanished_are_no_fresh_start(tmp_path):
    end = start()
    save(tmp_path, 500)
    end()
    shutil.rmtree(tmp_path / "output/checkpoint")
    with pytest.raises(SetupError, match="mounted"):
        chosen()
    assert dry_run()[0]["resume"] is None
    (tmp_path / "output/checkpoint").symlink_to("/no/such/mount")
    with pytest.raises(SetupError, match="/no/such/mount"):
        dry_run()


@pytest.mark.parametrize(("step", "starts_afresh"), [(500, True), (1000, False)])
def test_only_a_cut_in_the_first_save_starts_afresh(tmp_path, step, starts_afresh):
    start(**EVERY_500)
    cut(save(tmp_path, step)[3])
    pieces = contents(tmp_path / "output/checkpoint")
    if starts_afresh:
        start(**EVERY_500)
        assert chosen(**EVERY_500) is None
    else:
        with pytest.raises(SetupError, match="none is whole"):
            chosen(**EVERY_500)
    assert contents(tmp_path / "output/checkpoint") == pieces


def test_a_finished_job_goes_on_only_if_it_has_changed(tmp_path):
    end = start()
    save(tmp_path, 500)
    end(0, is_complete=True)
    assert chosen()["finished"]
    assert not chosen(**{"runner_config.epochs": 7})["finished"]


def test_the_history_of_the_last_release_becomes_the_record(tmp_path):
    """This file is as that release wrote it: a start on mp 2, and one on mp 1 that was cut off in its resharding."""
    layout = {"ranks": 8, "mp": 2, "cp": 1, "pp": 1, "ep": 1, "optimizer level": 1, "optimizer shards": -1}
    layout |= {"optimizer threshold": 64, "whole vocabulary": False}
    history = [
        {"step": 0, "time": 1798599192.25, "layout": layout, "strategy": "strategy-0123abcd"},
        {"step": 500, "time": 1798599392.5, "layout": layout | {"mp": 1}, "strategy": None},
    ]
    save(tmp_path, 500)
    shutil.move(tmp_path / "output/strategy", tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "output/resume/strategy-0123abcd")
    (tmp_path / "output/resume/history.json").write_text(json.dumps({"format": 1, "starts": history}))
    other = {DP: 8, MP: 1}
    assert "mp was 2, and is now 1" in dry_run(other, resume=True)[1]
    start(**other)
    stored = record_in(tmp_path)
    assert (stored["version"], (tmp_path / "output/resume/history.json").exists()) == (1, False)
    assert [{name: each[name] for name in history[0]} for each in stored["starts"][:2]] == history
    copy = tmp_path / chosen(**other)["set"]["src_strategy_path_or_dir"]
    assert sorted(contents(copy).values()) == sorted(contents(tmp_path / "old").values())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["ranks", "a"]), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["job", "starts"]), st.integers(0, 20), JSON)
def test_a_damaged_record_gives_a_message_or_the_right_save(tmp_path, part, field, value):
    shutil.rmtree(tmp_path / "output", ignore_errors=True)
    start()
    save(tmp_path, 500)
    stored = record_in(tmp_path)
    entry = stored["job"] if part == "job" else stored["starts"][0]
    entry[list(entry)[field % len(entry)]] = value
    (tmp_path / "output/msctx_run.json").write_text(json.dumps(stored))
    try:
        assert chosen()["step"] == 500
    except MsctxError as error:
        assert "output" in str(error)


@pytest.mark.parametrize("metadata", [{"storage_data": {"a": 3}}, {"storage_data": []}, []])
def test_odd_metadata_makes_a_save_damaged(tmp_path, metadata):
    save_iteration(tmp_path, 100, global_batch_size=0)
    save_iteration(tmp_path, 500)[-2].write_text(json.dumps(metadata))
    assert chosen(**NEWER)["step"] == 100


def test_a_ramp_up_keeps_its_target(tmp_path, job):
    changes = {"checkpoint": {"save_path": "output/checkpoint"}, "training.steps": 1000}
    changes |= {"training.global_batch_size": 64, "training.rampup_batch_size": [16, 16, 6400]}
    write_yaml(job, small_job("pynative", changes))
    save_iteration(tmp_path, 50, global_batch_size=16)
    assert "training.global_batch_size" not in chosen()["set"]


def test_a_save_of_adapters_is_whole_only_with_its_manifest(tmp_path, job):
    (tmp_path / "base").mkdir()
    saving = {"save_path": "output/checkpoint", "save_trainable_only": True, "base_load_path": "base"}
    lora = {"lora_rank": 8, "target_modules": ".*linear_qkv"}
    write_yaml(job, small_job("pynative", {"checkpoint": saving, "lora_config": lora, "training.steps": 1000}))
    (save_iteration(tmp_path, 100)[0].parent / "mindformers_adapter_config.json").write_text('{"format": "v1"}')
    save_iteration(tmp_path, 500)
    assert chosen()["step"] == 100


def test_with_the_health_check_it_takes_what_mindformers_takes(tmp_path):
    save_iteration(tmp_path, 100, ckpt_status=0)
    save_iteration(tmp_path, 200, ckpt_status=1)
    save_iteration(tmp_path, 300, ckpt_status=None)
    health = {"monitor_config.health_checkpoint.embedding_local_norm_threshold": 1.0}
    assert (chosen(**NEWER)["step"], chosen(**NEWER, **health)["step"]) == (300, 100)


def test_another_sink_size_is_refused(tmp_path):
    save(tmp_path, 500, ending="250_2", epoch_num=250)
    sinking = {"runner_config.sink_mode": True}
    assert chosen(**sinking, **{"runner_config.sink_size": 2})["step"] == 500
    with pytest.raises(SetupError, match=r"go back to `runner_config\.sink_size: 2`"):
        chosen(**sinking, **{"runner_config.sink_size": 1})


def test_mindformers_1_7_has_its_own_keys_for_the_newer_format(tmp_path, monkeypatch):
    monkeypatch.setattr("msctx.rules.target.installed_release", lambda: "1.7")
    save_iteration(tmp_path, 500)
    assert chosen(**{"callbacks.0.use_legacy_format": False})["set"]["ckpt_use_legacy_format"] is False


def test_two_pynative_files_with_their_own_save_folders_do_not_meet(tmp_path, job):
    for name, layers_ in (("a", 2), ("b", 4)):
        changes = {"checkpoint": {"save_path": f"output/{name}"}, "model.num_hidden_layers": layers_}
        write_yaml(job, small_job("pynative", changes))
        start()
    assert len(list(tmp_path.glob("output/*/msctx_run.json"))) == 2
    assert api.check("job.yaml", resume=True).ok
