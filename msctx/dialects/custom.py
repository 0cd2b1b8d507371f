"""A config for a network of the user's own, which MindFormers' rules do not bind."""

from msctx.config import Config
from msctx.dialects.base import Dialect


class Custom(Dialect):
    name = "custom"

    @classmethod
    def describes(cls, config: Config) -> bool:
        return not any(key in config for key in (cls.model_section, "pretrained_model_dir", "trainer.type"))
