"""Finds each `raise` and `assert` that a constructor can reach, with the condition on its arguments that leads there.

The source is followed statement by statement, into the helpers that it calls. A condition is a tree of JSON lists,
which msctx/config/schema/guards.py evaluates. What is not a plain function of the arguments becomes UNKNOWN.
"""

import ast
import json
from dataclasses import dataclass, field

from msctx.config.schema.guards import FUNCTIONS, TYPES
from msctx.config.schema.source import last_name

UNKNOWN = ["?"]
MORE_ARGUMENTS = ["kwargs"]  # stands for a mapping or an object whose entries are the arguments
MOST_CHARACTERS = 700
MOST_DEPTH = 4
OPERATORS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
    ast.Is: "is",
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
}
NEGATED = {ast.NotIn: "in", ast.IsNot: "is"}


@dataclass
class Guard:
    place: str  # the function that holds it, and its number there
    conditions: list

    @property
    def is_plain(self):
        return (
            bool(self.conditions) and all(map(is_decidable, self.conditions)) and '"arg"' in json.dumps(self.conditions)
        )


@dataclass
class Scope:
    owner: str  # the class or the module
    function: ast.FunctionDef
    names: dict
    attributes: dict  # of `self`, shared with the methods that it calls
    reached_if: list
    depth: int = 0
    results: list = field(default_factory=list)


def is_decidable(tree):
    kind, *parts = tree
    if kind in ("arg", "value"):
        return True
    if kind == "or":
        return any(map(is_decidable, parts))
    if kind == "if":
        return is_decidable(parts[0]) and any(map(is_decidable, parts[1:]))
    return tree not in (UNKNOWN, MORE_ARGUMENTS) and all(map(is_decidable, parts))


def is_foreign(type_name):
    """Whether no value in a config can be of this type."""
    return type_name in ("tuple", "set", "Tensor", "Cell", "Parameter", "LearningRateSchedule", "Float", "BFloat")


def bounded(tree):
    return tree if len(json.dumps(tree)) <= MOST_CHARACTERS else UNKNOWN


def chosen(condition, if_true, if_false):
    if if_true == if_false or condition[0] == "value":
        return if_true if if_true == if_false or condition[1] else if_false
    return bounded(["if", condition, if_true, if_false]) if is_decidable(condition) else UNKNOWN


def constant(node):
    try:
        value = ast.literal_eval(node)
        return ["value", json.loads(json.dumps(sorted(value) if isinstance(value, set) else value, allow_nan=False))]
    except (ValueError, TypeError):
        return UNKNOWN


