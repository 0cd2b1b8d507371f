"""A section of the config as MindFormers' trainer reads it: as written, and often naming a class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msctx.config import Config
from msctx.config.tree import join, lookup
from msctx.sections.setting import Setting


@dataclass(frozen=True, eq=False)
class Part:
    role: str  # in MindFormers' registry, such as "optimizer"; or the kind of section, where it names no class
    key: str
    config: Config
    class_key: str | None = None  # under which it names its class

    @cached_property
    def whole(self) -> Setting[Any]:
        return self._setting(self.key, lookup(self.config.written, self.key) if self.key else self.config.written)

    @cached_property
    def settings(self) -> dict[str, Setting[Any]]:
        """Those that have a value, by name."""
        values: object = self.whole.otherwise({})
        items = values.items() if isinstance(values, Mapping) else ()
        return {str(name): self._setting(join(self.key, name), value) for name, value in items if value is not None}

    @property
    def is_section(self) -> bool:
        return isinstance(self.whole.otherwise(None), Mapping)

    @property
    def class_setting(self) -> Setting[Any]:
        """`architectures` holds its name in a list."""
        setting = self[self.class_key or "type"]
        names = setting.otherwise(None)
        return self._setting(f"{setting.key}.0", names[0]) if isinstance(names, tuple) and names else setting

    @cached_property
    def class_name(self) -> str:
        name = self.class_setting.otherwise("")
        return name if isinstance(name, str) else ""

    @property
    def arguments(self) -> dict[str, Setting[Any]]:
        if self.class_key == "architectures":  # the rest of its section belongs to the model's config
            return {}
        return {name: each for name, each in self.settings.items() if name not in (self.class_key, "auto_register")}

    def __getitem__(self, name: str) -> Setting[Any]:
        return self.settings.get(name) or Setting(join(self.key, name), "absent", None)

    def get(self, name: str, fallback: Any = None) -> Any:
        return self[name].otherwise(fallback)

    def section(self, name: str) -> "Part":
        return Part(name, join(self.key, name), self.config)

    def _setting(self, key: str, value: object) -> Setting[Any]:
        return Setting(key, "absent" if value is None else "given", value, self.config.origin(key))


@dataclass(frozen=True)
class Parts:
    """The sections that this job's run mode reads. One that it does not read is not in `used`."""

    used: tuple[Part, ...]
    top_level: Part
    optimizer: Part
    schedule: Part
    wrapper: Part
    swap: Part
    model: Part
    architecture: Part
    tuning: Part
    dataset: Part
    dataset_task: Part
    loader: Part
    megatron: Part
    evaluation: Part
    new_checkpoint: Part  # `checkpoint:`, which MindFormers 2 has in place of `load_checkpoint`
