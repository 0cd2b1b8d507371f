"""`pynative_fields.py WHEEL` prints the JSON Schema of that MindFormers' PyNative files, from its dataclasses."""

import dataclasses
import json
import sys
import tempfile
import typing
import zipfile
from pathlib import Path

from msctx.rehearsal.pynative import loader_in

TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def schema_of(annotation):
    """The loader checks the items of a typed list, but takes anything for a bare `dict` or `tuple`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Union:
        return {"anyOf": [schema_of(each) for each in arguments]}
    if origin is list:
        return {"type": "array", "items": schema_of(arguments[0])}
    if dataclasses.is_dataclass(annotation):
        fields = {field.name: field_schema(field) for field in dataclasses.fields(annotation)}
        return {"type": "object", "properties": fields, "additionalProperties": annotation.allow_extra}
    return {"type": TYPES[annotation]} if annotation in TYPES else {}


def field_schema(field):
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return schema_of(field.type) | ({} if dataclasses.is_dataclass(default) else {"default": default})


with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith("mindformers/pynative/config/")])
    print(json.dumps(schema_of(loader_in(Path(folder, "mindformers")))))
