"""MindFormers' own callback writes the saves, and its own trainer opens the one that `--resume` chose."""

import os
import re
import shutil

import pytest

from msctx import api
from tests.rehearsal.test_evidence import write_job
from tests.support import needs_mindformers, rehearse

pytestmark = [needs_mindformers, pytest.mark.slow]
# A dry run computes no step, so this calls the callback itself, on the compiled network.
SAVES_TWICE = """
import os, mindspore as ms
from mindformers import CheckpointMonitor, MindFormerConfig, Trainer, build_context
from mindformers.trainer import base_trainer
from mindspore.train.callback import _InternalCallbackParam

def save(model, epochs, dataset, callbacks, sink_size, **_):
    model.build(dataset, sink_size=sink_size, epoch=epochs)
    saver = next(each for each in callbacks if isinstance(each, CheckpointMonitor))
    network, optimizer = model._train_network, model._network.optimizer
    for step in (1, 2):
        optimizer.global_step.set_data(ms.Tensor([step], ms.int32))
        facts = dict(cur_step_num=step, cur_epoch_num=step, batch_num=1, net_outputs=(0, 0, ms.Tensor(1.0)))
        facts |= dict(train_network=network, network=model._network, optimizer=optimizer)
        saver.step_end(ms.RunContext(_InternalCallbackParam(facts)))

ms.Model.train = save
base_trainer.transform_and_load_checkpoint = lambda *_, **__: None  # rank 1 would wait for rank 0
config = MindFormerConfig(os.environ["MSCTX_CONFIG"])
build_context(config)
Trainer(config).train()
"""


def settings(changes):
    return [word for change in changes for word in ("--set", change)]


def with_saves(folder, ranks, *changes, family="qwen3"):
    """Steps 1 and 2, where a job would have left them."""
    write_job(folder, family, task="finetune", ranks=ranks)
    (folder / "save.py").write_text(SAVES_TWICE)
    changes = [*changes, "callbacks.1.save_checkpoint_steps=1"]
    for rank in range(ranks):
        (result,) = rehearse(folder, "job.yaml", "--rank", rank, *settings(changes), "--", "save.py")
        assert result["passed"], result
        for name in ("checkpoint", "strategy"):
            made = os.path.join(os.path.dirname(result["log"]), name)
            if os.path.isdir(made):
                shutil.copytree(made, folder / "output/job" / name, dirs_exist_ok=True)


def resumed(folder, *changes):
    (rank,) = rehearse(folder, "job.yaml", "--resume", "--rank", 0, *settings(changes))
    assert rank["passed"], rank
    assert (rank["weights"]["loaded"], rank["weights"]["missing"]) == (rank["weights"]["total"], [])
    assert not api.diagnose(rank["log"]).findings
    with open(rank["log"]) as log:
        return log.read()


def cut(folder, pattern):
    path = max(folder.glob(f"output/job/checkpoint/{pattern}"))
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(("ranks", "format"), [(2, "safetensors"), (2, "ckpt"), (1, "safetensors")])
def test_it_goes_on_from_the_last_whole_save(tmp_path, ranks, format):
    saves_as = f"callbacks.1.checkpoint_format={format}"
    with_saves(tmp_path, ranks, saves_as, family="llama" if format == "ckpt" else "qwen3")  # mcore saves no .ckpt
    cut(tmp_path, f"rank_{ranks - 1}/*-2_1.{format}")
    if format == "ckpt":  # the log does not say which one is read, so the wrong one must be unreadable
        cut(tmp_path, "rank_0/*-2_1.ckpt")
    log = re.sub("MindIO preloading.*", "", resumed(tmp_path, saves_as))  # it only fills a cache, from the last file
    assert (f"finetune_rank_0-1_1.{format}" in log, "-2_1." in log) == (True, False)


@pytest.mark.parametrize("prefix", ["finetune", "qwen2.5"])
def test_it_reshards_for_another_layout(tmp_path, prefix):
    named = f"callbacks.1.prefix={prefix}"
    with_saves(tmp_path, 2, named)
    cut(tmp_path, "rank_1/*-2_1.safetensors")
    layout = ["parallel_config.data_parallel=2", "parallel_config.model_parallel=2"]
    log = resumed(tmp_path, named, *layout)
    assert ("unified" in log, "-2_1." in log) == (True, False)


def test_it_opens_the_newer_format(tmp_path):
    with_saves(tmp_path, 1, "use_legacy_format=false")
    cut(tmp_path, "iteration_*2/*opt*.safetensors")
    log = resumed(tmp_path, "use_legacy_format=false")
    assert ("'initial_step': 1," in log, "All Optimizer parameters are loaded" in log) == (True, True)


PICKS_UNDER_FAULT_TOLERANCE = """
import os
del os.environ["MS_ENABLE_TFT"]  # MindIO needs a device
from mindformers import MindFormerConfig, build_context
from mindformers.trainer.base_trainer import BaseTrainer

config = MindFormerConfig(os.environ["MSCTX_CONFIG"])
build_context(config)
config.checkpoint = MindFormerConfig(load_path=config.load_checkpoint)
print("PICKED", os.path.realpath(BaseTrainer.resume_ckpt_path_with_strategy(config)))
"""


def test_under_fault_tolerance_mindformers_picks_the_save_that_we_name(tmp_path, monkeypatch):
    with_saves(tmp_path, 2)
    cut(tmp_path, "rank_1/*-2_1.safetensors")
    (tmp_path / "pick.py").write_text(PICKS_UNDER_FAULT_TOLERANCE)
    monkeypatch.setenv("MS_ENABLE_TFT", "{TTP:1}")
    (rank,) = rehearse(tmp_path, "job.yaml", "--resume", "--rank", 1, "--", "pick.py")
    with open(rank["log"]) as log:
        assert re.search(r"PICKED .*/output/job/checkpoint/rank_1/finetune_rank_1-1_1.safetensors", log.read()), rank
