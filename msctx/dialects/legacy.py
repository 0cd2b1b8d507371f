"""MindFormers' older models, each with code of its own: `use_legacy: true`, which is the default."""

from types import MappingProxyType

from msctx.dialects.base import Dialect


class Legacy(Dialect):
    name = "legacy"
    has_trainer = True
    model_defaults = MappingProxyType({"params_dtype": "float16"})
    stray_sections = ("parallelism",)
