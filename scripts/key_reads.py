"""Finds the keys that a MindFormers release reads, by following its config through its source.

A section is named by its dotted key, or by the role and the name of the class that it builds. The flow ignores the
order of statements, so it may count a key that only dead code reads.
"""

import ast
from collections import defaultdict

from msctx.config.schema.source import Classes, last_name, literal

TOP_LEVEL = ""
FOLLOWED = {
    TOP_LEVEL,
    "callbacks",
    "checkpoint",
    "eval_dataset",
    "eval_dataset.data_loader",
    "eval_dataset_task",
    "grouped_lr_schedule",
    "lr_schedule",
    "model",
    "model.model_config",
    "model.model_config.pet_config",
    "monitor_config",
    "monitor_config.health_checkpoint",
    "optimizer",
    "processor",
    "runner_wrapper",
    "tensorboard",
    "train_dataset",
    "train_dataset.data_loader",
    "train_dataset.data_loader.config",
    "train_dataset_task",
    "trainer",
}
ROLES = ("trainer", "optimizer", "lr", "callback", "wrapper", "dataset_loader", "dataset", "metric")
ESCAPES = "*"  # the section goes whole to code outside MindFormers, which may read any key

_NESTED_SECTIONS = ("config", "dataset_config")
_GETTERS = ("get", "pop", "get_value", "setdefault")
_COPIERS = ("copy", "deepcopy", "dict", "to_dict", "MindFormerConfig", "DictConfig")
_HOLD_THE_TOP_LEVEL = ("trainer/", "core/context/", "core/parallel_config.py", "tools/check_rules.py")
_BUILDERS = ("get_instance_from_cfg", "get_instance")  # the classes that they build are followed by themselves
_ONLY_LOG = ("write_args_to_tensorboard",)
_NOT_FOR_FILES = ("pynative/", "trainer/training_args.py")
_MOST_NAMESAKES = 12


