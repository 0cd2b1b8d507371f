"""Nested mappings, addressed by dotted keys."""

from collections.abc import Iterator, Mapping
from enum import Enum, IntEnum
from types import MappingProxyType
from typing import Any

Tree = dict[Any, Any]


def join(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


def lookup(tree: Any, key: str) -> Any:
    """The value at `key`, or None."""
    for name in key.split("."):
        if not isinstance(tree, Mapping):
            return None
        tree = tree.get(name)
    return tree


def merged(base: Mapping[Any, Any], top: Mapping[Any, Any]) -> Tree:
    """Sections are merged; any other value of `top` replaces that of `base`."""
    result = dict(base)
    for name, value in top.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_sections else value
    return result


def nested(values: Mapping[str, Any], onto: Mapping[Any, Any] = MappingProxyType({})) -> Tree:
    """Set dotted keys in a copy of `onto`: `{"a.b": 1}` gives `{"a": {"b": 1}}`."""
    tree = dict(onto)
    for key, value in values.items():
        *sections, name = key.split(".")
        inner = tree
        for section in sections:
            existing = inner.get(section)
            inner[section] = dict(existing) if isinstance(existing, Mapping) else {}
            inner = inner[section]
        inner[name] = value
    return tree


def leaves(tree: Mapping[Any, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, join(section, name))
        else:
            yield join(section, name), value


def freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return MappingProxyType({name: freeze(item) for name, item in value.items()})
    return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value


def thaw(value: Any) -> Any:
    """Plain dicts and lists again, with enums spelt as MindFormers reads them."""
    if isinstance(value, Mapping):
        return {name: thaw(item) for name, item in value.items()}
    if isinstance(value, Enum):
        return value.value if isinstance(value, IntEnum) else value.name
    return list(map(thaw, value)) if isinstance(value, list | tuple) else value
