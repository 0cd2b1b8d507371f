"""The keys that each MindFormers release reads, as `scripts/key_reads.py` found them in its source.

A scope is the dotted key of a section, or the role and the name of a class, or a part of the models' code.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from msctx.config.schema.releases import MindFormers

PASSES_ON = "*"  # among a class's keys: it gives its other arguments to code outside MindFormers


@cache
def keys_read(release: MindFormers, scope: str) -> frozenset[str]:
    numbers = (_table()["releases"][name].get(scope) for name in release.read_from)
    return frozenset(key for number in numbers if number is not None for key in _table()["shared"][number].split())


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_name("reads.json").read_bytes())
    return table
