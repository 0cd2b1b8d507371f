"""Describes the model that the trainer built."""

from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any

from mindformers import PreTrainedModel

from msctx.config.tree import thaw
from msctx.job import Job
from msctx.rehearsal.evidence import ModelEvidence

# They say how a folder was saved or served, and nothing of the model.
_BESIDE_THE_MODEL = ("architectures", "model_type", "torch_dtype", "dtype", "transformers_version", "use_cache")


def language_model(network: Any) -> Any:
    """Inside the cells that the trainer and LoRA wrap around it."""
    cells = [cell for _, cell in network.cells_and_names() if isinstance(cell, PreTrainedModel)]
    return next((cell for cell in cells if ".pet." not in type(cell).__module__), network)


def describe(network: Any, job: Job) -> ModelEvidence:
    model = language_model(network)
    config: Any = getattr(model, "config", None)
    wanted: Any = getattr(model, "config_class", None)
    is_registered_pair = job.model.code.is_built_in and job.model.code.conversion and wanted
    return ModelEvidence(
        name=type(model).__name__,
        parameters=sum(each.size for each in network.get_parameters()),
        trainable=sum(each.size for each in network.trainable_params()),
        of_one_rank=job.mesh.mp * job.mesh.pp > 1 and not job.compiler_shards,
        vocabulary=getattr(config, "vocab_size", None),
        model_type=job.model.code.config.class_name or job.model.family.name,
        is_of_its_type=not is_registered_pair or isinstance(config, wanted),
        differences=dict(_differences(vars(config) if config else {}, job)),
    )


def _differences(built: Mapping[str, Any], job: Job) -> Iterator[tuple[str, list[Any]]]:
    fields = job.registry.release.model_keys
    by_field = {fields[name]: value for name, value in built.items() if fields.get(name)}
    for name, setting in job.model.stored.items():
        stored = thaw(setting.value)
        value = built.get(name, by_field.get(fields.get(name), stored))
        if name not in _BESIDE_THE_MODEL and not _is_same(stored, value):
            yield name, [stored, value if isinstance(value, int | float | str | list | dict | None) else str(value)]


def _is_same(stored: Any, built: Any) -> bool:
    if isinstance(stored, int | float) and isinstance(built, int | float):
        return isclose(stored, built)
    return bool(stored == built)
