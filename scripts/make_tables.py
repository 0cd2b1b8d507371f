#!/usr/bin/env python3
"""Remake the tables in msctx/config/schema from the MindFormers releases on PyPI: `python scripts/make_tables.py`.

MindFormers' wheels are read as text. The classes that it registers from MindSpore come from the installed MindSpore.
"""

import ast
import inspect
import json
import re
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from dataclasses import asdict
from pathlib import Path

from guards import UNKNOWN, Reader
from key_reads import key_reads
from mindspore import dataset, nn
from mindspore.train import callback, metrics

from msctx.config.schema.source import Classes, Signature, calls_of, last_name, literal, signature_of

VERSIONS = ("1.0.2", "1.1.0", "1.2.0", "1.3.2", "1.6.0", "1.7.0", "1.8.0", "1.9.0", "2.0.0", "2.1.0")
FIRST_WITH_GUARDS = "1.6"
SCHEMA = Path(__file__).parents[1] / "msctx/config/schema"

ROLES_WITH_ARGUMENTS = ("trainer", "optimizer", "lr", "callback", "wrapper", "dataset_loader", "config", "mcore_config")
OTHER_ROLES = ("dataset", "models", "mcore_models", "metric", "processor", "tokenizer", "data_handler")
LAYERS = {"latent": ("MultiLatentAttention",), "experts": ("FFNGroupedGEMM", "TopKRouter")}
FROM_MINDSPORE = {
    "optimizer": nn.optim,
    "lr": nn.learning_rate_schedule,
    "callback": callback,
    "wrapper": nn.wrap,
    "dataset_loader": dataset,
    "metric": metrics,
}


def sources(version, folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*command, f"mindformers=={version}"], check=True)
    with zipfile.ZipFile(next(Path(folder).glob(f"mindformers-{version}-*.whl"))) as wheel:
        names = [name for name in sorted(wheel.namelist()) if re.fullmatch(r"mindformers/(?!experimental).*\.py", name)]
        return {name.removeprefix("mindformers/"): ast.parse(wheel.read(name)) for name in names}


def pynative_fields(version, folder):
    wheel = next(Path(folder).glob(f"mindformers-{version}-*.whl"))
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("pynative_fields.py"), wheel]))


def mindspores_classes():
    def signature(cls):
        if not inspect.isfunction(cls.__init__):
            return Signature()
        owner = next(each for each in cls.__mro__ if "__init__" in vars(each))  # its decorators hide the arguments
        return Classes([ast.parse(textwrap.dedent(inspect.getsource(owner)))]).signature(owner.__name__)

    return {
        role: {cls.__name__: signature(cls) for _, cls in inspect.getmembers(module, inspect.isclass)}
        for role, module in FROM_MINDSPORE.items()
    }


def assigned(body):
    return {last_name(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}


def texts_in(node):
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)}


def sections(modules):
    """The defaults of each section that takes no other keys, and of the top level."""
    found = {}
    for node in getattr(modules.get("tools/register/template.py"), "body", ()):
        values = {name: literal(value) for name, value in assigned(getattr(node, "body", ())).items()}
        is_closed = values.get("_raise_error_for_unexpected_key", True) and [
            *map(last_name, getattr(node, "bases", ()))
        ] == ["Config"]
        if is_closed and values.get("_name"):
            found[values["_name"]] = {name: value for name, value in values.items() if not name.startswith("_")}
    return found


def top_level_keys(modules):
    """Whatever the trainer reads from the config."""
    text = "\n".join(
        ast.unparse(module) for name, module in modules.items() if name.startswith(("trainer/", "core/context"))
    )
    pattern = r"(?<![\w.])(?:self\.)?config(?:\.get(?:_value)?\('|\.|, ')([a-z]\w+)"
    return sorted(set(re.findall(pattern, text)) - set(dir(dict)) - {"get_value", "set_value"})


