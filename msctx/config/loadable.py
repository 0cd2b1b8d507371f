"""What keeps MindFormers' own loader from a config that msctx can read."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import yaml

from msctx.config.config import Config
from msctx.config.paths import model_folder
from msctx.diagnostics import Origin

Obstacle = tuple[Origin, str, str]  # with the cause and the remedy

_MOST_DEPTH = 10


def obstacles(config: Config, *, limits_depth: bool) -> Iterator[Obstacle]:
    files = [path for path in config.files if path.lower().endswith((".yaml", ".yml"))]
    if config["use_legacy"] is False and (folder := model_folder(config)):
        files.append(str(folder / "config.json"))
    for path in filter(os.path.isfile, files):
        yield from _of_bytes(path, Path(path).read_bytes())
    if limits_depth and (key := next(_too_deep(config.written), None)):
        yield config.origin(key), f"`{key}` is more than {_MOST_DEPTH} mappings deep", "flatten it"


@lru_cache(maxsize=64)  # a config is checked again for each fix that is tried
def _of_bytes(path: str, data: bytes) -> tuple[Obstacle, ...]:
    try:
        text = data.decode()
        if "\0" in text:
            return ((Origin("file", path, 1), "it is not UTF-8", "save it as UTF-8"),)
        if path.endswith(".json") and text.startswith("\ufeff"):
            return ((Origin("file", path, 1), "it starts with a BOM", "save it as UTF-8 without a BOM"),)
        if "\t" in text and not path.endswith(".json"):  # PyYAML's own parser, unlike libyaml, refuses most tabs
            yaml.compose(text, yaml.SafeLoader)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        return ((Origin("file", path, line), "this line is not UTF-8", "save the file as UTF-8"),)
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
        origin = Origin("file", path, line + 1, column + 1, "".join(text.splitlines()[line : line + 1]))
        return ((origin, "this line has a tab", "write spaces instead"),)
    return ()


def _too_deep(value: object, names: tuple[str, ...] = ()) -> Iterator[str]:
    if len(names) > _MOST_DEPTH:
        yield ".".join(names)
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _too_deep(inner, (*names, str(name)))
