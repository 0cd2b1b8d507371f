from dataclasses import dataclass
from typing import Any

from msctx.api._common import own_errors
from msctx.config.json_schema import json_schema
from msctx.system.files import as_json


@dataclass(frozen=True)
class SchemaResult:
    """`to_dict()` gives the schema."""

    def to_dict(self) -> dict[str, Any]:
        return as_json(json_schema())


@own_errors()
def schema() -> SchemaResult:
    """Give a JSON Schema of a whole config, for completion in editors."""
    return SchemaResult()