class Flow:
    """After `run`, `reads` maps each section to the names that are read from it."""

    def __init__(self, modules, classes):
        self.modules = modules
        self.classes = classes
        self.owners = {}
        self.functions = defaultdict(list)
        self.globals = set()
        for node in (node for module in modules.values() for node in ast.walk(module)):
            if isinstance(node, ast.FunctionDef) and node.name not in _ONLY_LOG:
                self.functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                self.owners |= dict.fromkeys(node.body, node)
            elif isinstance(node, ast.Global):
                self.globals.update(node.names)
        self.holds = defaultdict(set)  # the sections, by a scope and a variable in it
        self.users = defaultdict(set)  # the functions that look at such a variable
        for function in (each for namesakes in self.functions.values() for each in namesakes):
            for node in ast.walk(function):
                called = (last_name(node.func), "return") if isinstance(node, ast.Call) else None
                self.users[called or self._variable(node, function)].add(function)
        self.reads = defaultdict(set)
        self.pending = set()

    def run(self, built):
        """`built` maps the name of a section to the class that is built from it."""
        for name, module in self.modules.items():
            if name.startswith(_HOLD_THE_TOP_LEVEL):
                self._seed_top_level(module)
        for section, class_name in built.items():
            self.reads[section] = set()
            constructors = self._constructors(class_name)
            if not constructors:
                self.reads[section].add(ESCAPES)
            for function in constructors:
                self._expand({section}, function)
        while self.pending:
            self._visit(self.pending.pop())
        return self.reads

    def _seed_top_level(self, module):
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef):
                self._give((node, "config"), {TOP_LEVEL})
            elif isinstance(node, ast.ClassDef):
                self._give((self._first_base(node), "config"), {TOP_LEVEL})

    def _constructors(self, class_name):
        found = (self.classes.method(class_name, name) for name in ("__new__", "__init__"))
        return [function for function in found if function]

    def _first_base(self, definition, seen=()):
        """A class shares the attributes of `self` with its bases."""
        base = self.classes.definitions.get(last_name(definition.bases[0])) if definition.bases else None
        return definition if base is None or base in seen else self._first_base(base, (*seen, definition))

    def _give(self, variable, sections):
        if not sections <= self.holds[variable]:
            self.holds[variable] |= sections
            self.pending |= self.users[variable]

    def _variable(self, node, function):
        if isinstance(node, ast.Name):
            return None if node.id in self.globals else function, node.id
        if isinstance(node, ast.Attribute) and last_name(node.value) in ("self", "cls") and function in self.owners:
            return self._first_base(self.owners[function]), node.attr
        return None

    def _visit(self, function):
        for node in ast.walk(function):
            if isinstance(node, ast.Assign):
                self._assign(node.targets, node.value, function)
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                self._assign([node.target], node.value, function)
            elif isinstance(node, ast.For | ast.comprehension):
                items = self._sections(node.iter, function) & {"callbacks"}
                self._give((function, last_name(node.target)), items)
            elif isinstance(node, ast.Return) and node.value:
                self._give((function.name, "return"), self._sections(node.value, function))
            elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
                self._read(self._sections(node.comparators[0], function), literal(node.left))
            elif isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
                self._sections(node, function)

    def _assign(self, targets, value, function):
        sections = self._sections(value, function)
        for variable in filter(None, (self._variable(target, function) for target in targets)):
            self._give(variable, sections)

    def _read(self, sections, name):
        """Returns the sections that stand under this name."""
        if not isinstance(name, str):
            return set()
        inner = set()
        for section in sections:
            self.reads[section].add(name.partition(".")[0])
            key = f"{section}.{name}" if section else name
            is_of_a_class = " " in section and "." not in section
            if key in FOLLOWED or (is_of_a_class and name in _NESTED_SECTIONS):
                inner.add(key)
        return inner

    def _sections(self, node, function):
        """The sections that an expression may be. What it reads on the way is recorded."""
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return set()
        if variable := self._variable(node, function):
            return set(self.holds[variable])
        if isinstance(node, ast.Attribute):
            sections = self._sections(node.value, function)
            return set() if hasattr(dict, node.attr) else self._read(sections, node.attr)
        if isinstance(node, ast.Subscript):
            return self._read(self._sections(node.value, function), literal(node.slice))
        if isinstance(node, ast.Call):
            return self._call(node, function)
        choices = {ast.BoolOp: lambda: node.values, ast.IfExp: lambda: (node.body, node.orelse)}
        return set().union(*(self._sections(each, function) for each in choices.get(type(node), tuple)()))

    def _call(self, call, function):
        name = last_name(call.func)
        receiver = self._sections(call.func.value, function) if isinstance(call.func, ast.Attribute) else set()
        arguments = [self._sections(each, function) for each in call.args]
        named = {word.arg: self._sections(word.value, function) for word in call.keywords}
        if name in _GETTERS and call.args and receiver:
            return self._read(receiver, literal(call.args[0]))
        if name in ("getattr", "hasattr") and len(call.args) > 1:
            return self._read(arguments[0], literal(call.args[1]))
        if name in _COPIERS:
            return receiver.union(*arguments, named.get(None, ()))
        returned = self.holds[name, "return"]
        if not call.args and not call.keywords and isinstance(call.func, ast.Name):
            return set(returned)
        if name in _BUILDERS or not any((*arguments, *named.values())):
            return set()
        callees = self._callees(call, function)
        if not callees:
            is_dataclass = name in self.classes.definitions
            self._read(set().union(*named.values()) if is_dataclass else named.get(None, ()), ESCAPES)
        for callee in callees:
            self._pass(callee, arguments, named)
        given = set().union(*arguments, *named.values())
        return {each for each in returned if any(f"{each}.".startswith(f"{source}.") for source in given)}

    def _callees(self, call, function):
        name = last_name(call.func)
        if name in self.classes.definitions:
            return self._constructors(name)
        receiver = getattr(call.func, "value", None)
        owner = self.owners.get(function)
        if owner and isinstance(receiver, ast.Call) and last_name(receiver.func) == "super":
            inherited = (self.classes.method(last_name(base), name) for base in owner.bases)
            return [each for each in inherited if each]
        if owner and receiver and last_name(receiver) in ("self", "cls"):
            return list(filter(None, [self.classes.method(owner.name, name)])) or self._namesakes(name)
        return self._namesakes(name)

    def _namesakes(self, name):
        return self.functions[name] if len(self.functions[name]) <= _MOST_NAMESAKES else []

    def _pass(self, callee, arguments, named):
        for parameter, sections in zip(_parameters(callee), arguments, strict=False):
            self._give((callee, parameter), sections)
        for parameter, sections in named.items():
            if parameter:
                self._give((callee, parameter), sections)
            else:
                self._expand(sections, callee)

    def _expand(self, sections, callee):
        """Follows `callee(**section)`."""
        for parameter in _parameters(callee):
            self._give((callee, parameter), self._read(sections, parameter))
        if callee.args.kwarg:
            self._give((callee, callee.args.kwarg.arg), set(sections))


