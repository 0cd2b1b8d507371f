"""MindFormers' models that are built from its Megatron-like core: `use_legacy: false`."""

from types import MappingProxyType

from msctx.config import Config
from msctx.config.tree import lookup
from msctx.dialects.base import Dialect


class Mcore(Dialect):
    name = "mcore"
    has_trainer = True
    model_defaults = MappingProxyType({"params_dtype": "float32", "seq_length": 4096})
    stray_sections = ("parallelism",)

    @classmethod
    def describes(cls, config: Config) -> bool:
        return lookup(config.tree, "use_legacy") is False
