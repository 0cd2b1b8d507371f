"""The frozen Config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from msctx.config.schema.kinds import Mode, ParallelMode
from msctx.config.schema.options import OPTIONS, TOP_LEVEL_KEYS
from msctx.config.tree import Tree, freeze, leaves, lookup, nested, thaw
from msctx.diagnostics import DEFAULT, Diagnostic, Origin, to_yaml

OVERRIDE = Origin("override")
WRITTEN_BACK = ("local_rank", "device_num")

_PYNATIVE_DEFAULTS = {
    "use_parallel": True,
    "use_legacy": False,
    "context.mode": Mode.PYNATIVE_MODE,
    "parallel.parallel_mode": ParallelMode.STAND_ALONE,
}
_PYNATIVE_SIGNS = ("parallelism", "training", "lr_scheduler", "model.model_type", "train_dataset.dataloader")
_GRAPH_SIGNS = ("parallel_config", "runner_config", "lr_schedule", "model.model_config", "trainer", "runner_wrapper")
_JOB_SIGNS = ("run_mode", "use_parallel", "use_legacy", "trainer.type", "model.model_config", "msctx")
# Stored configs may ignore a rule under a name that it no longer has.
_RULES_OF_VERSION_1 = {
    "pynative-heads": ("heads-per-rank", "kv-heads-per-rank", "ulysses-heads"),
    "pynative-expert-degree": ("expert-degree",),
    "pynative-unread": ("unread-key",),
    "stray-section": ("unread-key",),
}


class UnknownValue(LookupError):
    """The config lacks a value, or holds one that was refused. Whatever needs it cannot be decided."""


@dataclass(frozen=True, eq=False)
class Config:
    """A normalised config, read by dotted key: `config["context.mode"]`. An unset key gives None."""

    tree: Mapping[Any, Any]
    path: str | None = None
    origins: Mapping[str, Origin] = field(default_factory=dict, repr=False)
    problems: tuple[Diagnostic, ...] = field(default=(), repr=False)
    refused: frozenset[str] = field(default=frozenset(), repr=False)
    written: Mapping[Any, Any] = field(default_factory=dict, repr=False)  # the tree before it was normalised
    files: tuple[str, ...] = field(default=(), repr=False)  # its own, and its bases

    def __getitem__(self, key: str) -> Any:
        if self.refused and any(f"{key}.".startswith(f"{bad}.") for bad in self.refused):
            raise UnknownValue(key)
        value = lookup(self.tree, key)
        return self._default(key) if value is None else value

    def __contains__(self, key: str) -> bool:
        """Whether the user gave this key."""
        return lookup(self.tree, key) is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and not self.differences(other)

    def differences(self, other: "Config") -> list[str]:
        """The keys whose values differ, apart from the two that `build_context` writes back."""
        keys = dict.fromkeys([*OPTIONS, *dict(leaves(self.tree)), *dict(leaves(other.tree))])
        return [key for key in keys if key not in WRITTEN_BACK and to_yaml(self[key]) != to_yaml(other[key])]

    @property
    def is_pynative_file(self) -> bool:
        """MindFormers 2 describes PyNative jobs with other sections."""
        has_a_sign = "training.global_batch_size" in self or "train_dataset.dataloader.type" in self
        if "parallelism" not in self and (not has_a_sign or "parallel_config" in self):
            return False
        # A stray section of the other kind is outvoted.
        pynative = sum(key in self for key in _PYNATIVE_SIGNS)
        graph = sum(key in self for key in _GRAPH_SIGNS)
        return pynative > graph

    @property
    def describes_a_job(self) -> bool:
        """Other YAML files have keys such as `model` and `seed` too, but none that only a job has."""
        is_known = TOP_LEVEL_KEYS.issuperset(self.tree)
        return is_known or any(key in self for key in (*_JOB_SIGNS, *(key for key in OPTIONS if "." in key)))

    @property
    def ignored(self) -> tuple[str, ...]:
        """The rules that the config turns off."""
        written = lookup(self.tree, "msctx.ignore") or ()
        return tuple(code for name in written for code in _RULES_OF_VERSION_1.get(name, (name,)))

    def origin(self, key: str) -> Origin:
        """The file, line and column of a value, or that it is a default, an override or from a dict."""
        if key not in self and not any(problem.key == key for problem in self.problems):
            return DEFAULT
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key, Origin("dict"))

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with dotted keys set. The values must be normal already."""
        tree = freeze(nested(values, onto=self.tree))
        written = freeze(nested(values, onto=self.written))
        return replace(self, tree=tree, written=written, origins={**self.origins, **dict.fromkeys(values, OVERRIDE)})

    def to_dict(self) -> Tree:
        """What the user gave, normalised, as plain data that MindFormers reads."""
        return dict(thaw(self.tree))

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)

    def _default(self, key: str) -> Any:
        if key in _PYNATIVE_DEFAULTS and self.is_pynative_file:
            return _PYNATIVE_DEFAULTS[key]
        if (option := OPTIONS.get(key)) is None:
            return None
        return option.file_default if self.path and option.file_default is not None else option.default
