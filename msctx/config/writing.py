"""Saving a config with some values changed, and nothing else."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import yaml

from msctx.config import text as yaml_text
from msctx.config.config import Config
from msctx.config.document import parse_document, read_document, read_file
from msctx.config.loading import read_config
from msctx.config.paths import moved_paths
from msctx.config.schema.options import OPTIONS
from msctx.config.sources import from_file
from msctx.config.tree import Tree, lookup, nested, thaw
from msctx.diagnostics import ConfigError, Fix, MsctxError, SetupError, to_yaml
from msctx.system.outputs import OutputFile

KeyPath = tuple[Any, ...]

_NO_RENAMES: Mapping[str, str] = {}


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("unset" if value is None else to_yaml(value) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def write_config(source: Path, output: OutputFile, settings: Mapping[str, Any]) -> list[Change]:
    """Save a copy of `source` with `settings`. The result is read back, and kept only if it is right."""
    current = read_config(source)
    target = Path(output.path)
    if _real_folders(target) != {os.path.realpath(source.parent)}:
        settings = {**moved_paths(current), **settings}
    wanted = read_config(current, settings)
    values = {key: thaw(lookup(wanted.tree, key)) for key in settings if to_yaml(wanted[key]) != to_yaml(current[key])}
    try:
        data = _edited(source, values | _moved_bases(source, target), held=settings, as_json=_is_json(target))
        with output.writing(copy_of=current.files) as draft:
            draft.write_bytes(data)
            written = read_config(draft)
            _refuse_a_difference(wanted, written, values, settings)
    except (ConfigError, yaml.YAMLError) as error:
        raise SetupError(f"cannot make these changes in {source}; make them by hand: {error}") from error
    changed = _differences(current.to_dict(), written.to_dict(), into_lists=False)
    return [Change(_dotted(path), old, new) for path, old, new in changed]


def fixed_bytes(source: Path, fix: Fix) -> bytes:
    """The file with a fix. It is read back, and refused unless it means what the fix says."""
    try:
        data = _edited(source, fix, held=fix, as_json=_is_json(source), renames=fix.renames)
        own = read_document(source).tree
        wanted = nested(_with_inherited_lists(fix, own, from_file(source).tree), onto=own)
        result = parse_document(data.decode(read_file(source).encoding).lstrip("\ufeff"), str(source)).tree
        for path, value, written in _differences(wanted, result, into_lists=True):
            if not _follows(_dotted(path), fix, fix, fix.renames):
                raise SetupError(f"`{_dotted(path)}` would become {to_yaml(written)}, not {to_yaml(value)}")
    except (MsctxError, yaml.YAMLError) as error:
        raise SetupError(f"cannot make these changes in {source}; make them by hand: {error}") from error
    return data


def snapshot(config: Config) -> str:
    """The whole config as one YAML text, which means the same in any folder."""
    return config.with_values(moved_paths(config)).to_yaml()


def _edited(
    source: Path,
    values: Mapping[str, Any],
    *,
    held: Mapping[str, Any],
    as_json: bool,
    renames: Mapping[str, str] = _NO_RENAMES,
) -> bytes:
    """The file with these values, where None deletes. The keys in `held` never follow an anchor."""
    file = read_file(source)
    own = read_document(source).tree
    is_json = _is_json(source)
    values = _with_inherited_lists(values, own, from_file(source).tree)
    wanted = nested(values, onto=own)
    if as_json != is_json:
        converted = yaml.safe_dump(wanted, sort_keys=False, allow_unicode=True)
        return (yaml_text.as_json(wanted, indent=2) + "\n" if as_json else converted).encode()
    text = re.sub("\r\n?", "\n", file.text).removesuffix("\n") + "\n"
    for old, new in renames.items():
        text = yaml_text.renamed(text, path_of(own, old), new.rpartition(".")[2], is_json=is_json) or text
    for key, value in values.items():
        tree = parse_document(text, str(source)).tree
        for path, _, new_value in _smallest_edits(lookup(tree, key), value, path_of(tree, key)):
            text = yaml_text.with_value(text, path, new_value, is_json=is_json)
    text = text if is_json else _untied(text, wanted, values, held, renames)
    try:
        return file.encode(_with_line_endings_of(file.text, _hiding_bases(text, source, values)))
    except ValueError as error:
        raise SetupError(f"{source} cannot hold the new values in its encoding; save it as UTF-8 first") from error


def _smallest_edits(old: Any, new: Any, path: KeyPath) -> list[tuple[KeyPath, Any, Any]]:
    """A list that keeps its length is edited item by item, which keeps the comments inside it."""
    if _are_alike_lists(old, new):
        items = enumerate(zip(old, new, strict=True))
        return [edit for index, pair in items for edit in _smallest_edits(*pair, (*path, index))]
    return [] if to_yaml(old) == to_yaml(new) else [(path, old, new)]


def _with_line_endings_of(original: str, edited: str) -> str:
    """Each line keeps its own ending, and a new line gets that of the line in whose place it stands."""
    old = re.findall(r"([^\r\n]*)(\r\n|\r|\n|\Z)", original)[:-1]
    lines = edited.removesuffix("\n").split("\n")
    usual = old[0][1] or "\n"
    endings: list[str] = []
    for _, start, end, new_start, new_end in SequenceMatcher(None, [line for line, _ in old], lines).get_opcodes():
        known = [ending or usual for _, ending in old[start:end]][: new_end - new_start]
        latest = (known or endings or [usual])[-1]
        added_lines = new_end - new_start - len(known)
        endings += known + [latest] * added_lines
    endings[-1] = endings[-1] if old[-1][1] else ""
    return "".join(line + ending for line, ending in zip(lines, endings, strict=True))


def path_of(tree: Any, key: str) -> KeyPath:
    path = []
    for name in key.split("."):
        path.append(int(name) if isinstance(tree, list) else name)
        tree = lookup(tree, name)
    return tuple(path)


def _with_inherited_lists(values: Mapping[str, Any], own: Tree, whole: Tree) -> dict[str, Any]:
    """A list replaces a base's list whole, so to change one item of an inherited list the file must hold them all."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        sections = (key[:end] for end, char in enumerate(key) if char == ".")
        inherited = (name for name in sections if isinstance(lookup(whole, name), list) and lookup(own, name) is None)
        if name := next(inherited, None):
            result.setdefault(name, lookup(whole, name))
        result[key] = value
    return result


