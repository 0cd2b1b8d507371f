"""The classes that Python source registers with MindFormers, found by reading it and never by running it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

_TYPE_NAMES = ("bool", "int", "float", "str", "list", "tuple", "dict")


@dataclass(frozen=True)
class Signature:
    """What a class takes. A default that is not plain data is None."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # has every parameter
    required: tuple[str, ...] = ()
    takes_more: bool = True  # through **kwargs, or through a base class that was not read
    enforced: Mapping[str, list[str]] = field(default_factory=dict)  # the types that `args_type_check` demands
    numbers: tuple[str, ...] = ()  # by their annotation or default


Registry = dict[str, dict[str, Signature]]  # by role, such as "optimizer" or "mcore_config", and by name


class Classes:
    def __init__(self, modules: Iterable[ast.Module]) -> None:
        self.nodes = [node for module in modules for node in ast.walk(module)]
        classes = [node for node in self.nodes if isinstance(node, ast.ClassDef)]
        classes.sort(key=lambda node: bool(calls_of("register", node.decorator_list)))  # of two, the registered counts
        self.definitions = {node.name: node for node in classes}

    @cached_property
    def words(self) -> frozenset[object]:
        """The attributes, parameters and texts of the source."""
        named = (getattr(node, "attr", None) or getattr(node, "arg", None) for node in self.nodes)
        texts = (node.value for node in self.nodes if isinstance(node, ast.Constant))
        return frozenset([*named, *texts])

    def registered(self) -> Iterator[tuple[str, str, str]]:
        """The role and the name under which a config finds a class, and the class's own name."""
        for node in self.nodes:
            if isinstance(node, ast.ClassDef):
                for call in calls_of("register", node.decorator_list):
                    yield from _registrations(node.name, call, call.args)
            for call in calls_of("register_cls", [node]):
                if call.args and ((name := last_name(call.args[0])) in self.definitions or _has_alias(call)):
                    yield from _registrations(name, call, call.args[1:])

    def registry(self) -> Registry:
        registry: Registry = {}
        for role, name, class_name in self.registered():
            registry.setdefault(role, {})[name] = self.signature(class_name)
        return registry

    def signature(self, class_name: str) -> Signature:
        function = self.method(class_name, "__new__")
        if function is None or len(function.args.args) < 2:
            function = self.method(class_name, "__init__")
        return signature_of(function) if function else Signature()

    def method(self, class_name: str, name: str, seen: tuple[str, ...] = ()) -> ast.FunctionDef | None:
        if class_name not in self.definitions or class_name in seen:
            return None
        definition = self.definitions[class_name]
        own = (node for node in definition.body if isinstance(node, ast.FunctionDef) and node.name == name)
        inherited = (self.method(last_name(base), name, (*seen, class_name)) for base in definition.bases[:1])
        return next(own, None) or next(inherited, None)


def signature_of(function: ast.FunctionDef) -> Signature:
    arguments = function.args
    positional = arguments.args[1:]
    unset: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults))
    parameters = [*positional, *arguments.kwonlyargs]
    nodes = dict(zip(parameters, [*unset, *arguments.defaults, *arguments.kw_defaults], strict=False))
    defaults = {parameter.arg: literal(node) for parameter, node in nodes.items()}
    checks = [word for call in calls_of("args_type_check", function.decorator_list) for word in call.keywords]
    return Signature(
        defaults,
        required=tuple(parameter.arg for parameter, node in nodes.items() if node is None),
        takes_more=arguments.kwarg is not None,
        enforced={str(word.arg): names for word in checks if (names := _plain_types(word.value))},
        numbers=tuple(each.arg for each in parameters if _is_number(each, defaults.get(each.arg))),
    )


def calls_of(name: str, nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) == name]


def last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def literal(node: ast.expr | None) -> Any:
    try:
        value = ast.literal_eval(node) if node else None
    except (ValueError, TypeError):
        return None
    return list(value) if isinstance(value, tuple | set) else value


def _registrations(class_name: str, call: ast.Call, arguments: list[ast.expr]) -> Iterator[tuple[str, str, str]]:
    given: dict[Any, ast.expr] = dict(zip(("module_type", "alias", "legacy", "search_names"), arguments, strict=False))
    given |= {word.arg: word.value for word in call.keywords}
    if "module_type" not in given:
        return
    role = str(literal(given["module_type"]) or last_name(given["module_type"])).lower()
    if literal(given.get("legacy")) is False and role in ("config", "models"):
        role = f"mcore_{role}"
    other_names = literal(given.get("search_names")) or []
    names = [
        literal(given.get("alias")) or class_name,
        *(other_names if isinstance(other_names, list) else [other_names]),
    ]
    yield from ((role, str(name), class_name) for name in names)


def _has_alias(call: ast.Call) -> bool:
    """MindFormers registers some of MindSpore's classes under an alias."""
    return any(word.arg == "alias" and literal(word.value) for word in call.keywords)


def _plain_types(node: ast.expr) -> list[str]:
    """Lists the types that a config can hold. A class such as Tensor only widens what Python may pass."""
    return [name for name in map(last_name, getattr(node, "elts", [node])) if name in _TYPE_NAMES]


def _is_number(parameter: ast.arg, default: object) -> bool:
    annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
    if annotation:
        return annotation in ("int", "float", "Optional[int]", "Optional[float]")
    return type(default) in (int, float)
