"""Take MindFormers through a job that the shared training driver cannot: inference, or a PyNative file.

    real_stack.py CONFIG WORLD_SIZE

It runs MindFormers' checks of the config, and builds no model.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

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
    config.metric = None
    check_rules(config, mode=config.run_mode)


def train_eagerly():
    """The PyNative trainer's package `hyper_parallel` is not published, so only its guards can run."""
    sys.meta_path.append(AbsentPackage())
    from mindformers.pynative.config import TrainConfig
    from mindformers.pynative.distributed.parallel_dims import ParallelDims
    from mindformers.pynative.distributed.pipeline_parallel import PpLayerSetting
    from mindformers.pynative.trainer import Trainer

    trainer = object.__new__(Trainer)
    config = trainer.config = TrainConfig.load_from_yaml(path)
    trainer.world_size, trainer.global_batch_size = int(world_size), config.training.global_batch_size
    trainer.is_inference = trainer.dynamic_batch_enabled = False
    trainer._compute_data_parallel_size()
    ParallelDims.from_config(config.parallelism, int(world_size))
    PpLayerSetting(config.model.num_hidden_layers, config.parallelism)


class AbsentPackage:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith("hyper_parallel") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: type(name, (MagicMock,), {})


with open(path) as file:
    is_pynative = "parallelism" in yaml.safe_load(file)
train_eagerly() if is_pynative else infer()
print("DRY RUN: passed")
