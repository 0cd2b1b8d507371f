"""A JSON Schema of a whole config, for completion in editors."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from msctx.config.schema.options import MINDFORMERS_CONTEXT_KEYS, OPTIONS, OWN_SECTIONS, Option
from msctx.config.schema.pynative import fields_of
from msctx.config.schema.releases import MINDFORMERS_RELEASES, RELEASES, TESTED_RELEASE, MindFormers
from msctx.config.schema.values import EXPECTED_VALUES, REQUIRED_VALUES, SUPPLIED
from msctx.config.tree import thaw

Schema = dict[str, Any]

# The role in MindFormers' registry of each section that names a class under `type`.
_CLASS_SECTIONS = {
    "trainer": "trainer",
    "optimizer": "optimizer",
    "lr_schedule": "lr",
    "runner_wrapper": "wrapper",
    "model.arch": "models",
    "model.model_config": "config",
    "processor.tokenizer": "tokenizer",
    **{f"{use}_dataset_task": "dataset" for use in ("train", "eval")},
    **{f"{use}_dataset.data_loader": "dataset_loader" for use in ("train", "eval")},
}
_PLAIN_SECTIONS = {
    "train_dataset": "dataset_config",
    "eval_dataset": "dataset_config",
    "train_dataset.data_loader.config": "megatron_config",
    "model.model_config": "mcore_config",
    "model.model_config.pet_config": "lora",
}


def json_schema(mindformers: str = TESTED_RELEASE) -> Schema:
    release = RELEASES[mindformers]
    root = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "msctx config", **_section("")}
    root["properties"] |= _properties("top_level", release.top_level_keys)
    for name, defaults in release.closed_sections.items():
        if name not in OWN_SECTIONS:
            _section_at(root, name)["properties"] |= _properties(name, defaults)
    _section_at(root, "model.model_config")["properties"] |= _properties("", dict.fromkeys(release.model_keys))
    _section_at(root, "model.model_config")["properties"]["model_type"] = _name(release, "mcore_config")
    for key, role in _PLAIN_SECTIONS.items():
        _section_at(root, key)["properties"] |= _properties(role, {})
    for key, role in _CLASS_SECTIONS.items():
        _add_classes(_section_at(root, key), release, role)
    root["properties"]["callbacks"] = {"items": _add_classes(_section("callbacks"), release, "callback")}

    entries = {key: _entry(option) for key, option in OPTIONS.items()}
    entries |= {key: {"description": "Read by MindFormers"} for key in sorted(MINDFORMERS_CONTEXT_KEYS)}
    for key, entry in entries.items():
        section, _, name = key.rpartition(".")
        _section_at(root, section)["properties"][name] = entry
    return _with_pynative_files(root)


def _with_pynative_files(graph: Schema) -> Schema:
    """PyNative files have sections of their own, by which the schema knows them."""
    pynative = deepcopy(dict(fields_of(MINDFORMERS_RELEASES[-1])))
    pynative["properties"]["msctx"] = graph["properties"]["msctx"]
    own_sections = {name: each for name, each in pynative["properties"].items() if name not in graph["properties"]}
    graph["properties"] |= {name: {"description": "A section of a PyNative file"} for name in own_sections}
    return graph | {"if": {"required": ["lr_scheduler"], "not": {"required": ["trainer"]}}, "then": pynative}


def _section_at(root: Schema, key: str) -> Schema:
    section = root
    names = list(filter(None, key.split(".")))
    for name in names:
        if "properties" not in section["properties"].get(name, {}):
            section["properties"][name] = _section(names[0])
        section = section["properties"][name]
    return section


def _section(top: str) -> Schema:
    return {"type": ["object", "null"], "properties": {}, "additionalProperties": top not in OWN_SECTIONS}


def _add_classes(section: Schema, release: MindFormers, role: str) -> Schema:
    """The arguments that are offered follow the class that is named."""
    section["properties"]["type"] = _name(release, role)
    section["allOf"] = []
    for name in release.names(role):
        signature = release.signature(role, name)
        supplied = SUPPLIED.get(role, ())
        defaults = {key: value for key, value in signature.defaults.items() if key not in supplied}
        arguments = _properties(role, defaults) | _properties(f"{role} {name}", {})
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        section["allOf"].append({"if": condition, "then": {"properties": arguments}})
    return section


def _name(release: MindFormers, role: str) -> Schema:
    """Any other text may be a class of the user's own."""
    return {"anyOf": [{"enum": release.names(role)}, {"type": ["string", "null"]}]}


def _properties(scope: str, defaults: Mapping[str, Any]) -> Schema:
    entries: Schema = {name: {} if value is None else {"default": value} for name, value in defaults.items()}
    for name, kind in (EXPECTED_VALUES.get(scope, {}) | REQUIRED_VALUES.get(scope, {})).items():
        values = {"description": kind.expects, "anyOf": [kind.json_schema, {"type": "null"}]}
        entries[name] = entries.get(name, {}) | values
    return entries


def _entry(option: Option) -> Schema:
    if option.inert:
        return {"description": f"No effect: {option.inert}", "deprecated": True}
    entry = {"description": option.about, "anyOf": [option.kind.json_schema, {"type": "null"}]}
    default = option.default if option.file_default is None else option.file_default
    return entry if default is None else entry | {"default": thaw(default)}
