"""MindFormers 2's PyNative trainer on a rehearsal's config; without hyper-parallel, only its loader."""

import sys
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from msctx.system.files import write_json

LOADED_WEIGHTS = "loaded_weights.json"


def loader_in(package: Path) -> Any:
    """Returns `TrainConfig`. The packages above it would import MindSpore and hyper-parallel, so they stay empty."""
    for name in ("", ".pynative", ".tools", ".tools.check_rules"):
        module = sys.modules[f"mindformers{name}"] = ModuleType(f"mindformers{name}")
        module.__path__ = [str(package.joinpath(*name.split(".")))]
    vars(module)["check_yaml_depth_before_loading"] = lambda _: None  # a rule checks that
    return import_module("mindformers.pynative.config").TrainConfig


def run(config: str, steps: int) -> None:
    package = find_spec("mindformers")
    assert package and package.origin
    if not find_spec("hyper_parallel"):
        loader_in(Path(package.origin).parent).load_from_yaml(config)
        return
    from mindformers.pynative.trainer import Trainer
    from mindspore import runtime

    from msctx.rehearsal.observers.weights import WeightRecorder

    recorder = WeightRecorder()
    recorder.attach()
    trainer = Trainer(config=config)
    runtime.synchronize()
    checkpoint = trainer.config.checkpoint
    loads = bool(checkpoint.load_path or getattr(checkpoint, "base_load_path", None))
    take_steps = trainer._inner_train_loop

    def after_loading() -> None:
        if loads:
            parameters = [each for stage in trainer.model for each in stage.get_parameters()]
            weights = recorder.weights(parameters, freezes=getattr(trainer.config, "lora_config", None) is not None)
            write_json(Path(config).with_name(LOADED_WEIGHTS), asdict(weights))
        if steps:
            take_steps()

    if steps or loads:  # it loads as it begins to train
        trainer._inner_train_loop = after_loading
        trainer.train()
        runtime.synchronize()


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