def model_keys(modules, classes):
    """Where each key of an mcore model goes in its TransformerConfig. One that is allowed but unused goes nowhere."""
    module = modules.get("parallel_core/transformer_config_utils.py")
    if module is None:
        return {}
    values = assigned(module.body)
    updates = [
        call for call in calls_of("update", ast.walk(module)) if last_name(call.func.value) == "DEFAULT_WHITE_KEY"
    ]
    unused = {text for node in (*updates, *filter(None, [values.get("INFER_CONFIG_KEY")])) for text in texts_in(node)}
    common = classes.method("PretrainedConfig", "__init__")
    unused |= {
        node.attr for node in ast.walk(common) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    unused |= set(sections(modules).get("parallel_config", ()))
    return renames_in(values["COMMON_CONFIG_MAPPING"]) | dict.fromkeys(sorted(unused - {"pad_token_id"}))


def renames_in(mapping):
    """Each entry has one key or several, and a field, or a field and the function that converts its value."""
    targets = {}
    for names, target in zip(mapping.keys, mapping.values, strict=True):
        targets |= dict.fromkeys(sorted(texts_in(names)), literal(getattr(target, "elts", [target])[0]))
    return targets


def field_defaults(classes, class_name):
    """Of a dataclass, without those that it inherits."""
    defaults = {}
    for node in getattr(classes.definitions.get(class_name), "body", ()):
        if isinstance(node, ast.AnnAssign):
            stated = [
                word.value
                for call in calls_of("field", [node.value])
                for word in call.keywords
                if word.arg == "default"
            ]
            defaults[node.target.id] = literal(stated[0] if stated else node.value)
    return defaults


def converter_renames(classes, class_name):
    """A converter's own entry for a field replaces all of its base's entries for that field."""
    if class_name not in classes.definitions:
        return {}
    definition = classes.definitions[class_name]
    own = renames_in(mapping) if (mapping := assigned(definition.body).get("CONFIG_MAPPING")) else {}
    inherited = converter_renames(classes, last_name(definition.bases[0]))
    return {key: field for key, field in inherited.items() if field not in own.values()} | own


def dropped_keys(classes, config_class):
    """Hugging Face's keys that a class accepts and deletes: its own, and those that all classes do."""
    calls = calls_of("ignore_and_delete_parameter", decorator_nodes(classes.method(config_class, "__init__")))
    assignments = (node for node in classes.nodes if isinstance(node, ast.Assign))
    common = [node.value for node in assignments if last_name(node.targets[0]) == "IGNORE_COMMON_HF_PARAMETER"]
    return sorted({text for node in (*calls, *common) for text in texts_in(node) if calls and text.isidentifier()})


def conversion(classes, config_class, model_class):
    """How a family's config becomes its TransformerConfig. Without a converter, the release's `model_keys` do it."""
    method = classes.method(config_class, "convert_to_transformer_config")
    converters = [last_name(call.func.value) for call in calls_of("convert", ast.walk(method))] if method else []
    training = f"Training{model_class}"
    has_template = any("template" in last_name(node) for node in decorator_nodes(classes.method(training, "__init__")))
    own_methods = {getattr(node, "name", "") for node in getattr(classes.definitions.get(training), "body", ())}
    return {
        "renames": converter_renames(classes, converters[0]) if converters else None,
        "dropped": dropped_keys(classes, config_class),
        "has_template": has_template,
        "architecture": model_class,
        "converts_weights": "convert_weight_dict" in own_methods,
    }


def conversions(classes, registered):
    models = [name for role, name, _ in registered if role == "mcore_models"]
    for role, name, class_name in registered:
        if role == "mcore_config" and name != class_name:
            stem = class_name.removesuffix("Config").lower()
            model = next((each for each in models if each.lower() == f"{stem}forcausallm"), "")
            yield name, conversion(classes, class_name, model)


def decorator_nodes(function):
    return [node for decorator in getattr(function, "decorator_list", ()) for node in ast.walk(decorator)]


def model_config_signature(classes, class_name):
    """Its decorators add defaults, and name Hugging Face keys that it accepts and drops."""
    signature = classes.signature(class_name)
    function = classes.method(class_name, "__init__")
    decorators = decorator_nodes(function)
    calls = calls_of("register_mf_model_parameter", decorators) + calls_of("MFModelConfig", decorators)
    added = {word.arg: literal(word.value) for call in calls for word in call.keywords if word.arg != "mf_model_kwargs"}
    defaults = added | signature.defaults | dict.fromkeys(dropped_keys(classes, class_name))
    return Signature(**{**asdict(signature), "defaults": defaults})


def model_facts(classes, registered):
    """For each model: the inputs that it trains on, or None where it refuses to train."""
    facts = {}
    for role, name, class_name in registered:
        if role == "mcore_models":
            refuses = "NotImplementedError" in ast.unparse(classes.definitions[class_name])
            construct = classes.method(f"Training{class_name}", "construct")
            facts[f"mcore {name}"] = (
                None if refuses and not construct else list(signature_of(construct).defaults) if construct else []
            )
        elif (
            role == "models" and name.endswith("ForCausalLM") and (construct := classes.method(class_name, "construct"))
        ):
            facts[f"legacy {name}"] = [] if construct.args.kwarg else list(signature_of(construct).defaults)
    return facts


def converted_fields(modules):
    """Those that a function computes from their key, or that the trainer takes from other sections."""
    mappings = [
        node.value
        for module in modules.values()
        for node in ast.walk(module)
        if isinstance(node, ast.Assign) and last_name(node.targets[0]).endswith("CONFIG_MAPPING")
        if isinstance(node.value, ast.Dict)
    ]
    computed = {literal(each.elts[0]) for mapping in mappings for each in mapping.values if isinstance(each, ast.Tuple)}
    renames = {key: field for mapping in mappings for key, field in renames_in(mapping).items()}
    elsewhere = (sections(modules).get(name, ()) for name in ("parallel_config", "recompute_config", "swap_config"))
    return computed | {renames.get(key, key) for keys in elsewhere for key in keys}


def guards(modules, classes):
    """By their subject: a class with its role, the `monitor_config` section, or a part of an mcore model."""
    reader = Reader(classes, [module for name, module in modules.items() if not name.startswith("pynative/")])
    for role, name, class_name in classes.registered():
        if role in ROLES_WITH_ARGUMENTS:
            yield (
                f"{role} {name}",
                [each for method in ("__new__", "__init__") for each in reader.read(class_name, method)[0]],
            )
    yield "monitor_config", reader.read("TrainingStateMonitor", "__init__", config={})[0]
    unknown = dict.fromkeys(converted_fields(modules), UNKNOWN)
    common, fields = reader.read("TransformerConfig", "__post_init__", attributes=unknown)
    yield "model", common
    layers = [module for name, module in modules.items() if name.startswith("parallel_core/training_graph/")]
    layer_reader = Reader(Classes(layers), layers)
    for part, names in LAYERS.items():
        found = [each for name in names for each in layer_reader.read(name, "__init__", config=fields)[0]]
        if part == "latent":
            found += reader.read("MLATransformerConfig", "__post_init__", attributes=unknown)[0]
        yield part, [each for each in found if each.place not in {other.place for other in common}]


def guard_table(modules, classes, number_of):
    """The plain ones with their conditions, and the places of all that are plain nowhere."""
    found = dict(guards(modules, classes))
    plain = {name: [each for each in listed if each.is_plain] for name, listed in found.items()}
    places = {each.place for listed in plain.values() for each in listed}
    others = sorted({each.place for listed in found.values() for each in listed} - places)
    conditions = {name: [[each.place, each.conditions] for each in listed] for name, listed in plain.items() if listed}
    return {"plain": {name: number_of(listed) for name, listed in conditions.items()}, "others": others}


def release_table(modules, classes, from_mindspore, number_of):
    registered = list(classes.registered())
    registry = {role: dict(from_mindspore.get(role, {})) for role in (*ROLES_WITH_ARGUMENTS, *OTHER_ROLES)}
    for role, name, class_name in registered:
        if role in registry:
            is_model = role == "mcore_config"
            signature = model_config_signature(classes, class_name) if is_model else classes.signature(class_name)
            is_mindspores = class_name not in classes.definitions  # under another name
            registry[role][name] = registry[role].get(class_name, signature) if is_mindspores else signature
    if handlers := modules.get("dataset/dataloader/hf_dataloader.py") and modules["dataset/handler/__init__.py"]:
        exported = (each.name for node in handlers.body if isinstance(node, ast.ImportFrom) for each in node.names)
        registry["data_handler"] = {name: Signature() for name in exported if name.endswith("Handler")}
    return {
        "classes": {
            role: {
                name: number_of(each if role in ROLES_WITH_ARGUMENTS else Signature())
                for name, each in sorted(named.items())
            }
            for role, named in registry.items()
        },
        "sections": number_of(sections(modules)),
        "top_level": number_of(top_level_keys(modules)),
        "model_keys": number_of(model_keys(modules, classes)),
        "fields": number_of(field_defaults(classes, "TransformerConfig")),
        "latent_fields": number_of(field_defaults(classes, "MLATransformerConfig")),
        "conversions": number_of({name: number_of(each) for name, each in conversions(classes, registered)}),
        "model_inputs": number_of(model_facts(classes, registered)),
    }


class Table:
    """Whatever several releases share stands once, in `shared`, and is named by its number."""

    def __init__(self):
        self.shared = {}
        self.releases = {}

    def number_of(self, value):
        return self.shared.setdefault(
            compact(asdict(value) if isinstance(value, Signature) else value), len(self.shared)
        )

    def write(self, path):
        releases = ",\n".join(f'"{name}":{compact(table)}' for name, table in self.releases.items())
        values = ",\n".join(self.shared)
        path.write_text(f'{{"format":1,\n"releases":{{\n{releases}\n}},\n"shared":[\n{values}\n]}}\n')


def compact(value):
    return json.dumps(value, separators=(",", ":"), default=str)


def main():
    from_mindspore = mindspores_classes()
    names = Table()
    conditions = Table()
    reads = Table()
    pynative = {}
    with tempfile.TemporaryDirectory() as folder:
        for version in VERSIONS:
            release = version.rpartition(".")[0]
            modules = sources(version, folder)
            classes = Classes(module for name, module in modules.items() if not name.startswith("pynative/"))
            names.releases[release] = release_table(modules, classes, from_mindspore, names.number_of)
            found = key_reads(modules, classes)
            reads.releases[release] = {section: reads.number_of(" ".join(keys)) for section, keys in found.items()}
            if version >= FIRST_WITH_GUARDS:
                conditions.releases[release] = guard_table(modules, classes, conditions.number_of)
            if version >= "2":
                pynative[release] = pynative_fields(version, folder)
    lines = (f"{json.dumps(release)}: {json.dumps(fields)}" for release, fields in pynative.items())
    (SCHEMA / "pynative.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    names.write(SCHEMA / "mindformers.json")
    reads.write(SCHEMA / "reads.json")
    conditions.write(SCHEMA / "guards.json")


if __name__ == "__main__":
    main()