class Reader:
    def __init__(self, classes, modules):
        self.classes = classes
        self.guards = []
        top_level = [node for module in modules for node in module.body]
        self.functions = unique((node.name, node) for node in top_level if isinstance(node, ast.FunctionDef))
        assignments = (
            node for node in top_level if isinstance(node, ast.Assign) and last_name(node.targets[0]).isupper()
        )
        self.constants = unique((last_name(node.targets[0]), constant(node.value)) for node in assignments)

    def read(self, class_name, method, *, attributes=None, config=None):
        """`config` gives the attributes of an argument called `config`, where that is what the user sets."""
        self.guards = []
        self.class_name = class_name
        self.config = config
        self.has_own_fields = method == "__post_init__"
        owner, function = self.find(class_name, method)
        if function is None:
            return [], {}
        names = {name: UNKNOWN if config is not None else tree for name, tree in self.arguments(function).items()}
        if config is not None:
            names["config"] = MORE_ARGUMENTS
        scope = Scope(owner, function, names, dict(attributes or {}), [])
        self.block(function.body, scope)
        return self.guards, scope.attributes

    def find(self, class_name, method):
        while definition := self.classes.definitions.get(class_name):
            for node in definition.body:
                if isinstance(node, ast.FunctionDef) and node.name == method:
                    return class_name, node
            base = last_name(definition.bases[0]) if definition.bases else None
            class_name = base if base != class_name else None
        return None, None

    def arguments(self, function):
        names = {name: ["arg", name, *default[1:]] for name, default in defaults_of(function).items()}
        return names | ({function.args.kwarg.arg: MORE_ARGUMENTS} if function.args.kwarg else {})

    def block(self, statements, scope):
        """Returns whether the code after it can be reached."""
        return all(self.statement(node, scope) for node in statements)

    def statement(self, node, scope):
        if isinstance(node, ast.Raise | ast.Assert):
            failing = [["not", self.value(node.test, scope)]] if isinstance(node, ast.Assert) else []
            self.add_guard(node, scope, failing)
            return isinstance(node, ast.Assert)
        if isinstance(node, ast.Return):
            scope.results.append((scope.reached_if, self.value(node.value, scope) if node.value else ["value", None]))
            return False
        if isinstance(node, ast.If):
            return self.branches(node, scope)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            value = self.value(node.value, scope)
            for target in getattr(node, "targets", None) or [node.target]:
                self.assign(target, value, scope)
        elif isinstance(node, ast.Expr):
            self.value(node.value, scope)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            self.opaque(node, scope)
        return True

    def add_guard(self, node, scope, failing):
        siblings = [each for each in ast.walk(scope.function) if isinstance(each, ast.Raise | ast.Assert)]
        number = sorted(each.lineno for each in siblings).index(node.lineno) + 1
        place = ".".join(filter(None, (scope.owner, scope.function.name)))
        conditions = [
            each for each in (*scope.reached_if, *failing) if each not in (["value", True], ["not", ["value", False]])
        ]
        if ["value", False] not in conditions:
            self.guards.append(Guard(f"{place} {number}", conditions))

    def branches(self, node, scope):
        condition = self.value(node.test, scope)
        before = (scope.names, dict(scope.attributes), scope.reached_if)
        ends = []
        for body, holds in ((node.body, condition), (node.orelse, ["not", condition])):
            scope.names = dict(before[0])
            scope.reached_if = [*before[2], holds]
            scope.attributes.clear()
            scope.attributes.update(before[1])
            returns = len(scope.results)
            goes_on = self.block(body, scope)
            ends.append((goes_on, scope.names, dict(scope.attributes), scope.reached_if, len(scope.results) > returns))
        live = [end for end in ends if end[0]] or ends
        scope.names = merged(condition, live[0][1], live[-1][1], lambda name: UNKNOWN)
        scope.attributes.update(merged(condition, live[0][2], live[-1][2], self.unset_attribute))
        # Code after a `raise` is judged as if that were not there. Code after a `return` is reached only otherwise.
        has_returned = any(end[4] for end in ends)
        scope.reached_if = before[2] if not has_returned else live[0][3] if len(live) == 1 else [*before[2], UNKNOWN]
        return any(end[0] for end in ends)

    def opaque(self, node, scope):
        """A loop, a `try` or the like: its guards are listed, and what it assigns is no longer known."""
        before = scope.reached_if
        returns = len(scope.results)
        stored = [each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)]
        for target in stored:
            self.assign(target, UNKNOWN, scope)
        for part in (node, *getattr(node, "handlers", ())):
            for body in ("body", "orelse", "finalbody"):
                scope.reached_if = [*before, UNKNOWN]
                self.block(getattr(part, body, ()), scope)
        for target in stored:
            self.assign(target, UNKNOWN, scope)
        scope.reached_if = [*before, UNKNOWN] if len(scope.results) > returns else before

    def assign(self, target, value, scope):
        if isinstance(target, ast.Name):
            scope.names[target.id] = value
        elif isinstance(target, ast.Attribute) and last_name(target.value) == "self":
            scope.attributes[target.attr] = value
        elif isinstance(target, ast.Attribute) and self.value(target.value, scope) == MORE_ARGUMENTS:
            scope.attributes[f"config.{target.attr}"] = UNKNOWN
        else:
            for part in getattr(target, "elts", None) or [getattr(target, "value", None)]:
                if part is not None:
                    self.assign(part, UNKNOWN, scope)

    def unset_attribute(self, name):
        return ["arg", name] if self.has_own_fields else UNKNOWN

    def value(self, node, scope):
        read = getattr(self, f"of_{type(node).__name__}", None)
        return bounded(read(node, scope)) if read else constant(node)

    def of_Name(self, node, scope):
        return scope.names.get(node.id) or self.constants.get(node.id, UNKNOWN)

    def of_Attribute(self, node, scope):
        if isinstance(node.value, ast.Name) and node.value.id == "self":
            return scope.attributes.get(node.attr) or self.unset_attribute(node.attr)
        if self.value(node.value, scope) == MORE_ARGUMENTS and self.config is not None:
            return scope.attributes.get(f"config.{node.attr}") or self.config.get(node.attr, ["arg", node.attr])
        return UNKNOWN

    def of_BoolOp(self, node, scope):
        return ["and" if isinstance(node.op, ast.And) else "or", *(self.unreached(each, scope) for each in node.values)]

    def of_IfExp(self, node, scope):
        return chosen(
            self.value(node.test, scope), self.unreached(node.body, scope), self.unreached(node.orelse, scope)
        )

    def unreached(self, node, scope):
        """The value of a part that may be skipped."""
        before = scope.reached_if
        scope.reached_if = [*scope.reached_if, UNKNOWN]
        value = self.value(node, scope)
        scope.reached_if = before
        return value

    def of_UnaryOp(self, node, scope):
        return ["not", self.value(node.operand, scope)] if isinstance(node.op, ast.Not) else constant(node)

    def of_BinOp(self, node, scope):
        name = OPERATORS.get(type(node.op))
        return [name, self.value(node.left, scope), self.value(node.right, scope)] if name else UNKNOWN

    def of_Compare(self, node, scope):
        values = [self.value(each, scope) for each in (node.left, *node.comparators)]
        if values == [MORE_ARGUMENTS, ["value", None]] and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return ["value", isinstance(node.ops[0], ast.IsNot)]
        parts = [
            ["not", [NEGATED[type(op)], left, right]] if type(op) in NEGATED else [OPERATORS[type(op)], left, right]
            for op, left, right in zip(node.ops, values, values[1:], strict=False)
        ]
        return parts[0] if len(parts) == 1 else ["and", *parts]

    def of_Subscript(self, node, scope):
        return ["item", self.value(node.value, scope), self.value(node.slice, scope)]

    def of_Call(self, node, scope):
        name = last_name(node.func)
        arguments = [self.value(each, scope) for each in node.args]
        owner = self.value(node.func.value, scope) if isinstance(node.func, ast.Attribute) else None
        if name == "getattr" and arguments[0] == MORE_ARGUMENTS and arguments[1][0] == "value":
            return self.of_Attribute(ast.Attribute(node.args[0], arguments[1][1]), scope)
        if owner == MORE_ARGUMENTS and name in ("get", "pop") and arguments[0][0] == "value":
            default = arguments[1] if arguments[1:] else ["value", None]
            return ["arg", arguments[0][1], *(default[1:] if default[0] == "value" else ())]
        if name == "isinstance":
            types = [last_name(each) for each in getattr(node.args[1], "elts", [node.args[1]])]
            if any(each not in TYPES and not is_foreign(each) for each in types):
                return UNKNOWN
            return ["isinstance", arguments[0], ["value", [each for each in types if each in TYPES]]]
        if name in FUNCTIONS and not node.keywords:
            return [name, *([owner] if owner else []), *arguments]
        return self.called(node, arguments, scope)

    def called(self, node, arguments, scope):
        owner, function = self.callee(node.func, scope)
        keywords = {word.arg: self.value(word.value, scope) for word in node.keywords}
        if function is None or scope.depth >= MOST_DEPTH:
            return UNKNOWN
        defaults = defaults_of(function)
        if None in keywords:  # **kwargs passes on whatever else the config gives
            passed = self.arguments(function) if keywords.pop(None) == MORE_ARGUMENTS else {}
            defaults = {name: passed.get(name, UNKNOWN) for name in (*defaults, *passed)}
        if any(isinstance(each, ast.Starred) for each in node.args):
            defaults = dict.fromkeys(defaults, UNKNOWN)
            arguments = []
        names = defaults | dict(zip(defaults, arguments, strict=False)) | keywords
        inner = Scope(owner, function, names, scope.attributes, scope.reached_if, scope.depth + 1)
        result = ["value", None] if self.block(function.body, inner) else UNKNOWN
        for conditions, value in reversed(inner.results):
            own = conditions[len(scope.reached_if) :]
            result = chosen(["and", *own], value, result) if own else value
        return result

    def callee(self, function, scope):
        if isinstance(function, ast.Name):
            return "", self.functions.get(function.id)
        base = getattr(function, "value", None)
        if isinstance(base, ast.Name) and base.id in ("self", "cls"):
            return self.find(self.class_name, function.attr)
        if isinstance(base, ast.Call) and last_name(base.func) == "super" and scope.owner:
            bases = self.classes.definitions[scope.owner].bases
            if bases and last_name(bases[0]) != scope.owner:
                return self.find(last_name(bases[0]), function.attr)
        return None, None


def defaults_of(function):
    parameters = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
    given = function.args.defaults
    nodes = dict(zip(parameters, [None] * (len(parameters) - len(given)) + given, strict=False))
    nodes |= dict(zip((each.arg for each in function.args.kwonlyargs), function.args.kw_defaults, strict=True))
    # JSON would turn a tuple into a list.
    return {
        name: constant(node) if node and not isinstance(node, ast.Tuple) else UNKNOWN for name, node in nodes.items()
    }


def merged(condition, if_true, if_false, unset):
    names = dict.fromkeys([*if_true, *if_false])
    return {
        name: chosen(condition, if_true.get(name) or unset(name), if_false.get(name) or unset(name)) for name in names
    }


def unique(pairs):
    """A name that two modules define differently is left out."""
    found = {}
    for name, value in pairs:
        found[name] = value if found.get(name, value) == value else None
    return {name: value for name, value in found.items() if value is not None}