def _parameters(function):
    names = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
    return [name for name in names if name not in ("self", "cls")]


def config_attributes(modules):
    """The names that this code takes from any object that it calls a config. A model's keys end as its attributes."""
    names = set()
    for module in modules:
        for definition in module.body:
            own = ("self", "kwargs") if getattr(definition, "name", "").endswith("Config") else ()
            for receiver, name in filter(None, map(_access, ast.walk(definition))):
                holder = last_name(receiver)
                if isinstance(name, str) and (holder in own or "config" in holder.lower() or "cfg" in holder):
                    names.add(name)
    return names - set(dir(dict))


def _access(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        return node.value, node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.value, literal(node.slice)
    if isinstance(node, ast.Call) and last_name(node.func) in ("getattr", "hasattr") and len(node.args) > 1:
        return node.args[0], literal(node.args[1])
    if isinstance(node, ast.Call) and last_name(node.func) in _GETTERS and node.args:
        return getattr(node.func, "value", node), literal(node.args[0])
    return None


def _within(modules, *folders):
    return [module for name, module in modules.items() if name.startswith(folders)]


def _context_keys(modules):
    """MindFormers copies keys of the top level into its context, from which any code may take them."""
    calls = (node for module in modules.values() for node in ast.walk(module) if isinstance(node, ast.Call))
    getters = (call for call in calls if last_name(call.func) in ("get_context", "mf_get_context") and call.args)
    return {name for call in getters if isinstance(name := literal(call.args[0]), str)}


def _model_reads(modules, classes):
    """What the code of each family takes from its config, and what all families' common code does."""
    common = [module for name, module in modules.items() if name.startswith("models/") and name.count("/") == 1]
    common += _within(modules, "generation/", "pet/", "pipeline/", "parallel_core/utils/")
    yield "any model", config_attributes(common)
    yield "legacy model", config_attributes(_within(modules, "modules/", "models/llama/"))
    yield "transformer_config", config_attributes(modules.values())
    homes = {node: name for name, module in modules.items() for node in module.body}
    for role, name, class_name in classes.registered():
        if role in ("config", "mcore_config") and (home := homes.get(classes.definitions.get(class_name))):
            yield f"{role} {name}", config_attributes(_within(modules, home.rpartition("/")[0] + "/"))


def _pynative_reads(all_modules):
    modules = {name: module for name, module in all_modules.items() if name.startswith("pynative/optimizer/")}
    classes = Classes(modules.values())
    optimizers = (name for name, node in classes.definitions.items() if "Optimizer" in map(last_name, node.bases))
    built = {f"pynative_optimizer {name}": name for name in optimizers}
    return Flow(modules, classes).run(built)


def _tensorboard_keys(modules):
    """These are read in a loop over a table of their defaults."""
    assignments = (node for module in _within(modules, "utils/tensorboard.py") for node in module.body)
    tables = (node.value for node in assignments if isinstance(node, ast.Assign) and "WRITER_ARGS" in ast.dump(node))
    return {name for table in tables for name in literal(table) or ()}


def key_reads(all_modules, classes):
    """Maps each section to the sorted names that are read from it. `classes` are those of graph mode."""
    modules = {name: module for name, module in all_modules.items() if not name.startswith(_NOT_FOR_FILES)}
    built = {
        f"{role} {name}": class_name
        for role, name, class_name in classes.registered()
        if role in ROLES and class_name in classes.definitions
    }
    handlers = (node for module in _within(modules, "dataset/handler/") for node in module.body)
    built |= {f"data_handler {node.name}": node.name for node in handlers if isinstance(node, ast.ClassDef)}
    reads = Flow(modules, classes).run(built | {"lora": "LoraConfig"})
    reads[TOP_LEVEL] |= _context_keys(modules)
    reads["tensorboard"] |= _tensorboard_keys(modules)
    reads.update(_model_reads(all_modules, classes))
    reads.update(_pynative_reads(all_modules))
    return {section: sorted(filter(_may_be_a_key, names)) for section, names in sorted(reads.items())}


def _may_be_a_key(name):
    return name == ESCAPES or (name.isidentifier() and not name.startswith("_"))
