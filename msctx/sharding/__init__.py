"""Applies a policy to a user's own network."""

from msctx.sharding.axis import Axis
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.sequence_parallel import SplitSequence
from msctx.sharding.split_channels import NormOverSplit, PerHead, SplitGroups, SplitHeads, SplitVocabulary
from msctx.sharding.style import Divide, Replace, Style, register_style
from msctx.sharding.tensor_parallel import Column, Row

__all__ = [
    "Axis",
    "Column",
    "Divide",
    "NormOverSplit",
    "PerHead",
    "Policy",
    "PolicyError",
    "Replace",
    "Row",
    "SplitGroups",
    "SplitHeads",
    "SplitSequence",
    "SplitVocabulary",
    "Style",
    "register_style",
]
