"""The fields of MindFormers 2's PyNative files, as a generated JSON Schema for each release."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from msctx.config.schema.kinds import ANYTHING, EXACT_NUMBER, EXACT_TEXT, Kind, exact_choice, exact_whole

Schema = Mapping[str, Any]

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "boolean": ((bool,), "true or false"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "string": ((str,), "a text"),
    "null": ((type(None),), "null"),
}


def _are_layers(value: Any) -> bool:
    return value > 0 if type(value) is int else all(each >= 0 for each in value)


def _is_ramp(sizes: Any) -> bool:
    return len(sizes) == 3 and min(sizes[:2]) > 0 and sizes[2] >= 0


def _is_answer_file(name: str) -> bool:
    return Path(name).suffix.lower() in ("", ".jsonl", ".json", ".txt")


_COUNT = exact_whole(1)
# What the loader or the trainer refuses of a value that has the right type.
LIMITS: dict[str, Kind[Any]] = {
    "run_mode": exact_choice("train", "predict"),
    "training.steps": _COUNT,
    "training.global_batch_size": _COUNT,
    "training.local_batch_size": _COUNT,
    "training.max_consecutive_skipped_steps": exact_whole(0),
    "training.rampup_batch_size": ANYTHING.where(
        _is_ramp, "three whole numbers: the first batch, the increment, and the samples"
    ),
    "profiler.start_step": _COUNT,
    "profiler.end_step": _COUNT,
    "lora_config.lora_rank": _COUNT,
    "lora_config.lora_alpha": EXACT_NUMBER.where(lambda value: value >= 1, "a number of at least 1"),
    "lora_config.lora_dropout": EXACT_NUMBER.where(lambda value: 0 <= value < 1, "a number from 0 to below 1"),
    "inference.max_new_tokens": _COUNT,
    "inference.batch_size": _COUNT,
    "inference.output": EXACT_TEXT.where(_is_answer_file, "a .jsonl, .json or .txt file"),
    "monitor.moe_monitor.save_tokens_per_expert_interval": _COUNT,
    "monitor.moe_monitor.target_layers": ANYTHING.where(_are_layers, "a number of layers, or a list of layers"),
    "recompute.mode": exact_choice("None", "full", "select"),
    "optimizer.type": exact_choice("AdamW", "Muon"),
    "parallelism.reshard_after_forward_policy": exact_choice("always", "never", "default"),
    "train_dataset.dataloader.type": exact_choice(
        "BlendedMegatronDatasetDataLoader", "HFDataLoader", "MindDataset", "OrderedIndexDataLoader"
    ),
}
CALLBACKS: tuple[str, ...] = (
    "TrainerCallback",
    "LossCallback",
    "CheckpointCallback",
    "MonitorCallback",
    "MaxLogitsMonitor",
    "MaxLogitsReset",
)
# By the graph mode's name for the same thing.
CP_METHODS = {"colossalai_cp": "colossal", "ulysses_cp": "ulysses", "hybrid_cp": "hybrid"}
DISPATCHERS = {"alltoall": "alltoall", "alltoall_deredundency": "alltoall_deredundancy"}


@cache
def fields_of(release: str) -> Schema:
    schema: Schema = json.loads(Path(__file__).with_name("pynative.json").read_bytes())[release]
    return schema


def field_at(release: str, key: str) -> Schema:
    """The result is empty where the release has no such field."""
    schema = fields_of(release)
    for name in key.split("."):
        schema = section_in(schema).get("properties", {}).get(name, {})
    return schema


def section_in(schema: Schema) -> Schema:
    """A section may also be null. This picks the schema of the section."""
    return next((each for each in schema.get("anyOf", [schema]) if each.get("type") == "object"), {})


def conforms(value: object, schema: Schema) -> bool:
    """The loader converts nothing. A section's own fields are left to the caller."""
    if "anyOf" in schema:
        return any(conforms(value, each) for each in schema["anyOf"])
    kind = schema.get("type")
    if kind == "array":
        return isinstance(value, tuple | list) and all(conforms(item, schema["items"]) for item in value)
    if kind == "object":
        return isinstance(value, Mapping)
    return type(value) in _TYPES[kind][0] if kind else value is not None


def described(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(map(described, schema["anyOf"])))
    kind = schema.get("type")
    if kind == "array":
        return f"a list in which each is {described(schema['items'])}"
    return _TYPES[kind][1] if kind in _TYPES else "a section"
