"""The classes that a job can name: those of its MindFormers release, and the user's own."""

import ast
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from msctx.config.schema.releases import RELEASES, TESTED_RELEASE, MindFormers, span
from msctx.config.schema.source import Classes, Signature
from msctx.job.component import Component

_MOST_FILES = 2000


@dataclass(frozen=True)
class Registry:
    release: MindFormers
    suited: str | None = None  # where the release was not given: those that suit the config
    sources: tuple[str, ...] = ()  # the user's folders and scripts

    def own_signature(self, component: Component) -> Signature | None:
        """Returns None unless the user's source has this class."""
        for source in self.sources:
            if (signature := _registered(source).get((component.role, component.class_name))) is not None:
                return signature
        module, _, name = str(component.own_source.otherwise("")).rpartition(".")
        if name != component.class_name:
            return None
        files = (str(Path(source, f"{module}.py")) for source in self.sources)
        return next((classes.signature(name) for classes in map(_classes, files) if name in classes.definitions), None)

    def signature(self, component: Component) -> Signature | None:
        """Returns None for a class that is not known."""
        if own := self.own_signature(component):
            return own
        if component.own_source.given or not self.release.has(component.role, component.class_name):
            return None
        return self.release.signature(component.role, component.class_name)

    def is_built_in(self, component: Component) -> bool:
        return self.signature(component) is not None and self.own_signature(component) is None

    def is_mentioned(self, name: str) -> bool:
        """Whether the user's source has this name as an attribute, a parameter or a text, and so may read it."""
        return any(name in _classes(source).words for source in self.sources)

    def names(self, role: str) -> list[str]:
        own = [name for source in self.sources for own_role, name in _registered(source) if own_role == role]
        return [*self.release.names(role), *own]


@cache
def installed_release() -> str | None:
    """Finds MindFormers' release, if msctx knows it. `importlib.metadata` would add a tenth to a check's time."""
    package = find_spec("mindformers")
    records = Path(package.origin).parent.parent.glob("mindformers-*-info") if package and package.origin else ()
    releases = (".".join(record.name.split("-")[1].split(".")[:2]) for record in records)
    return next((release for release in releases if release in RELEASES), None)


def own_sources(paths: Iterable[str | os.PathLike[str]] = ()) -> tuple[str, ...]:
    """MindFormers itself looks in the folder that REGISTER_PATH names."""
    return tuple(os.fspath(path) for path in (*paths, os.environ.get("REGISTER_PATH")) if path)


def registry_for(components: Iterable[Component], release: str | None, sources: tuple[str, ...]) -> Registry:
    """Without a release, those that know most of the config are its own, and the nearest to the tested one judges."""
    if release:
        return Registry(RELEASES[release], None, sources)
    exact = [each for each in RELEASES.values() if each.is_exact and could_read(each, components)]
    unknown = {each: sum(_unknown_names(component, each) for component in components) for each in exact}
    suited = [each for each in exact if unknown[each] == min(unknown.values())]
    if (between := RELEASES["1.5"]) and RELEASES["1.3"] in exact and _mixes_neighbours(components, between, suited):
        suited = [between]
    nearest = min(suited, key=lambda each: abs(each.number - RELEASES[TESTED_RELEASE].number))
    return Registry(nearest, span(suited), sources)


def could_read(release: MindFormers, components: Iterable[Component]) -> bool:
    """mcore came with 1.6."""
    return release.since("1.6") or not any(each.role == "mcore_config" for each in components)


def _mixes_neighbours(components: Iterable[Component], between: MindFormers, suited: list[MindFormers]) -> bool:
    """A release that was not read suits a config that has names of the release before it and of the one after."""
    named = [component for component in components if component.class_key]
    known = (
        sum(each.has(component.role, component.class_name) for component in named) for each in (between, suited[-1])
    )
    return next(known) > next(known)


def _unknown_names(component: Component, release: MindFormers) -> int:
    """A key that a release refuses counts as much as a class that it lacks."""
    if component.class_key and not release.has(component.role, component.class_name):
        return 1
    if component.role == "mcore_config":  # a key that only other releases map
        common = release.conversion("").fields
        own = release.conversion(component.class_name).fields
        return sum(name in common and common[name] in own and name not in own for name in component.arguments)
    signature = release.signature(component.role, component.class_name)
    known = release.closed_sections.get(component.role, None if signature.takes_more else signature.defaults)
    # Every release refuses a misspelt key, also those whose tables cannot tell.
    return (
        0
        if known is None
        else sum(name not in known and _any_release_takes(component, name) for name in component.arguments)
    )


def _any_release_takes(component: Component, name: str) -> bool:
    return any(
        name
        in release.closed_sections.get(component.role, release.signature(component.role, component.class_name).defaults)
        for release in RELEASES.values()
    )


@cache
def _registered(source: str) -> dict[tuple[str, str], Signature]:
    registry = _classes(source).registry()
    return {(role, name): signature for role, named in registry.items() for name, signature in named.items()}


@cache
def _classes(source: str) -> Classes:
    return Classes(_modules(source))


def _modules(source: str) -> Iterator[ast.Module]:
    is_folder = os.path.isdir(source)
    paths = islice(Path(source).rglob("*.py"), _MOST_FILES) if is_folder else [Path(source)]
    for path in paths:
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            text = path.read_bytes() if path.is_file() else b""
            if not is_folder or b"MindFormerRegister" in text:
                yield ast.parse(text)
