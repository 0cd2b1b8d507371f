"""Changes values in YAML or JSON text, and leaves every other character as it is. Lines end in a line feed."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from msctx.config.document import Loader, as_yaml

Name = Any  # a mapping's key, or a list's index


class _Null:
    """Written as `null`, where None deletes."""


NULL = _Null()

_BARE_EXPONENT = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\d.])(\d+)(?=e[-+]\d)')


@dataclass
class _Span:
    """Where a value stands in the text. Unlike in PyYAML's nodes, an alias has a place of its own."""

    event: Any
    start: int
    end: int
    children: list["_Span"] = field(default_factory=list)  # of a mapping: key, value, key, value

    @property
    def is_alias(self) -> bool:
        return isinstance(self.event, yaml.AliasEvent)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent)

    @property
    def is_block(self) -> bool:
        return isinstance(self.event, yaml.CollectionStartEvent) and not self.event.flow_style

    def entries(self) -> dict[Name, tuple["_Span | None", "_Span"]]:
        """Maps each name to the spans of its key and its value."""
        if not self.is_mapping:
            return {index: (None, item) for index, item in enumerate(self.children)}
        pairs = zip(self.children[::2], self.children[1::2], strict=True)
        return {_name(key): (key, value) for key, value in pairs}

    def walk(self, path: tuple[Name, ...] = ()) -> Iterator[tuple[tuple[Name, ...], "_Span"]]:
        yield path, self
        for name, (_, value) in self.entries().items():
            yield from value.walk((*path, name))


def load(text: str) -> Any:
    return yaml.load(text, Loader)


def with_value(text: str, path: Sequence[Name], value: Any, *, is_json: bool = False) -> str:
    """An anchor stays on its value, so that its aliases follow. An alias is replaced; None deletes."""
    readable, spelt = (as_yaml(text), as_json) if is_json else (text, flow)
    node = _parse(readable)
    existing = load(readable)
    for depth, name in enumerate(path):
        rest = path[depth + 1 :]
        existing = _item(existing, name)  # with what `<<` merges in
        if name not in node.entries():
            return _insert(text, node, name, _within(existing, rest, value), spelt)
        key, old = node.entries()[name]
        if rest and isinstance(old.event, yaml.CollectionStartEvent):
            node = old
        elif (freed := _without_aliases_into(text, old, deleting=value is None)) != text:
            return with_value(freed, path, value)
        elif value is None and not rest:
            return _delete(text, node, key, old)
        else:
            return _replace(text, key, old, spelt(_within(existing, rest, value)))
    raise ValueError("the path is empty")


def renamed(text: str, path: Sequence[Name], new_name: str, *, is_json: bool = False) -> str | None:
    """Returns None where the key is not written out at this path."""
    readable, spelt = (as_yaml(text), as_json) if is_json else (text, flow)
    parent = dict(_parse(readable).walk()).get(tuple(path[:-1]))
    key = parent.entries().get(path[-1], (None,))[0] if parent else None
    return text[: key.start] + spelt(new_name) + text[key.end :] if key else None


