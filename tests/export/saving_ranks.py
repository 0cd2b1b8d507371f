"""Every rank of a dry run loads the job's weights and saves them, with MindFormers' own code. msctx plays no part.

    saving_ranks.py CONFIG WORLD_SIZE

Adapters get known values before they are sliced, which go to adapters.npz. All weights must be float32, since a
cast on the simulated device gives zeros.
"""

import multiprocessing
import os
import sys
import traceback
import zlib

path, world_size = sys.argv[1], int(sys.argv[2])
os.environ.update(RANK_SIZE=str(world_size), MS_SIMULATION_LEVEL="0")

from msctx.rehearsal.simulator import let_callback_threads_sleep, name_chip  # noqa: E402
from msctx.system.imports import replace_everywhere  # noqa: E402

name_chip("910B3")
let_callback_threads_sleep()

import mindspore as ms  # noqa: E402
import numpy as np  # noqa: E402
from mindformers import CheckpointMonitor, MindFormerConfig, Trainer, build_context  # noqa: E402
from mindformers.checkpoint import reshard  # noqa: E402
from mindformers.trainer.base_trainer import BaseTrainer  # noqa: E402
from mindspore.train.callback import _InternalCallbackParam  # noqa: E402


def fill_adapters(trainer):
    known = {}
    for parameter in trainer.network.get_parameters():
        if "lora" in parameter.name:
            draw = np.random.default_rng(zlib.crc32(parameter.name.encode()))
            known[parameter.name] = (draw.integers(-8, 9, parameter.shape) / 64).astype(np.float32)
            parameter.set_data(ms.Tensor(known[parameter.name]))
    if os.environ["RANK_ID"] == "0":
        np.savez("adapters.npz", **known)


def load_on_host(*args, **options):
    """The newer format's loader slices and reshapes on the device, which gives zeros here. It stacks experts itself."""
    tensors = ms.load_checkpoint(*args, **options)
    return {name: tensor if ".experts." in name else tensor.asnumpy() for name, tensor in tensors.items()}


def save(model, epochs, dataset, callbacks, sink_size, **_):
    """A dry run computes no step, so this calls the callback itself, on the compiled network."""
    model.build(dataset, sink_size=sink_size, epoch=epochs)
    saver = next(each for each in callbacks if isinstance(each, CheckpointMonitor))
    step = saver.save_checkpoint_steps
    facts = {"cur_step_num": step, "cur_epoch_num": step, "batch_num": 1, "net_outputs": (0, 0, ms.Tensor(1.0))}
    facts |= {"train_network": model._train_network, "network": model._network, "optimizer": model._network.optimizer}
    saver.step_end(ms.RunContext(_InternalCallbackParam(facts)))


def run_rank(rank):
    os.environ["RANK_ID"] = str(rank)
    try:
        config = MindFormerConfig(path)
        config.train_dataset.data_loader.use_broadcast_data = False  # a dry run sends only zeros
        build_context(config)
        Trainer(config).train()
    except BaseException:
        traceback.print_exc()
        meeting.abort()
        os._exit(1)
    os._exit(0)


meeting = multiprocessing.Barrier(world_size)
for name in ("barrier", "barrier_world"):  # a dry run's own wait for nobody
    replace_everywhere("mindformers", name, lambda _: lambda *_, **__: meeting.wait())
reshard.ms_load_checkpoint = load_on_host
ms.Model.train = save
BaseTrainer.count_parameters = fill_adapters
ranks = [os.fork() or run_rank(rank) for rank in range(world_size)]
sys.exit(max([os.waitpid(rank, 0)[1] for rank in ranks]) and 1)
