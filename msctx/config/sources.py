"""A path with its `base_config` files, or a Python object, becomes one Document."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from msctx.config.document import Document, exceeded_limit, read_document, refusal
from msctx.config.tree import leaves, merged
from msctx.diagnostics import Origin, to_yaml

MAX_FILES = 32

FROM_DICT = Origin("dict")


def from_file(path: Path) -> Document:
    """Bases combine as in MindFormers: a later one replaces whole sections, then the file is merged in."""
    files_read = count(1)

    def read(path: Path, parents: tuple[str, ...]) -> Document:
        own = read_document(path)
        names = own.tree.pop("base_config", None) or []
        at = own.origins.get("base_config", FROM_DICT)
        chain = (*parents, os.path.realpath(path))
        bases = Document()
        if not isinstance(names, list):
            names = [names]
        for name in names:
            if not isinstance(name, str) or not os.path.isfile(path.parent / name):
                help = f"name a file, relative to {path.parent}/"
                raise refusal("unreadable-file", f"no base file {to_yaml(name)}", help, at, "base_config")
            if os.path.realpath(path.parent / name) in chain:
                message = f"`base_config` leads back to {name}"
                raise refusal("cycle", message, "remove one link of the cycle", at, "base_config")
            if next(files_read) >= MAX_FILES:
                message = f"`base_config` draws on more than {MAX_FILES} files"
                raise refusal("too-large", message, "merge some of them", at, "base_config")
            base = read(path.parent / name, chain)
            bases.tree |= base.tree
            bases.origins |= base.origins
            bases.problems += base.problems
            bases.bases += [path.parent / name, *base.bases]
        tree = merged(bases.tree, own.tree)
        origins = bases.origins | own.origins
        return Document(tree, origins, bases.problems + own.problems, bases.bases, inherited=bases.tree)

    return read(path, ())


def from_object(source: object) -> Document:
    """Copy a dict, a Namespace, a dataclass or one of MindFormers' configs, so that the original is never touched."""
    if convert := getattr(type(source), "convert_args_to_mindformers_config", None):
        source = convert(source)
    source = _plain(source)
    if not isinstance(source, Mapping):
        help = "pass a path, a dict, a Namespace, a dataclass, a MindFormerConfig or a TrainingArguments"
        raise refusal("bad-value", f"a config cannot be a {type(source).__name__}", help, FROM_DICT)
    tree = plain_copy(source)
    if tree.get("base_config"):
        message = "`base_config` is relative to a file, and this config is a dict"
        raise refusal("bad-value", message, "pass the file's path instead", FROM_DICT, "base_config")
    return Document(tree, dict.fromkeys(dict(leaves(tree)), FROM_DICT))


def plain_copy(root: Any) -> Any:
    values = count(1)

    def copy(value: Any, depth: int) -> Any:
        if limit := exceeded_limit(next(values), depth):
            raise refusal("too-large", limit, "does it contain itself?", FROM_DICT)
        if depth == 1:
            value = _section_of(value)
        value = _plain(value)
        if isinstance(value, Mapping):
            return {name: copy(item, depth + 1) for name, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    return copy(root, 0)


def _plain(value: Any) -> Any:
    """Returns what a YAML file would hold in its place. NumPy is known by name, to avoid importing it."""
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _section_of(value: Any) -> Any:
    """MindFormers keeps some sections as objects. They are known by name, to avoid importing it."""
    ancestry = {cls.__name__ for cls in type(value).__mro__}
    if "BaseArgsConfig" in ancestry:
        return vars(value)
    if "TransformerOpParallelConfig" in ancestry:
        return {name: item for name, item in value.to_dict().items() if name not in ("recompute", "swap")}
    return value.to_dict() if "TransformerRecomputeConfig" in ancestry else value
