"""Which save `--resume` takes, in folders as a cut-off job leaves them."""

import os

import mindspore as ms
import pytest

from msctx.diagnostics import SetupError
from msctx.system.ckpt import ckpt
from tests.run.resume.folders import DP, MP, chosen, contents, cut, save, save_iteration, start
from tests.support import msctx, small_job, write_yaml

pytestmark = pytest.mark.usefixtures("job")


def test_with_no_save_it_starts_afresh():
    assert chosen() is None


@pytest.mark.parametrize("damage", [cut, os.unlink, lambda path: os.truncate(path, 0)], ids=["cut", "absent", "empty"])
@pytest.mark.parametrize("rank", [0, 5, 7])
def test_a_step_that_one_rank_lacks_is_passed_over(tmp_path, damage, rank):
    save(tmp_path, 90)
    whole = save(tmp_path, 500)
    damage(save(tmp_path, 1000)[rank])
    before = contents(tmp_path)
    resume = chosen()
    assert (resume["step"], resume["checkpoint"]) == (500, str(whole[0]))
    assert (resume["set"]["resume_training"], resume["set"]["load_checkpoint"]) == (
        whole[0].name,
        str(whole[0].parents[1]),
    )
    assert not resume["set"].get("auto_trans_ckpt")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["check", "show", "rehearse"])
def test_saves_that_are_all_damaged_are_an_error(tmp_path, command):
    cut(save(tmp_path, 500)[3])
    result = msctx(command, "job.yaml", "--resume")
    assert result.returncode == 1
    assert "job_rank_3-500_1.safetensors" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert "internal-error" not in result.stdout


def test_the_last_ranks_are_missed_although_they_have_no_folder(tmp_path):
    save(tmp_path, 500)
    for rank in (6, 7):
        (tmp_path / f"output/checkpoint/rank_{rank}").rename(tmp_path / f"elsewhere_{rank}")
    with pytest.raises(SetupError, match="rank 6-7 of 8 did not save it"):
        chosen()


def test_a_step_that_no_one_run_saved_whole_is_passed_over(tmp_path):
    save(tmp_path, 500)
    save(tmp_path, 1000, range(7))
    save(tmp_path, 1000, range(1, 8), run="_1")
    assert chosen()["step"] == 500


def test_fewer_cards_reshard_and_keep_the_global_batch(tmp_path):
    save(tmp_path, 500)
    changes = chosen(**{DP: 2})["set"]
    assert (changes["auto_trans_ckpt"], changes["runner_config.gradient_accumulation_steps"]) == (True, 8)
    assert changes["src_strategy_path_or_dir"].startswith(str(tmp_path / "output/resume/strategy-"))


def test_a_global_batch_that_cannot_be_kept_is_refused(tmp_path):
    save(tmp_path, 500)
    with pytest.raises(SetupError, match="global batch is 16"):
        chosen(**{DP: 32})


def test_resharding_without_the_old_strategy_is_refused(tmp_path):
    save(tmp_path, 500)
    (tmp_path / "output/strategy/ckpt_strategy_rank_2.ckpt").unlink()
    with pytest.raises(SetupError, match="no longer holds the strategy"):
        chosen(**{DP: 2})


def test_the_old_strategy_outlives_a_resharding_that_was_cut_off(tmp_path):
    other = {DP: 8, MP: 1}
    start()
    save(tmp_path, 500)
    start(**other)
    for path in (tmp_path / "output/strategy").iterdir():
        path.write_text("the new layout's")
    copy = chosen(**other)["set"]["src_strategy_path_or_dir"]
    assert sorted(contents(tmp_path / copy).values()) == [f"strategy of {rank}".encode() for rank in range(8)]
    save(tmp_path, 1000, run="_1")
    assert not chosen(**other)["set"].get("auto_trans_ckpt")
    assert chosen()["set"]["auto_trans_ckpt"]


@pytest.mark.parametrize("file", range(6))
@pytest.mark.parametrize("damage", [cut, os.unlink])
def test_the_newer_format_needs_every_file(tmp_path, file, damage):
    whole = save_iteration(tmp_path, 500)
    damage(save_iteration(tmp_path, 1000)[file])
    changes = chosen(use_legacy_format=False)["set"]
    assert (changes["load_checkpoint"], changes["resume_training"]) == (str(whole[0].parent), True)


def test_a_later_save_in_the_other_format_is_not_ignored(tmp_path):
    save(tmp_path, 500)
    save_iteration(tmp_path, 1000)
    with pytest.raises(SetupError, match="another format"):
        chosen()


def test_the_pynative_trainer_gets_its_own_keys(tmp_path, job):
    write_yaml(
        job, small_job("pynative", {"checkpoint.save_path": "output/checkpoint", "checkpoint.no_load_optim": True})
    )
    whole = save_iteration(tmp_path, 500)
    assert chosen()["set"] == {"checkpoint.load_path": str(whole[0].parent), "checkpoint.no_load_optim": False}


@pytest.mark.parametrize("crc_check", [False, True])
def test_a_ckpt_file_is_read_as_mindspore_wrote_it(tmp_path, crc_check):
    path = tmp_path / "a.ckpt"
    ms.save_checkpoint(ms.nn.Dense(300, 7), str(path), append_dict={"step_num": 12}, crc_check=crc_check)
    shapes = {name: value.shape for name, value in ms.load_checkpoint(str(path)).items()}
    assert {name: tensor.shape for name, tensor in ckpt(path).items()} == shapes
    cut(path)
    with pytest.raises(ValueError, match="truncated"):
        ckpt(path)
