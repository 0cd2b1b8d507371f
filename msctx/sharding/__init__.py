"""Applies a policy to a user's own network."""

from msctx.sharding.axis import Axis
from msctx.sharding.policy import Policy, PolicyError
from msctx.sharding.styles.sequence_parallel import SplitSequence
from msctx.sharding.styles.split_channels import NormOverSplit, PerHead, SplitGroups, SplitHeads, SplitVocabulary
from msctx.sharding.styles.style import Divide, Replace, Style, register_style
from msctx.sharding.styles.tensor_parallel import Column, Row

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
