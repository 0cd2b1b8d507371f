"""A file or a dict becomes a frozen Config, each value knowing where it came from."""

from msctx.config.config import Config, UnknownValue
from msctx.config.loading import Source, load_config, read_config
from msctx.config.schema.kinds import Mode, ParallelMode

__all__ = ["Config", "Mode", "ParallelMode", "Source", "UnknownValue", "load_config", "read_config"]
