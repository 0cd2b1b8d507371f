"""Runs many small jobs on the CPU for the price of one import of MindFormers.

python -m tests.cpu.forks numbers CONFIG FOLDER [CONFIG FOLDER]...   writes CONFIG.numbers.json for each
python -m tests.cpu.forks train CONFIG...                            writes CONFIG.steps.npz for each
"""

import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np


def in_a_fork(config, work):
    child = os.fork()
    if not child:
        log = os.open(f"{config}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(Path(config).parent)
        try:
            work()
        except BaseException:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(0)
    os.waitpid(child, 0)


def numbers(config, folder):
    from msctx.rehearsal.numbers.child import answer
    from msctx.rehearsal.numbers.request import Request

    result = Path(f"{config}.numbers.json")
    result.unlink(missing_ok=True)
    in_a_fork(config, lambda: answer(Request(str(config), 1, str(folder), [], str(result))))
    return json.loads(result.read_text()) if result.exists() else {"unproven": "crashed"}


def train(path):
    """Keeps each step's batch, loss and learning rate, and the adapters as they start."""
    import mindspore as ms
    from mindformers import MindFormerConfig, Trainer, build_context

    from tests.cpu import operators

    kept = {}

    class Recorder(ms.Callback):
        def on_train_begin(self, run):
            for parameter in run.original_args().train_network.network.trainable_params():
                if "lora" in parameter.name:
                    kept[parameter.name] = parameter.asnumpy().copy()

        def on_train_step_end(self, run):
            step = run.original_args()
            loss, _, _, rate = step.net_outputs[:4]
            for name, value in zip(["loss", "rate", *columns], [loss, rate, *step.train_dataset_element], strict=True):
                kept.setdefault(name, []).append(value.asnumpy().copy())

    operators.install()
    config = MindFormerConfig(path)
    columns = list(config.train_dataset.input_columns)
    build_context(config)
    ms.device_context.cpu.op_tuning.threads_num(1)
    Trainer(config, callbacks=Recorder()).train()
    np.savez(f"{path}.steps.npz", **kept)


def import_mindformers():
    os.environ["MS_JIT"] = "0"
    import mindformers  # noqa: F401


if __name__ == "__main__":
    kind, *words = sys.argv[1:]
    import_mindformers()
    if kind == "numbers":
        for config, folder in zip(words[::2], words[1::2], strict=True):
            numbers(config, folder)
    else:
        for config in words:
            in_a_fork(config, lambda config=config: train(config))
