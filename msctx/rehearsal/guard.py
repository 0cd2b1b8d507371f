"""Keeps a rehearsal away from the job's own files: known writes are redirected, and guard.c refuses the rest."""

import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from msctx.config.paths import owned_paths, redirections
from msctx.config.tree import lookup
from msctx.host.process import GUARDED_VARIABLE, REHEARSAL_VARIABLE
from msctx.rehearsal.standin import cached_build, compile_library
from msctx.system.imports import after_import, replace_everywhere

_SOURCE = Path(__file__).with_name("guard.c")
_OUTPUT_VARIABLE = "LOCAL_DEFAULT_PATH"  # where MindFormers keeps `output_dir`


def guard_variables(paths: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """What a process needs so that it cannot change these paths. Builds the guard on first use."""
    source = _SOURCE.read_text()
    library = cached_build("guard", source, lambda folder: compile_library(folder / "libguard.so", source, "-ldl"))
    # LD_PRELOAD cannot take a path with a space in it.
    joined = {"LD_PRELOAD": "libguard.so", "LD_LIBRARY_PATH": str(library)}
    variables = {name: ":".join(filter(None, (environ.get(name), value))) for name, value in joined.items()}
    inherited = [os.path.abspath(environ[_OUTPUT_VARIABLE])] if environ.get(_OUTPUT_VARIABLE) else []
    return variables | {GUARDED_VARIABLE: _listed([*paths, *inherited])}


def refused_paths(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return list(dict.fromkeys((folder / "refused.txt").read_text(errors="replace").splitlines()))
    return []


def guard(tree: Mapping[Any, Any]) -> None:
    """Add the paths of a config that the script has brought."""
    os.environ[GUARDED_VARIABLE] = _listed([*os.environ[GUARDED_VARIABLE].split("\n"), *owned_paths(tree)])


def redirect_builders() -> None:
    """Whichever builder and config the script uses."""
    after_import("mindformers", _redirect_mindformers)
    after_import("msctx.runtime.build", lambda build: build.BEFORE_BUILDING.append(guard))


def _redirect_mindformers(mindformers: Any) -> None:
    """A config is redirected when it is read, and again when it is used: the script may have changed it."""

    def redirect_loaded(config: Any, /, *args: Any, **kwargs: Any) -> None:
        read(config, *args, **kwargs)
        if args:
            _redirect(config)

    def redirecting(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, MutableMapping):
                    _redirect(argument)
            return method(*args, **kwargs)

        return redirected

    read = mindformers.MindFormerConfig.__init__
    mindformers.MindFormerConfig.__init__ = redirect_loaded
    mindformers.Trainer.__init__ = redirecting(mindformers.Trainer.__init__)
    replace_everywhere("mindformers", "build_context", redirecting)
    replace_everywhere("mindformers", "set_output_path", lambda _: lambda path: guard({"output_dir": path}))


def _redirect(config: MutableMapping[str, Any]) -> None:
    guard(config)
    for key, path in redirections(config, os.environ[REHEARSAL_VARIABLE]).items():
        section_key, _, name = key.rpartition(".")
        section = lookup(config, section_key) if section_key else config
        if isinstance(section, MutableMapping):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            section[name] = path


def _listed(paths: Iterable[str]) -> str:
    """Lists each path as the guard will meet it: its own entry, its target, and the targets of the links in it."""
    found: dict[str, None] = {}
    for path in filter(None, paths):
        folder, name = os.path.split(path)
        found |= dict.fromkeys([os.path.join(os.path.realpath(folder), name), os.path.realpath(path)])
        with suppress(OSError), os.scandir(path) as inside:
            found |= dict.fromkeys(os.path.realpath(entry) for entry in inside if entry.is_symlink() and entry.is_dir())
    return "\n".join(found)
