"""MindFormers' models that are built from its Megatron-like core: `use_legacy: false`."""

from types import MappingProxyType

from msctx.config import Config
from msctx.config.tree import lookup
from msctx.dialects.base import Dialect
from msctx.dialects.parts import parts_of
from msctx.sections.part import Part, Parts


class Mcore(Dialect):
    name = "mcore"
    has_trainer = True
    model_defaults = MappingProxyType({"params_dtype": "float32", "seq_length": 4096})
    stray_sections = ("parallelism",)

    @classmethod
    def describes(cls, config: Config) -> bool:
        return lookup(config.tree, "use_legacy") is False

    def parts(self) -> Parts:
        model = Part("mcore_config", self.model_section, self.config, "model_type")
        return parts_of(self.config, model, Part("mcore_models", self.model_section, self.config, "architectures"))
