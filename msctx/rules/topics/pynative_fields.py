"""What MindFormers 2's loader refuses in a PyNative file."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msctx.config.schema.pynative import (
    LIMITS,
    Schema,
    conforms,
    described,
    field_at,
    fields_of,
    section_in,
)
from msctx.diagnostics import nearest, to_yaml
from msctx.dialects import PyNative
from msctx.job import Job
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, renaming, rule

IN_A_PYNATIVE_FILE: dict[str, Any] = {"example": "pynative", "dialects": (PyNative,), "after_setup": True, "ranks": 8}
_NUMBER = re.compile(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", re.IGNORECASE)


def typed(job: Job, *names: str) -> Setting[Any]:
    """A field for another rule. One of the wrong type is unusable, so that only `pynative-field` speaks of it."""
    setting = job.field(*names)
    is_usable = not setting.given or conforms(setting.value, field_at(job.registry.release.name, setting.key))
    return setting if is_usable else Setting(setting.key, "unusable", None, setting.origin)


@rule(
    "error", bad={"training.max_nrom": 1.0}, good={"training.max_nrom": None}, is_last_resort=True, **IN_A_PYNATIVE_FILE
)
def pynative_field(job: Job) -> Findings:
    """The loader refuses an unknown key in most sections, and converts no value: `"2"` and `1e-5` are texts to it.

    The fields and their types come from each release's dataclasses.
    """
    yield from _section(job, (), job.field().value or {}, fields_of(job.registry.release.name))


def _section(job: Job, path: tuple[str, ...], values: Mapping[Any, Any], schema: Schema) -> Findings:
    fields = schema["properties"]
    for name, value in values.items():
        if value is None and not job.is_written_as_null(*path, str(name)):
            continue
        if name in fields:
            yield from _value(job, (*path, name), value, fields[name])
        elif not schema["additionalProperties"]:
            setting = job.field(*path, str(name))
            message = f"`{'.'.join(path)}` has no field `{name}`"
            near = nearest(str(name), set(fields) - set(values), cutoff=0.7)
            advice = f"remove it; MindFormers {job.registry.release.name} has {', '.join(fields)}"
            yield (
                renaming(setting, near, message, among=fields)
                if near
                else Finding(setting, message, {setting: None}, advice)
            )
    for name in fields:
        if name in values:
            continue
        if "default" in fields[name] and not conforms(fields[name]["default"], fields[name]):
            yield Finding(job.field(*path), f"`{'.'.join((*path, name))}` has no default", advice="add it")
        elif "properties" in fields[name]:
            yield from _section(job, (*path, name), {}, fields[name])


def _value(job: Job, path: tuple[str, ...], value: Any, schema: Schema) -> Findings:
    setting = job.field(*path)
    message = f"`{setting.key}` cannot be {to_yaml(value)[:60]}"
    if not conforms(value, schema):
        meant = [each for each in _readings(value, schema) if conforms(each, schema)][:1]
        fix = {setting: meant[0]} if meant else {}
        advice = f"expected {described(schema)}" + "".join(f"; write {to_yaml(each)}" for each in meant)
        yield Finding(setting, message, fix, advice, safe=value is not None)
    elif isinstance(value, Mapping) and section_in(schema):
        yield from _section(job, path, value, section_in(schema))
    elif "properties" in schema.get("items", {}):
        for index, item in enumerate(value):
            yield from _section(job, (*path, str(index)), item, schema["items"])
    elif value is not None and setting.key in LIMITS and not LIMITS[setting.key].takes(value):
        yield Finding(setting, message, advice=f"expected {LIMITS[setting.key].expects}")


def _readings(value: Any, schema: Schema) -> list[Any]:
    """What a value of the wrong type was meant to be."""
    if value is None:
        return [schema["default"]] if schema.get("default") is not None else []
    if isinstance(value, tuple):
        return [*value[: len(value) == 1], [next(iter(_readings(each, {})), each) for each in value]]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        with suppress(ValueError):
            return [int(value)]
        return [float(value)]
    return (
        [{"true": True, "false": False}[value.lower()]]
        if str(value).lower() in ("true", "false") and isinstance(value, str)
        else []
    )
