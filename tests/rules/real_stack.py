"""Take MindFormers through an inference job, which the shared training driver cannot.

    real_stack.py CONFIG WORLD_SIZE

It runs MindFormers' checks of the config, and builds no model.
"""

import os
import sys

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


infer()
print("DRY RUN: passed")