def _untied(
    text: str, wanted: Tree, values: Mapping[str, Any], held: Mapping[str, Any], renames: Mapping[str, str]
) -> str:
    """A changed anchor carries its aliases along. Those that stand for another setting get their old value back."""
    for _ in range(text.count("*")):
        differences = _differences(wanted, yaml_text.load(text), into_lists=True)
        stray = next((each for each in differences if not _follows(_dotted(each[0]), values, held, renames)), None)
        if stray is None:
            break
        text = yaml_text.with_value(text, stray[0], stray[1])
    return text


def _follows(
    key: str, values: Mapping[str, Any], held: Mapping[str, Any], renames: Mapping[str, str] = _NO_RENAMES
) -> bool:
    """An alias under the name of a changed key, such as a dataset's `seq_length`, is a copy of that setting."""

    def name(key: str) -> str:
        return key.rstrip(".0123456789").rpartition(".")[2]

    is_held = key in OPTIONS or any(f"{key}.".startswith(f"{other}.") for other in held)
    is_renamed = any(name(each) in key.split(".") for pair in renames.items() for each in pair)
    return not is_held and (is_renamed or name(key) in map(name, values))


def _hiding_bases(text: str, source: Path, values: Mapping[str, Any]) -> str:
    """A deleted key would let its base's value through, so it becomes null."""
    bases = from_file(source).inherited
    for key, value in values.items():
        if value is None and key.startswith("parallel.") and lookup(bases, key) is not None:
            raise SetupError(f"`{key}` must go, but a base of {source} sets it; remove it there")
        path = path_of(bases, key)
        if value is None and lookup(bases, key) is not None and all(isinstance(name, str) for name in path):
            text = yaml_text.with_value(text, path, yaml_text.NULL, is_json=_is_json(source))
    return text


def _differences(old: Any, new: Any, path: KeyPath = (), *, into_lists: bool) -> Iterator[tuple[KeyPath, Any, Any]]:
    """A list of sections is always looked into."""
    if isinstance(old or {}, dict) and isinstance(new or {}, dict) and (old or new):
        old = old or {}
        new = new or {}
        for name in {**old, **new}:
            yield from _differences(old.get(name), new.get(name), (*path, name), into_lists=into_lists)
    elif _are_alike_lists(old, new) and (into_lists or all(isinstance(item, dict) for item in old)):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*path, index), into_lists=into_lists)
    elif to_yaml(old) != to_yaml(new) and {} not in (old, new):
        yield path, old, new


def _are_alike_lists(old: Any, new: Any) -> bool:
    return isinstance(old, list) and isinstance(new, list) and len(old) == len(new)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _refuse_a_difference(wanted: Config, written: Config, values: Mapping[str, Any], held: Mapping[str, Any]) -> None:
    for path, _, _ in _differences(wanted.to_dict(), written.to_dict(), into_lists=True):
        key = _dotted(path)
        is_default = key in OPTIONS and to_yaml(wanted[key]) == to_yaml(written[key])
        if not is_default and not _follows(key, values, held):
            raise SetupError(
                f"`{key}` would become {to_yaml(written[key])}, not {to_yaml(wanted[key])}; set it by hand"
            )


def _moved_bases(source: Path, target: Path) -> dict[str, list[str]]:
    """Through a symbolic link the file has two folders, so only an absolute path suits both."""
    names = read_document(source).tree.get("base_config")
    folders = _real_folders(target)
    if not names or folders == {os.path.realpath(source.parent)}:
        return {}
    bases = [source.parent / name for name in (names if isinstance(names, list) else [names])]
    paths = [os.path.join(os.path.realpath(base.parent), base.name) for base in bases]
    if len(folders) > 1:
        return {"base_config": paths}
    return {"base_config": [os.path.relpath(path, os.path.realpath(target.parent)) for path in paths]}


def _real_folders(target: Path) -> set[str]:
    return {os.path.realpath(target.parent), os.path.dirname(os.path.realpath(target))}


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"
