"""Take MindFormers through a job that the shared training driver cannot: inference, or a PyNative file.

    real_stack.py CONFIG WORLD_SIZE

It stops once MindFormers has checked the config and built and split the model.
"""

import os
import sys

import yaml

path, world_size = sys.argv[1:]
os.environ.update(RANK_SIZE=world_size, RANK_ID="0", MS_SIMULATION_LEVEL="0")


def infer():
    from mindformers import MindFormerConfig, build_context
    from mindformers.core.parallel_config import build_parallel_config
    from mindformers.tools.check_rules import check_rules

    config = MindFormerConfig(path)
    build_context(config)
    build_parallel_config(config)
    check_rules(config, mode=config.run_mode)


def train_eagerly():
    from mindformers.pynative.trainer import Trainer

    class UpToTheModel(Trainer):
        def _apply_parallelism(self, *arguments):
            super()._apply_parallelism(*arguments)
            print("DRY RUN: passed", flush=True)
            sys.exit()

    os.environ.update(MS_WORKER_NUM=world_size, MS_SIMULATION_LEVEL="1")
    UpToTheModel(config=path)


with open(path) as file:
    is_pynative = "parallelism" in yaml.safe_load(file)
train_eagerly() if is_pynative else infer()
print("DRY RUN: passed")
