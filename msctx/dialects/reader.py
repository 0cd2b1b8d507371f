"""Turns keys of a config into Settings, and collects the values that cannot be used."""

from typing import Any

from msctx.config import Config, UnknownValue
from msctx.config.loading import bad_value
from msctx.config.tree import lookup
from msctx.diagnostics import DEFAULT, Diagnostic, Origin
from msctx.schema.kinds import ANYTHING, Kind
from msctx.schema.options import OPTIONS
from msctx.sections import Setting


class Reader:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.problems: list[Diagnostic] = []

    def option(self, key: str) -> Setting[Any]:
        """A row of the option table, which the config has parsed already."""
        if key not in OPTIONS:
            raise KeyError(f"{key} is not in the option table")
        return self.other(key)

    def other(self, key: str, kind: Kind = ANYTHING) -> Setting[Any]:
        """A key that only MindFormers reads. Without a value it is None."""
        try:
            value = self.config[key]
        except UnknownValue:
            return Setting(key, "unusable", None, self.config.origin(key))
        if key not in self.config:
            return Setting(key, "default", value, DEFAULT)
        return self.parsed(key, kind, value, self.config.origin(key))

    def written(self, setting: Setting[Any]) -> Any:
        """The value before it was normalised."""
        return lookup(self.config.written, setting.key)

    def first_given(self, *keys: str) -> str:
        """Of several spellings, the first that the config uses; failing that, the last."""
        return next((key for key in keys if key in self.config), keys[-1])

    def parsed(self, key: str, kind: Kind, value: object, origin: Origin) -> Setting[Any]:
        try:
            return Setting(key, "given", kind.parse(value), origin)
        except ValueError:
            self.problems.append(bad_value(key, kind, value, origin))
            return Setting(key, "unusable", None, origin)


def default(key: str, value: Any) -> Setting[Any]:
    return Setting(key, "absent" if value is None else "default", value)
