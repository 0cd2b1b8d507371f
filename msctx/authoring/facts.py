"""A job as named values that do not depend on how it is written: its bases, aliases, defaults or dialect."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from msctx.authoring.migration.to_pynative import KEYS, LORA, NO_CLIPPING
from msctx.config import UnknownValue
from msctx.config.schema.options import OPTIONS
from msctx.config.schema.pynative import fields_of
from msctx.config.schema.values import SUPPLIED
from msctx.config.tree import leaves, thaw
from msctx.diagnostics import to_yaml
from msctx.dialects.keys.unread import value_in_use
from msctx.job import Job
from msctx.job.sections import Setting

# The start of a key in a PyNative file, and of the same key in graph mode.
_AS_IN_GRAPH_MODE = {
    **{new: old for old, new in KEYS.items()},
    **{f"lora_config.{name}": f"model.model_config.pet_config.{name}" for name in LORA},
    "training.seed": "seed",
    "lr_scheduler": "lr_schedule",
    "train_dataset.dataloader.column_names": "train_dataset.input_columns",
    "train_dataset.dataloader": "train_dataset.data_loader",
}
_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_COPIES = ("train_dataset_task.dataset_config", "eval_dataset_task.dataset_config")


class Fact(NamedTuple):
    value: Any
    is_stated: bool = True  # False: a default, which matters only beside another value


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any  # None: it is not set, or not known
    after: Any

    def __str__(self) -> str:
        before, after = ("unset" if value is None else to_yaml(value) for value in (self.before, self.after))
        return f"{self.name}: {before} -> {after}"


def compare(old: Mapping[str, Fact], new: Mapping[str, Fact], *, of_both: bool = False) -> tuple[Difference, ...]:
    """`of_both` leaves out what only one of the jobs has."""
    found = []
    for name in dict.fromkeys([*old, *new]):
        before = old.get(name, Fact(None, False))
        after = new.get(name, Fact(None, False))
        is_of_both = name in old and name in new
        is_shown = is_of_both or (not of_both and (before.is_stated or after.is_stated))
        if is_shown and _unless_empty(before.value) != _unless_empty(after.value):
            found.append(Difference(name, before.value, after.value))
    return tuple(found)


def _unless_empty(value: object) -> object:
    return None if value is False or value in ("", []) else value


def facts_of(job: Job) -> dict[str, Fact]:
    facts = {}
    covered = {*_COPIES, "use_legacy"}
    for name, settings, find in _resolved(job):
        with suppress(UnknownValue, ValueError):
            facts[name] = Fact(find())
            covered |= {each if isinstance(each, str) else each.key for each in settings}
    for field in sorted(_model_fields(job)):
        setting = job.model.field(field)
        if setting.is_known and setting.key not in covered:
            facts[f"model.{field}"] = Fact(setting.value, setting.given)
            covered.add(setting.key)
    for key, fact in _other_keys(job):
        if not any(f"{key}.".startswith(f"{each}.") for each in covered):
            facts[_name_of(job, key)] = fact
    return {name: fact._replace(value=_plain(fact.value)) for name, fact in facts.items()}


def _resolved(job: Job) -> Iterator[tuple[str, tuple[Setting[Any] | str, ...], Any]]:
    """Yields each resolved value, with the settings that it stands for."""
    model = job.model
    batch = job.batch
    pipeline = job.pipeline
    parallelism = job.parallelism
    family = model.family.in_mcore or model.family.name
    yield "dialect", (), lambda: job.dialect.name
    yield "family", (model.code.config["model_type"],), lambda: family
    yield "architecture", (model.code.architecture["architectures"], "model.arch.type"), lambda: model.code.name
    yield "world_size", (), lambda: job.world_size
    for axis, setting in parallelism.degrees.items():
        yield axis, (setting,), lambda axis=axis: job.mesh.degree(axis)
    yield (
        "sequence_parallel",
        (parallelism.sequence_parallel,),
        lambda: parallelism.sequence_parallel.value and job.mesh.mp > 1,
    )
    yield "global_batch", (batch.global_size,), lambda: job.global_batch
    yield "micro_batch_size", (batch.size,), lambda: job.micro_batch_size
    yield "micro_batches", (batch.micro_batches, batch.accumulation), lambda: job.micro_batches
    yield "layers_per_stage", (pipeline.offset, pipeline.layer_ranges, pipeline.chunks), job.chunks
    yield "recomputed_layers", (job.recompute.layers, "recompute.mode"), job.recomputed_layers
    yield (
        "max_grad_norm",
        ("training.max_norm", "runner_wrapper.use_clip_grad", "runner_wrapper.max_grad_norm"),
        lambda: _clipping(job),
    )
    sizes = {
        "layers": model.layers,
        "hidden_size": model.hidden,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "ffn_size": model.ffn,
        "vocab_size": model.vocab,
        "seq_length": model.sequence,
        "mtp_layers": model.mtp_layers,
    }
    for name, size in sizes.items():
        yield name, (size,), lambda size=size: size.value


def _clipping(job: Job) -> float | None:
    if job.config.is_pynative_file:
        norm: float = job.field("training.max_norm").value
        return norm if norm < NO_CLIPPING else None
    clips = value_in_use(job, "runner_wrapper.use_clip_grad").if_known()
    return (job.config["runner_wrapper.max_grad_norm"] or 1.0) if clips else None


def _model_fields(job: Job) -> set[str]:
    conversion = job.model.code.conversion
    return set(conversion.fields.values()) if conversion else set()


def _other_keys(job: Job) -> Iterator[tuple[str, Fact]]:
    """Defaults first, so that a stated value replaces them."""
    config = job.config
    release = job.registry.release
    if config.is_pynative_file:
        yield from ((key, Fact(value, False)) for key, value in _defaults_in(fields_of(release.name), ""))
    else:
        yield from ((key, Fact(value, False)) for key, value in release.top_level_keys.items())
        yield from (
            (key, Fact(config[key], False)) for key in OPTIONS if not key.startswith(("parallelism.", "training."))
        )
    for part in job.components:
        signature = job.registry.signature(part) if part.role != "mcore_config" else None
        defaults = signature.defaults if signature else release.closed_sections.get(part.role, {})
        own = (name for name in defaults if name not in SUPPLIED.get(part.role, ()))
        yield from ((f"{part.key}.{name}", Fact(defaults[name], False)) for name in own if part.key)
    callbacks = config["callbacks"] if isinstance(config["callbacks"], tuple) else ()
    tree = config.to_dict() | (
        {"callbacks": {str(n): thaw(each) for n, each in enumerate(callbacks)}} if callbacks else {}
    )
    yield from ((key, Fact(value)) for key, value in leaves(tree) if value is not None)


def _defaults_in(schema: Any, section: str) -> Iterator[tuple[str, Any]]:
    for name, field in schema["properties"].items():
        yield from (
            _defaults_in(field, f"{section}{name}.") if "properties" in field else [(section + name, field["default"])]
        )


def _name_of(job: Job, key: str) -> str:
    """A callback goes by its class, wherever it stands in the list. Of several of one class, the last goes by it."""
    callbacks = [part for part in job.components if part.role == "callback"]
    for index, part in enumerate(callbacks):
        if key.startswith(f"{part.key}."):
            later = sum(each.class_name == part.class_name for each in callbacks[index + 1 :])
            place = f"[-{later + 1}]" if later else ""
            return f"callbacks.{part.class_name}{place}{key.removeprefix(part.key)}"
    for new, old in _AS_IN_GRAPH_MODE.items():
        if job.config.is_pynative_file and f"{key}.".startswith(f"{new}."):
            return old + key.removeprefix(new)
    return key.replace("model.model_config.", "model.") if "pet_config" not in key else key


def _plain(value: Any) -> Any:
    value = thaw(value)
    return _SPELLINGS.get(value, value) if isinstance(value, str) else value