def as_json(value: Any, indent: int | None = None) -> str:
    """`1.0e-05` is a number to JSON and to YAML; `1e-05` only to JSON."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=lambda odd: None if odd is NULL else str(odd))
    return _BARE_EXPONENT.sub(lambda match: f"{match[1]}.0" if match[1] else match[0], text)


def flow(value: Any) -> str:
    """A value on one line, as PyYAML reads it back."""
    options: dict[str, Any] = {"default_flow_style": True, "width": 2**20, "sort_keys": False, "allow_unicode": True}
    return str(yaml.dump([value], Dumper=_OneLine, **options))[1:-2]


class _OneLine(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


_OneLine.add_representer(_Null, lambda dumper, _: dumper.represent_none(None))


def _parse(text: str) -> _Span:
    unfinished = [_Span(None, 0, 0)]
    for event in yaml.parse(text, Loader):
        marks: Any = event
        if isinstance(event, yaml.CollectionEndEvent):
            node = unfinished.pop()
            # A block's own end lies after the comments that follow it, which belong to what comes next.
            node.end = node.children[-1].end if node.is_block else marks.end_mark.index
        elif isinstance(event, yaml.NodeEvent):
            start = marks.start_mark.index
            end = marks.end_mark.index
            node = _Span(event, start, start + len(text[start:end].rstrip()))
            unfinished[-1].children.append(node)
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append(node)
    return unfinished[0].children[0]


def _name(key: _Span) -> Name:
    text = getattr(key.event, "value", None)
    return int(text) if text and text.isdecimal() and not key.event.style else text


def _item(container: Any, name: Name) -> Any:
    if isinstance(container, list):
        return container[name] if isinstance(name, int) and name < len(container) else None
    return container.get(name) if isinstance(container, dict) else None


def _within(existing: Any, path: Sequence[Name], value: Any) -> Any:
    if not path:
        return value
    name = path[0]
    inner = _within(_item(existing, path[0]), path[1:], value)
    if isinstance(existing, list):
        return [*existing[:name], *([] if inner is None else [inner]), *existing[name + 1 :]]
    section = {**existing, name: inner} if isinstance(existing, dict) else {name: inner}
    return {key: item for key, item in section.items() if key != name or inner is not None}


def _without_aliases_into(text: str, old: _Span, *, deleting: bool) -> str:
    """Write out the aliases whose anchors are about to go with `old`."""
    going = [node for _, node in old.walk() if not node.is_alias and (deleting or node is not old)]
    anchors = {node.event.anchor for node in going} - {None}
    if not anchors:
        return text
    nodes = list(_parse(text).walk())
    values = {
        node.event.anchor: _at(load(text), path) for path, node in nodes if not node.is_alias and node.event.anchor
    }
    for _, node in reversed(nodes):
        if node.is_alias and node.event.anchor in anchors:
            text = text[: node.start] + flow(values[node.event.anchor]) + text[node.end :]
    return text


def _at(tree: Any, path: Sequence[Name]) -> Any:
    for name in path:
        tree = _item(tree, name)
    return tree


def _replace(text: str, key: _Span | None, old: _Span, new: str) -> str:
    if old.event.anchor and not old.is_alias:
        new = f"&{old.event.anchor} {new}"
    if key is None:
        return text[: old.start] + new + text[old.end :]
    after_colon = text.index(":", key.end) + 1
    if not old.is_block:
        gap = " " if old.start == after_colon else ""
        return text[: old.start] + gap + new + text[old.end :]
    # A block moves up beside its key, and the comments before it stay below.
    between = text[after_colon : old.children[0].start]
    comments = re.findall(r"\n? *#.*", between)
    return f"{text[:after_colon]} {new}{''.join(comments)}{text[old.end :]}"


def _delete(text: str, parent: _Span, key: _Span | None, old: _Span) -> str:
    start = key.start if key else old.start
    if not parent.is_block:
        comma = re.match(r"\s*,\s*", text[old.end :])
        before = text[:start] if comma else re.sub(r",\s*$", "", text[:start])
        return before + text[old.end + (comma.end() if comma else 0) :]
    if key is None:
        start = text.rindex("-", 0, start)
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.index("\n", old.end) + 1
    if len(parent.entries()) == 1:
        return text[:start] + ("{}" if key else " []") + text[old.end :]
    if text[line_start:start].strip():  # it shares its line with a list's dash, which the next entry takes over
        return text[:start].rstrip() + "\n" + text[line_end:]
    return text[:line_start] + text[line_end:]


def _insert(text: str, parent: _Span, name: Name, value: Any, spelt: Callable[[Any], str]) -> str:
    if not parent.is_block:
        entry = f"{spelt(name)}: {spelt(value)}" if parent.is_mapping else spelt(value)
        if not parent.children:
            return text[: parent.end - 1] + entry + text[parent.end - 1 :]
        own_line = re.search(r"\n[ \t]*\Z", text[: parent.children[0].start])
        end = parent.children[-1].end
        return f"{text[:end]},{own_line[0] if own_line else ' '}{entry}{text[end:]}"
    first = parent.children[0].start if parent.is_mapping else text.rindex("-", 0, parent.children[0].start)
    indent = first - text.rfind("\n", 0, first) - 1
    lines = _block(name, value, indent) if parent.is_mapping else f"{' ' * indent}- {flow(value)}\n"
    line_end = text.index("\n", parent.end) + 1
    return text[:line_end] + lines + text[line_end:]


def _block(name: Name, value: Any, indent: int) -> str:
    heading = f"{' ' * indent}{flow(name)}:"
    if not isinstance(value, dict) or not value:
        return f"{heading} {flow(value)}\n"
    return f"{heading}\n" + "".join(_block(inner, item, indent + 2) for inner, item in value.items())
