"""The ways to write a job. Each reads a config into the typed sections."""

from msctx.config import Config
from msctx.dialects.base import Dialect
from msctx.dialects.custom import Custom
from msctx.dialects.legacy import Legacy
from msctx.dialects.mcore import Mcore
from msctx.dialects.pynative import PyNative

__all__ = ["DIALECTS", "GRAPH_TRAINER", "Custom", "Dialect", "Legacy", "Mcore", "PyNative", "dialect_of"]

DIALECTS: tuple[type[Dialect], ...] = (PyNative, Custom, Mcore, Legacy)  # the first that describes a config has it
GRAPH_TRAINER = tuple(dialect for dialect in DIALECTS if dialect.has_trainer)


def dialect_of(config: Config) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.describes(config))(config)
