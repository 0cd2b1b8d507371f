"""What MS_ENABLE_TFT, such as `{TTP:1,ARF:1}`, turns on of MindSpore's fault tolerance."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class FaultTolerance:
    features: frozenset[str]

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "FaultTolerance":
        return cls(frozenset(re.findall(r"(\w+):1", environ.get("MS_ENABLE_TFT", ""))))

    @property
    def is_on(self) -> bool:
        """The survivors of a failure then need time to save."""
        return bool(self.features)

    @property
    def changes_the_trainer(self) -> bool:
        """MindFormers then needs `sink_size: 1`, and picks the save to resume from by itself."""
        return not self.features.isdisjoint({"TTP", "UCE", "ARF", "HCCE"})

    @property
    def restarts_ranks(self) -> bool:
        return not self.features.isdisjoint({"ARF", "RSC"})

    @property
    def replaces_one_rank(self) -> bool:
        """The others wait for it, and keep their state."""
        return "ARF" in self.features
