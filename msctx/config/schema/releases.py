"""What each MindFormers release registers and accepts. `scripts/make_tables.py` generates the table."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from msctx.config.schema.source import Signature

MINDFORMERS_RELEASES = ("1.0", "1.1", "1.2", "1.3", "1.5", "1.6", "1.7", "1.8", "1.9", "2.0", "2.1")
TESTED_RELEASE = "1.9"  # its trainer has confirmed the hand-written rules; the later ones share that code
_NEIGHBOURS = {"1.5": ("1.3", "1.6")}  # it was never on PyPI

# What took the place of a class that was dropped.
SUCCESSORS = {
    "CheckpointMointor": "CheckpointMonitor",
    **dict.fromkeys(("adamw", "fp32_adamw", "fused_adamw"), "AdamW"),
    "FP32StateAdamWeightDecay": "AdamW",
    "AdamWeightDecayX": "AdamW",
    "FusedAdamWeightDecay": "AdamW",
    "AdamWeightDecayZeRO2": "AdamW",
    "FusedCastAdamWeightDecay": "AdamW",
    "WarmUpDecayLR": "PolynomialWithWarmUpLR",
    "WarmUpCosineDecayV1": "CosineWithWarmUpLR",
    "CommonDataLoader": "HFDataLoader",
}
NO_LONGER_NEEDED = ("ObsMonitor",)


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_name("mindformers.json").read_bytes())
    return table


@dataclass(frozen=True)
class Conversion:
    """How the keys of an mcore family's config become the fields of its TransformerConfig."""

    fields: Mapping[str, str]  # by key; a key that is not here sets nothing
    defaults: Mapping[str, Any]  # of the fields
    dropped: tuple[str, ...] = ()  # Hugging Face's keys that the class accepts, and deletes
    refuses_others: bool = False  # any key that is not among the release's `model_keys`
    refuses_others_in_training: bool = False
    converts_weights: bool = False  # whether its trainer can load Hugging Face's weights
    architecture: str = ""  # the family's own model class

    def refuses(self, *, trains: bool) -> bool:
        return self.refuses_others_in_training if trains else self.refuses_others


@dataclass(frozen=True)
class MindFormers:
    """One release. Of a release that was not read, only the names of its neighbours are known."""

    name: str

    @property
    def is_exact(self) -> bool:
        return self.name not in _NEIGHBOURS

    @property
    def is_tested(self) -> bool:
        return self.since(TESTED_RELEASE)

    def since(self, name: str) -> bool:
        return self.number >= MINDFORMERS_RELEASES.index(name)

    @property
    def is_strict(self) -> bool:
        """The earlier releases took some names that their registries do not list."""
        return self.since("1.6")

    @property
    def number(self) -> int:
        return MINDFORMERS_RELEASES.index(self.name)

    def names(self, role: str) -> list[str]:
        return list(dict.fromkeys(name for table in self._tables for name in table["classes"].get(role, ())))

    def has(self, role: str, name: str) -> bool:
        return any(name in table["classes"].get(role, ()) for table in self._tables)

    def signature(self, role: str, name: str) -> Signature:
        if not self.is_exact or not self.has(role, name):
            return Signature()
        return Signature(**_table()["shared"][self._tables[0]["classes"][role][name]])

    @property
    def closed_sections(self) -> Mapping[str, Mapping[str, Any]]:
        """The defaults of each section that takes no other keys."""
        sections = self._shared("sections") if self.is_exact else {}
        return {name: keys for name, keys in sections.items() if name != "general_config"}

    @cached_property
    def top_level_keys(self) -> Mapping[str, Any]:
        """Maps each key to its default, where that is known."""
        return {**dict.fromkeys(self._shared("top_level")), **self._shared("sections").get("general_config", {})}

    @property
    def model_keys(self) -> Mapping[str, str | None]:
        """The field of TransformerConfig that each key of an mcore model sets, if any."""
        keys: Mapping[str, str | None] = self._shared("model_keys")
        return keys

    @property
    def latent_fields(self) -> Mapping[str, Any]:
        """The defaults of the fields that a TransformerConfig with latent attention adds."""
        fields: Mapping[str, Any] = self._shared("latent_fields")
        return fields

    def conversion(self, family: str) -> Conversion:
        return _conversion(self, family)

    def refused_keys(self, family: str, keys: Iterable[str], *, trains: bool) -> list[str]:
        """Lists the keys of an mcore model that it does not know, and those that set what one of its own keys sets."""
        conversion = self.conversion(family)
        defaults = self.signature("mcore_config", family).defaults
        taken = {conversion.fields[name] for name in defaults if name in conversion.fields}
        is_strict = conversion.refuses(trains=trains)
        others = (name for name in keys if name not in defaults)
        return [
            key for key in others if conversion.fields.get(key) in taken or (is_strict and key not in self.model_keys)
        ]

    def model_inputs(self, dialect: str, architecture: str) -> list[str] | None:
        """The inputs that a model trains on: none where they are not known, and None where it refuses to train."""
        inputs: list[str] | None = self._shared("model_inputs").get(f"{dialect} {architecture}", [])
        return inputs

    @property
    def read_from(self) -> tuple[str, ...]:
        """The releases whose source stands for this one's."""
        return _NEIGHBOURS.get(self.name, (self.name,))

    @property
    def _tables(self) -> list[dict[str, Any]]:
        return [_table()["releases"][name] for name in self.read_from]

    def _shared(self, part: str) -> Any:
        return _table()["shared"][self._tables[-1][part]]


@cache
def _conversion(release: MindFormers, family: str) -> Conversion:
    """Up to 1.8 all families share one mapping. Since then each has its own, and also takes the fields' own names."""
    defaults = dict(release._shared("fields"))
    if "kv_lora_rank" in release.signature("mcore_config", family).defaults:
        defaults |= release.latent_fields
    common = {key: field for key, field in release.model_keys.items() if field}
    if (number := release._shared("conversions").get(family)) is None:
        return Conversion(common, defaults)
    own = _table()["shared"][number]
    fields = common if own["renames"] is None else {name: name for name in defaults} | own["renames"]
    dropped = tuple(own["dropped"])
    is_common = own["renames"] is None
    kept = {key: field for key, field in fields.items() if key not in dropped}
    is_strict = is_common or own["has_template"]
    return Conversion(kept, defaults, dropped, is_common, is_strict, own["converts_weights"], own["architecture"])


RELEASES = {name: MindFormers(name) for name in MINDFORMERS_RELEASES}


def releases_with(role: str, name: str) -> list[MindFormers]:
    return [release for release in RELEASES.values() if release.is_exact and release.has(role, name)]


def span(releases: list[MindFormers]) -> str:
    return releases[0].name if len(releases) == 1 else f"{releases[0].name} to {releases[-1].name}"
