from dataclasses import dataclass
from typing import Any

from msctx.api._common import as_json
from msctx.config.json_schema import json_schema


@dataclass(frozen=True)
class Schema:
    def to_dict(self) -> dict[str, Any]:
        return as_json(json_schema())


def schema() -> Schema:
    """A JSON Schema of a whole config, for completion in editors."""
    return Schema()
