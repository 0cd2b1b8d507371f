"""The ways to write a job. Each reads a config into the typed sections, and writes changes back as its own keys."""

from msctx.dialects.base import Dialect
from msctx.dialects.graph import Custom, Legacy, Mcore
from msctx.dialects.pynative import PyNative
from msctx.dialects.reading import DIALECTS, communicates, make_job

__all__ = [
    "ANY_TRAINER",
    "DIALECTS",
    "GRAPH_TRAINER",
    "Custom",
    "Dialect",
    "Legacy",
    "Mcore",
    "PyNative",
    "communicates",
    "make_job",
]

GRAPH_TRAINER = tuple(dialect for dialect in DIALECTS if dialect.has_trainer)
ANY_TRAINER: tuple[type[Dialect], ...] = (*GRAPH_TRAINER, PyNative)
