"""Reading, overriding and normalising a config."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from msctx.config.config import OVERRIDE, Config
from msctx.config.document import Document
from msctx.config.schema.kinds import FLAG, Kind
from msctx.config.schema.options import (
    MINDFORMERS_CONTEXT_KEYS,
    OPTIONS,
    OWN_SECTIONS,
    SECTIONS,
    TOP_LEVEL_KEYS,
    Option,
)
from msctx.config.sources import FROM_DICT, from_file, from_object, plain_copy
from msctx.config.tree import Tree, freeze, join, nested, thaw
from msctx.diagnostics import Diagnostic, Fix, Origin, Severity, nearest, only_slip_of, raise_errors, to_yaml

Source = str | os.PathLike[str] | Mapping[str, Any] | Config | Any  # Any: MindFormers' TrainingArguments

_KNOWN_KEYS = (*OPTIONS, *SECTIONS)
_MAX_PROBLEMS = 100


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """Normalise a YAML or JSON file, a dict, a MindFormerConfig or a TrainingArguments.

    `overrides` maps dotted keys to values that go on top. Raises ConfigError with every bad key and value.
    """
    config = read_config(source, overrides)
    raise_errors(problem for problem in config.problems if not is_ignored(problem, config.ignored))
    return config


def read_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """Works as `load_config`, but leaves bad keys and values in `problems`, so that the rules can still run."""
    if isinstance(source, Config):
        if not overrides:
            return source
        duplicates = [problem for problem in source.problems if problem.code in ("duplicate-key", "guessed-encoding")]
        document = Document(thaw(source.written or source.tree), dict(source.origins), duplicates)
        path = source.path
        document.bases = [Path(name) for name in source.files[1:]]
    elif isinstance(source, str | os.PathLike):
        document = from_file(Path(source))
        path = os.fspath(source)
    else:
        document = from_object(source)
        path = None
    for key, value in (overrides or {}).items():
        document.tree = nested({key: plain_copy(value)}, onto=document.tree)
        kept = {old: origin for old, origin in document.origins.items() if not old.startswith(f"{key}.")}
        document.origins = kept | {key: OVERRIDE}
    normaliser = _Normaliser(document)
    tree = freeze(normaliser.section(document.tree, ""))
    if tree and path and TOP_LEVEL_KEYS.isdisjoint(tree):
        message = "no key of this file is one that msctx knows"
        help = "is the job's config inside one of its sections?"
        document.problems.append(Diagnostic("no-known-key", "warning", "", message, help, Origin("file", path)))
    files = (path, *map(str, document.bases)) if path else ()
    config = Config(tree, path, document.origins, tuple(document.problems), written=freeze(document.tree), files=files)
    misspelt = () if "unknown-key" in config.ignored else normaliser.misspelt
    return replace(config, refused=frozenset({*normaliser.refused, *misspelt}))


def with_own_settings(config: Config, *, ignore: Iterable[str] = (), **cluster: Any) -> Config:
    """The config with more rules ignored, and with the values of `msctx.cluster` that are not None."""
    values = cluster_values(cluster)
    if names := [*ignore]:
        values["msctx.ignore"] = [*config.ignored, *names]
    return read_config(config, values)


def cluster_values(cluster: Mapping[str, Any]) -> dict[str, Any]:
    return {f"msctx.cluster.{name}": value for name, value in cluster.items() if value is not None}


def bad_value(key: str, kind: Kind[Any], value: object, origin: Origin) -> Diagnostic:
    text = to_yaml(value)[:80]
    near = nearest(text, map(str, kind.spellings), cutoff=0.7)
    help = f"expected {kind.expects}" + (f"; did you mean {near}?" if near else "")
    is_slip = near and only_slip_of(text, map(str, kind.spellings)) == near
    fix = Fix({key: kind.parse(near) if kind is FLAG else near}) if is_slip else Fix()
    return Diagnostic("bad-value", "error", key, f"`{key}` cannot be {text}", help, origin, fix=fix)


def is_ignored(problem: Diagnostic, ignored: tuple[str, ...]) -> bool:
    """A value that cannot be read cannot be applied either, so `bad-value` is never ignored."""
    return problem.code in ignored and problem.code != "bad-value"


@cache
def _names_in(section: str) -> tuple[str, ...]:
    return tuple(known.rpartition(".")[2] for known in _KNOWN_KEYS if known.rpartition(".")[0] == section)


class _Normaliser:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.refused: set[str] = set()
        self.misspelt: set[str] = set()  # their defaults would only cause further errors

    def section(self, values: Tree, section: str) -> Tree:
        result: Tree = {}
        for name, value in values.items():
            key = join(section, name)
            if value is None and self.document.origins.get(key) is OVERRIDE:  # an override deleted it
                continue
            if "." in str(name) or not (key in OPTIONS or key in SECTIONS):
                result[name] = value
                self._unknown(key, section, values)
            elif value is None:
                continue
            elif key in OPTIONS:
                result[name] = self._parsed(OPTIONS[key], value)
            elif isinstance(value, Mapping):
                result[name] = self.section(dict(value), key)
            elif key.partition(".")[0] in OWN_SECTIONS:
                self.refused.add(key)
                help = f"write `key: value` lines under `{name}:`, with a space after each colon"
                message = f"`{key}` is {to_yaml(value)[:80]}, not a section"
                self.document.problems.append(Diagnostic("bad-value", "error", key, message, help, self._origin(key)))
            else:
                result[name] = value
        return result

    def _parsed(self, option: Option, value: Any) -> Any:
        try:
            return option.kind.parse(value)
        except ValueError:
            self.refused.add(option.key)
            self.document.problems.append(bad_value(option.key, option.kind, value, self._origin(option.key)))
            return None

    def _unknown(self, key: str, section: str, siblings: Tree) -> None:
        if key in MINDFORMERS_CONTEXT_KEYS or len(self.document.problems) >= _MAX_PROBLEMS:
            return
        name = key.removeprefix(f"{section}.")
        ours = section.partition(".")[0] in OWN_SECTIONS
        near = nearest(name, _names_in(section), cutoff=0.7 if ours else 0.92)
        elsewhere = [known for known in _KNOWN_KEYS if known.rpartition(".")[2] == name] if ours else []
        fix = Fix()
        if key in _KNOWN_KEYS:
            help = "nest it: dotted keys are for `--set` only"
        elif elsewhere:
            help = f"move it: the option is `{elsewhere[0]}`" + ("" if "." in elsewhere[0] else ", at the top level")
        elif near and (ours or near not in siblings):
            help = f"did you mean `{near}`?"
            if near not in siblings:
                is_safe = self._cannot_run(section) and only_slip_of(name, _names_in(section)) == near
                fix = Fix.renaming(key, join(section, near), siblings.get(name), safe=is_safe)
                if ours:
                    self.misspelt |= {join(section, near)}
        elif ours:
            help = "remove it; `msctx schema` lists the options"
            fix = Fix({key: None} if "." not in name else {})
        else:
            return
        origin = self._origin(key)
        origin = replace(origin, column=max(origin.source_line.find(name), 0) + 1)
        severity: Severity = "error" if ours else "warning"
        self.document.problems.append(
            Diagnostic("unknown-key", severity, key, f"unknown key `{key}`", help, origin, fix=fix)
        )

    def _cannot_run(self, section: str) -> bool:
        """Says whether an unknown key here stops the job. MindFormers' own builder passes those of `context` over."""
        top = section.partition(".")[0]
        return top in OWN_SECTIONS and (top != "context" or "trainer" not in self.document.tree)

    def _origin(self, key: str) -> Origin:
        origins = self.document.origins
        inside = (origin for inner, origin in origins.items() if inner.startswith(f"{key}."))
        return origins.get(key) or next(inside, FROM_DICT)
