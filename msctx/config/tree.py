"""Nested mappings and lists, addressed by dotted keys. A number in a key is an index into a list."""

from collections.abc import Iterator, Mapping
from enum import Enum, IntEnum
from typing import Any

from msctx.diagnostics import ConfigError, Diagnostic, Origin

Tree = dict[Any, Any]


class Frozen(Mapping[Any, Any]):
    """A mapping that cannot be changed. Unlike a MappingProxyType, it can be pickled and copied."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        self._items = items

    def __getitem__(self, name: Any) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def __or__(self, other: Mapping[Any, Any]) -> Tree:
        return {**self, **other}

    def copy(self) -> Tree:
        return dict(self._items)

    def get(self, name: Any, default: Any = None) -> Any:
        return self._items.get(name, default)


def join(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


def lookup(tree: Any, key: str) -> Any:
    """The value at `key`, or None."""
    for name in key.split("."):
        if tree is None:
            return None
        if isinstance(tree, list | tuple):
            tree = tree[int(name)] if _is_index(name, len(tree)) else None
        else:
            tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def merged(base: Mapping[Any, Any], top: Mapping[Any, Any]) -> Tree:
    """Sections are merged; any other value of `top` replaces that of `base`."""
    result = dict(base)
    for name, value in top.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_sections else value
    return result


def nested(values: Mapping[str, Any], onto: Mapping[Any, Any] | None = None) -> Tree:
    """Set dotted keys in a copy of `onto`: `{"a.b": 1}` gives `{"a": {"b": 1}}`."""
    tree = dict(onto or {})
    for key, value in values.items():
        tree = _with_value(tree, key.split("."), value, key)
    return tree


def _with_value(container: Any, names: list[str], value: Any, key: str) -> Any:
    if not names:
        return value
    name, *rest = names
    if not isinstance(container, list | tuple) or not (container or name.isdecimal()):
        section = dict(container) if isinstance(container, Mapping) else {}
        section[name] = _with_value(section.get(name), rest, value, key)
        return section
    if not _is_index(name, len(container) + 1):
        message = f"`{key}` leads into a list of {len(container)}, which has no item `{name}`"
        help = f"count its items from 0; {len(container)} adds one"
        raise ConfigError([Diagnostic("bad-value", "error", key, message, help, Origin("override"))])
    index = int(name)
    items = list(container)
    item = _with_value(lookup(items, name), rest, value, key)
    items[index : index + 1] = [] if item is None else [item]
    return items


def _is_index(name: str, length: int) -> bool:
    return name.isdecimal() and len(name) < 10 and int(name) < length


def leaves(tree: Mapping[Any, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not a mapping. A list is one value."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, join(section, name))
        else:
            yield join(section, name), value


def entries(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is neither a mapping nor a list."""
    if isinstance(tree, Mapping | list | tuple):
        children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for name, value in children:
            yield from entries(value, join(key, name))
    else:
        yield key, tree


def freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Frozen({name: freeze(item) for name, item in value.items()})
    return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value


def thaw(value: Any) -> Any:
    """Plain dicts and lists again, with enums spelt as MindFormers reads them."""
    if isinstance(value, Mapping):
        return {name: thaw(item) for name, item in value.items()}
    if isinstance(value, Enum):
        return value.value if isinstance(value, IntEnum) else value.name
    return list(map(thaw, value)) if isinstance(value, list | tuple) else value
