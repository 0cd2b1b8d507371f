"""The fields of MindFormers 2's PyNative files, as a generated JSON Schema for each release."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

Schema = Mapping[str, Any]

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "boolean": ((bool,), "true or false"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "string": ((str,), "a text"),
    "null": ((type(None),), "null"),
}


def _at_least(least: float) -> tuple[Callable[[Any], bool], str]:
    return lambda value: value >= least, f"{least} or more"


def _one_of(*names: str) -> tuple[Callable[[Any], bool], str]:
    return names.__contains__, " or ".join(names)


def _are_layers(value: Any) -> bool:
    return value > 0 if type(value) is int else all(each >= 0 for each in value)


def _is_ramp(sizes: Any) -> bool:
    return len(sizes) == 3 and min(sizes[:2]) > 0 and sizes[2] >= 0


# What the loader or the trainer refuses of a value that has the right type.
LIMITS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **{f"training.{name}": _at_least(1) for name in ("steps", "global_batch_size", "local_batch_size")},
    **{f"profiler.{name}": _at_least(1) for name in ("start_step", "end_step")},
    **{f"lora_config.{name}": _at_least(1) for name in ("lora_rank", "lora_alpha")},
    **{f"inference.{name}": _at_least(1) for name in ("max_new_tokens", "batch_size")},
    "run_mode": _one_of("train", "predict"),
    "training.max_consecutive_skipped_steps": _at_least(0),
    "training.rampup_batch_size": (_is_ramp, "three whole numbers: the first batch, the increment, and the samples"),
    "lora_config.lora_dropout": (lambda value: 0 <= value < 1, "a number from 0 to below 1"),
    "inference.output": (
        lambda name: Path(name).suffix.lower() in ("", ".jsonl", ".json", ".txt"),
        "a .jsonl, .json or .txt file",
    ),
    "monitor.moe_monitor.save_tokens_per_expert_interval": _at_least(1),
    "monitor.moe_monitor.target_layers": (_are_layers, "a number of layers, or a list of layers"),
    "recompute.mode": _one_of("None", "full", "select"),
    "optimizer.type": _one_of("AdamW", "Muon"),
    "parallelism.reshard_after_forward_policy": _one_of("always", "never", "default"),
    "train_dataset.dataloader.type": _one_of(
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
# Top-level keys of graph mode, which the loader keeps and nothing reads. Each with what takes its place.
GRAPH_KEYS = {
    "load_checkpoint": "checkpoint.load_path",
    "pretrained_model_dir": "checkpoint.load_path",
    "resume_training": "checkpoint.no_load_optim",
    "lr_schedule": "lr_scheduler",
    "runner_wrapper": "training.max_norm",
    "swap_config": "swap",
    "moe_config": "model",
    "monitor_config": "monitor",
    "pet_config": "lora_config",
    "seed": "training.seed",
    "train_precision_sync": "training.deterministic",
    "profile": "profiler.enable_profiling",
}


@cache
def fields_of(release: str) -> Schema:
    schema: Schema = json.loads(Path(__file__).with_name("pynative.json").read_bytes())[release]
    return schema


def field_at(release: str, key: str) -> Schema:
    """Empty where the release has no such field."""
    schema = fields_of(release)
    for name in key.split("."):
        schema = section_in(schema).get("properties", {}).get(name, {})
    return schema


def section_in(schema: Schema) -> Schema:
    """Of a section that may also be null, the section."""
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
