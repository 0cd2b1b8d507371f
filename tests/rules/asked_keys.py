"""`asked_keys.py CONFIG OUTPUT` trains on the CPU, and writes each dotted key that MindFormers looks up meanwhile."""

import json
import os
import sys

os.environ["MS_JIT"] = "0"

from mindformers import MindFormerConfig, Trainer, build_context
from mindformers.tools.register.config import DictConfig

from tests.cpu import operators

operators.install()
config = MindFormerConfig(sys.argv[1])
sections = {}
written = set()
asked = set()


def note_sections(section, key):
    sections[id(section)] = key
    for name, value in section.items():
        if isinstance(value, dict):
            note_sections(value, f"{key}{name}.")


def noting(method, keys):
    def noted(section, name, *args):
        is_mindformers = "mindformers" in sys._getframe(1).f_code.co_filename
        if id(section) in sections and is_mindformers and not str(name).startswith("_"):
            key = f"{sections[id(section)]}{name}"
            if key not in written:
                keys.add(key)
        return method(section, name, *args)

    return noted


note_sections(config, "")
DictConfig.__getattr__ = noting(DictConfig.__getattr__, asked)
DictConfig.get = noting(dict.get, asked)
DictConfig.__setattr__ = noting(DictConfig.__setattr__, written)
build_context(config)
Trainer(config).train()
with open(sys.argv[2], "w") as file:
    json.dump(sorted(asked), file)
