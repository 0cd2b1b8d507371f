"""MindFormers 2's PyNative trainer on a rehearsal's config; without hyper-parallel, only its loader."""

import sys
from importlib.util import find_spec
from pathlib import Path

from msctx.dialects.pynative_loader import loader_in


def run(config: str, steps: int) -> None:
    package = find_spec("mindformers")
    assert package and package.origin
    if not find_spec("hyper_parallel"):
        loader_in(Path(package.origin).parent).load_from_yaml(config)
        return
    from mindformers.pynative.trainer import Trainer
    from mindspore import runtime

    trainer = Trainer(config=config)
    runtime.synchronize()
    if steps:
        trainer.train()
        runtime.synchronize()


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
