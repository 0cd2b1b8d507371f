"""Turns keys of a config into typed Settings, and collects the values that cannot be used."""

from typing import Any, TypeVar

from msctx.config import Config, UnknownValue
from msctx.config.loading import bad_value
from msctx.config.schema.kinds import Kind
from msctx.config.tree import lookup
from msctx.diagnostics import Diagnostic, Origin
from msctx.job.component import Component
from msctx.job.setting import Setting, absent, fixed

T = TypeVar("T")


class Reader:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.problems: list[Diagnostic] = []

    def read(self, key: str, kind: Kind[T], default: T | None = None) -> Setting[T]:
        """Without a value, or a default here or in the option table, it is absent.

        A value of another kind is unusable, and no problem of the reader's: the option table has refused it, or the
        rules about MindFormers' values will.
        """
        try:
            value = self.config[key]
        except UnknownValue:
            return Setting(key, "unusable", None, self.config.origin(key))
        if key in self.config:
            return self.parsed(key, kind, value, self.config.origin(key), reports=False)
        value = default if value is None else value
        return absent(key) if value is None else fixed(value, key)

    def optional(self, key: str, kind: Kind[T]) -> Setting[T | None]:
        """A key without a value gives None."""
        setting = self.read(key, kind)
        return fixed(None, key) if setting.state == "absent" else setting

    def parsed(self, key: str, kind: Kind[T], value: object, origin: Origin, *, reports: bool = True) -> Setting[T]:
        try:
            return Setting(key, "given", kind.parse(value), origin)
        except ValueError:
            if reports:
                self.problems.append(bad_value(key, kind, value, origin))
            return Setting(key, "unusable", None, origin)

    def component(self, role: str, key: str, class_key: str | None = None) -> Component:
        return Component(role, key, self.config, class_key)

    def written(self, key: str) -> Any:
        """The value before it was normalised."""
        return lookup(self.config.written, key)

    def first_given(self, *keys: str) -> str:
        """Picks the first of these spellings that the config uses; failing that, the last."""
        return next((key for key in keys if key in self.config), keys[-1])
