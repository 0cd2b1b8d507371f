"""A section from which MindFormers builds an object. Its keys are open: they are the arguments of its class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msctx.config import Config
from msctx.config.tree import join, lookup
from msctx.job.setting import Setting, absent


@dataclass(frozen=True, eq=False)
class Component:
    """A section that names a class. Its values stay as written, since the trainer converts no spelling."""

    role: str  # in MindFormers' registry, such as "optimizer"; or the kind of section, where it names no class
    key: str
    config: Config
    class_key: str | None = None  # under which it names its class
    is_typed: bool = False  # its loader checks each value against a table of fields, as that of a PyNative file does

    @cached_property
    def whole(self) -> Setting[Any]:
        return self._setting(self.key, lookup(self.config.written, self.key) if self.key else self.config.written)

    @cached_property
    def settings(self) -> dict[str, Setting[Any]]:
        """Maps the name of each argument that has a value to its setting."""
        items = self.whole.value.items() if self.is_section else ()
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
    def own_source(self) -> Setting[Any]:
        """The module and class of the user's own that it names."""
        return self["auto_register"]

    @property
    def arguments(self) -> dict[str, Setting[Any]]:
        if self.class_key == "architectures":  # the rest of its section belongs to the model's config
            return {}
        return {name: each for name, each in self.settings.items() if name not in (self.class_key, "auto_register")}

    def __getitem__(self, name: str) -> Setting[Any]:
        return self.settings.get(name) or absent(join(self.key, name))

    def _setting(self, key: str, value: object) -> Setting[Any]:
        return Setting(key, "absent" if value is None else "given", value, self.config.origin(key))
