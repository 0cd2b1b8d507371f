"""The conditions under which MindFormers' constructors raise, as `scripts/make_tables.py` found them in its source.

A condition is a list: an operator, and then its operands. `["arg", name, default]` and `["value", x]` are the leaves.
"""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msctx.diagnostics import to_yaml

Tree = Sequence[Any]
Arguments = Callable[..., Any]  # from a name, and its default if it has one, to its value. Raises Undecided

TYPES: dict[str, type] = {each.__name__: each for each in (bool, int, float, str, list, dict)}
FUNCTIONS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (len, abs, min, max, int, float, bool)}
FUNCTIONS |= {name: getattr(str, name) for name in ("lower", "upper", "startswith", "endswith")}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": lambda left, right: left * right if isinstance(left + right, int | float) else _undecided(),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": lambda left, right: left % right if isinstance(left, int | float) else _undecided(),
    "is": operator.is_,
    "not": operator.not_,
    "item": operator.getitem,
    "in": lambda item, items: item in items,
    "isinstance": lambda value, names: isinstance(value, tuple(TYPES[name] for name in names)),
}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<", "in": "not in", "is": "is not"}
_WORDS = {
    "==": "is",
    "!=": "is not",
    "in": "is in",
    "not in": "is not in",
    "<": "is below",
    ">": "is above",
    "<=": "is at most",
    ">=": "is at least",
}


class Undecided(Exception):
    """The condition depends on something that the config does not say."""


@dataclass(frozen=True)
class Guard:
    place: str  # the function of MindFormers' that raises, and the number of the `raise` in it
    conditions: Sequence[Tree]  # all must hold

    def fires(self, arguments: Arguments) -> bool:
        try:
            return all(_value(each, arguments) for each in self.conditions)
        except (Undecided, TypeError, ValueError, LookupError, ArithmeticError):
            return False

    def names(self) -> list[str]:
        """Lists the arguments that it reads, those of the innermost condition first."""
        return list(dict.fromkeys(name for each in reversed(self.conditions) for name in _names(each)))

    def reason(self, arguments: Arguments, called: Callable[[str], str]) -> str:
        """Why it fires, in words. `called` gives the config's name for an argument."""
        parts = (part for each in self.conditions for part in _reasons(each, True, arguments, called))
        return " and ".join(dict.fromkeys(parts))


def guards_of(release: str, subject: str) -> list[Guard]:
    """`subject` is a role and a class, `monitor_config`, or for an mcore model `model`, `latent` or `experts`."""
    number = _table()["releases"].get(release, {"plain": {}})["plain"].get(subject)
    return [] if number is None else [Guard(*each) for each in _table()["shared"][number]]


def other_guards(release: str) -> list[str]:
    """The places of those whose conditions are not plain."""
    return list(_table()["releases"][release]["others"])


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_name("guards.json").read_bytes())
    return table


def _undecided() -> Any:
    raise Undecided


def _value(tree: Tree, arguments: Arguments) -> Any:
    kind, *parts = tree
    if kind == "value":
        return parts[0]
    if kind == "arg":
        return arguments(*parts)
    if kind == "if":
        return _value(parts[1] if _value(parts[0], arguments) else parts[2], arguments)
    if kind in ("and", "or"):
        return _value(_deciding(tree, arguments), arguments)
    function = _OPERATORS.get(kind) or FUNCTIONS.get(kind) or _undecided()
    return function(*(_value(each, arguments) for each in parts))


def _deciding(tree: Tree, arguments: Arguments) -> Tree:
    """The operand at which Python stops in an `and` or an `or`."""
    kind, *parts = tree
    found: Tree = next((each for each in parts[:-1] if bool(_value(each, arguments)) == (kind == "or")), parts[-1])
    return found


def _names(tree: Tree) -> Iterator[str]:
    if tree[0] == "arg":
        yield tree[1]
    elif tree[0] != "value":
        yield from (name for each in tree[1:] for name in _names(each))


def _reasons(tree: Tree, holds: bool, arguments: Arguments, called: Callable[[str], str]) -> Iterator[str]:
    """The simple facts that make the condition true, or false."""
    kind, *parts = tree
    if kind == "not":
        yield from _reasons(parts[0], not holds, arguments, called)
    elif kind == "if":
        yield from _reasons(parts[1] if _value(parts[0], arguments) else parts[2], holds, arguments, called)
    elif kind in ("and", "or"):
        all_count = holds == (kind == "and")
        deciding = parts if all_count else [_deciding(tree, arguments)]
        for each in deciding:
            yield from _reasons(each, holds, arguments, called)
    elif not any(_names(tree)):
        return
    elif kind == "isinstance":
        types = " or ".join(dict.fromkeys(TYPES[name].__name__ for name in parts[1][1])) or "object of Python's"
        yield f"{_text(parts[0], arguments, called)} is {'a' if holds else 'no'} {types}"
    elif kind in _OPPOSITES:
        relation = kind if holds else _OPPOSITES[kind]
        left, right = (_text(each, arguments, called) for each in parts)
        is_equal = relation in ("==", "is") and parts[1][0] == "value"
        yield f"{left.removesuffix(f' ({right})') if is_equal else left} {_WORDS.get(relation, relation)} {right}"
    else:
        yield f"{_text(tree, arguments, called).rpartition(' (')[0]} is {to_yaml(_value(tree, arguments))[:60]}"


def _text(tree: Tree, arguments: Arguments, called: Callable[[str], str]) -> str:
    kind, *parts = tree
    if kind == "if":
        return _text(parts[1] if _value(parts[0], arguments) else parts[2], arguments, called)
    if kind in ("and", "or"):
        return _text(_deciding(tree, arguments), arguments, called)
    value = to_yaml(_value(tree, arguments))[:120]
    if kind == "arg":
        return f"`{called(parts[0])}` ({value})"
    if not any(_names(tree)):
        return value
    texts = [_text(each, arguments, called) for each in parts]
    if kind == "item":
        return f"item {texts[1]} of {texts[0]} ({value})"
    return f"{kind} of {', '.join(texts)} ({value})" if kind in FUNCTIONS else f"{f' {kind} '.join(texts)} ({value})"
