"""Changes values in a config's text, and leaves every other character as it is."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from msctx.config import read_config
from msctx.config.document import Loader, read_document, read_text
from msctx.config.options import OPTIONS
from msctx.config.tree import lookup, nested
from msctx.diagnostics import SetupError
from msctx.files import replacing

_ANCHOR = re.compile(r"&[^\s,\]}]+")


def write_config(source: Path, target: Path, settings: Mapping[str, Any]) -> None:
    """Save `source` with `settings` as `target`. The result is read back, and kept only if it is right."""
    text, current, own = read_text(source), read_config(source), read_document(source).tree
    wanted = read_config(current, settings)
    changes = {key: value for key, value in settings.items() if wanted[key] != current[key]}
    here, there = source.parent.resolve(), target.parent.resolve()
    if (bases := own.get("base_config")) and here != there:
        names = bases if isinstance(bases, list) else [bases]
        changes["base_config"] = [os.path.relpath(here / name, there) for name in names]
    if ".json" in (source.suffix.lower(), target.suffix.lower()):
        text = json.dumps(nested(changes, onto=own), indent=2, default=str) + "\n"
    else:
        ending, text = "\r\n" if "\r\n" in text else "\n", text.replace("\r\n", "\n").removesuffix("\n") + "\n"
        tree = own
        # A changed anchor carries its aliases along, rightly or not, so look at every key twice.
        for key, value in [*{**settings, **changes}.items()] * 2:
            if lookup(tree, key) != value and (key in changes or lookup(tree, key) != lookup(own, key)):
                text = with_value(text, key, value)
                tree = yaml.load(text, Loader)
        text = text.replace("\n", ending)
    with replacing(target) as draft:
        draft.write_bytes(text.encode())
        written = read_config(draft)
        # Elsewhere in the file, following an anchor is what an alias is for.
        if wrong := [key for key in wanted.differences(written) if key in settings or key in OPTIONS]:
            raise SetupError(f"an alias in {source} ties `{wrong[0]}` to another value; set it by hand")


def with_value(text: str, key: str, value: Any) -> str:
    """An anchor stays on its value, so that its aliases follow. An alias is replaced; None deletes."""
    mapping: Any = yaml.compose(text, Loader)
    existing = yaml.load(text, Loader)
    name, *rest = key.split(".")
    while True:
        existing = existing.get(name)  # with what `<<` merges in
        entry = next(((left, right) for left, right in reversed(mapping.value) if left.value == name), None)
        if entry is None:
            return _insert(text, mapping, name, _within(existing, rest, value))
        left, right = entry
        is_alias = right.start_mark.index < left.end_mark.index
        if value is None and not rest and not is_alias and len(mapping.value) > 1:
            return _delete(text, mapping, left, right)
        if not rest or is_alias or not isinstance(right, yaml.MappingNode):
            return _replace(text, left, right, is_alias, _flow(_within(existing, rest, value)))
        mapping, (name, *rest) = right, rest


def _within(existing: Any, path: list[str], value: Any) -> Any:
    return nested({".".join(path): value}, onto=existing if isinstance(existing, dict) else {}) if path else value


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=2**20, sort_keys=False, allow_unicode=True)[1:-2]


def _replace(text: str, key: yaml.Node, old: yaml.Node, is_alias: bool, new: str) -> str:
    after_colon = text.index(":", key.end_mark.index) + 1
    if is_alias:
        alias = re.compile(r"\*[^\s,\]}]+").search(text, after_colon)
        assert alias
        return text[: alias.start()] + new + text[alias.end() :]
    start, end = old.start_mark.index, _end(text, old)
    anchor = _ANCHOR.match(text, start)
    new = f"{anchor[0]} {new}" if anchor else new
    if old.start_mark.line == key.start_mark.line:
        return text[:start] + " " * (start == after_colon) + new + text[end:]
    comment = text[after_colon : text.index("\n", after_colon)]  # a block below its key moves up beside it
    return f"{text[:after_colon]} {new}{comment}{text[end:]}"


def _delete(text: str, mapping: yaml.MappingNode, key: yaml.Node, old: yaml.Node) -> str:
    start, end = key.start_mark.index, _end(text, old)
    if mapping.flow_style:
        return text[:start] + re.sub(r"^\s*,\s*", "", text[end:])
    return text[: text.rfind("\n", 0, start) + 1] + text[text.index("\n", end - 1) + 1 :]


def _insert(text: str, mapping: yaml.MappingNode, name: str, value: Any) -> str:
    if mapping.flow_style:
        opening = text.index("{", mapping.start_mark.index) + 1
        return f"{text[:opening]}{name}: {_flow(value)}{', ' if mapping.value else ''}{text[opening:]}"
    line_end = text.index("\n", _end(text, mapping) - 1) + 1
    return text[:line_end] + _block(name, value, mapping.value[0][0].start_mark.column) + text[line_end:]


def _block(name: str, value: Any, indent: int) -> str:
    if not isinstance(value, dict) or not value:
        return f"{' ' * indent}{name}: {_flow(value)}\n"
    return f"{' ' * indent}{name}:\n" + "".join(_block(_flow(inner), item, indent + 2) for inner, item in value.items())


def _end(text: str, node: yaml.Node) -> int:
    """A block's own end mark lies after the comments that follow it, which belong to what comes next."""
    if not isinstance(node, yaml.CollectionNode) or node.flow_style:
        return int(node.end_mark.index)
    lines = text[node.start_mark.index : node.end_mark.index].split("\n")
    while len(lines) > 1 and lines[-1].strip()[:1] in ("", "#"):
        lines.pop()
    return int(node.start_mark.index + len("\n".join(lines)))
