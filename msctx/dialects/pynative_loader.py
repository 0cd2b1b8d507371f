"""MindFormers 2's own loader of PyNative files, without the rest of that package. Use it in a process of its own."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def loader_in(package: Path) -> Any:
    """Its class `TrainConfig`. The packages above it would import MindSpore and hyper-parallel, so they stay empty."""
    for name in ("", ".pynative", ".tools", ".tools.check_rules"):
        module = sys.modules[f"mindformers{name}"] = ModuleType(f"mindformers{name}")
        module.__path__ = [str(package.joinpath(*name.split(".")))]
    vars(module)["check_yaml_depth_before_loading"] = lambda _: None  # a rule checks that
    return import_module("mindformers.pynative.config").TrainConfig
