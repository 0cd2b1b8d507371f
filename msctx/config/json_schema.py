"""A JSON Schema of the options, for completion in editors."""

from typing import Any

from msctx.config.tree import thaw
from msctx.schema.options import MINDFORMERS_CONTEXT_KEYS, OPTIONS, OWN_SECTIONS, Option


def json_schema() -> dict[str, Any]:
    root = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "msctx config",
        **_section(""),
    }
    entries = {key: _entry(option) for key, option in OPTIONS.items()}
    entries |= {key: {"description": "Read by MindFormers"} for key in sorted(MINDFORMERS_CONTEXT_KEYS)}
    for key, entry in entries.items():
        *sections, name = key.split(".")
        parent = root
        for section in sections:
            parent = parent["properties"].setdefault(section, _section(sections[0]))
        parent["properties"][name] = entry
    return root


def _section(top: str) -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": {}, "additionalProperties": top not in OWN_SECTIONS}


def _entry(option: Option) -> dict[str, Any]:
    if option.inert:
        return {"description": f"No effect: {option.inert}", "deprecated": True}
    entry = {"description": option.about, "anyOf": [option.kind.json_schema, {"type": "null"}]}
    default = option.default if option.file_default is None else option.file_default
    return entry if default is None else entry | {"default": thaw(default)}
