"""Changing a package that the user's script may import, without importing it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module once it has been imported, before the importer gets it."""
    sys.meta_path.insert(0, _Watcher(name, action))


def replace_everywhere(package: str, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace a function in every loaded module of a package, since each has imported it by name."""
    replacements: dict[Any, Any] = {}
    for module_name, module in list(sys.modules.items()):
        function = vars(module).get(name) if f"{module_name}.".startswith(f"{package}.") else None
        if callable(function):
            if function not in replacements:
                replacements[function] = wrap(function)
            setattr(module, name, replacements[function])


class _Watcher:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name = name
        self.action = action
        self.is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            self.action(module)

        spec.loader.exec_module = execute_then_act
        return spec  # type: ignore[no-any-return]
