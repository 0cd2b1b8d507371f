"""The config key that an error speaks of."""

import re

from msctx.config.schema.options import OPTIONS
from msctx.config.tree import leaves
from msctx.job import Job
from msctx.job.sections import Setting


def config_key(cause: str, job: Job) -> str | None:
    """The setting that the cause mentions first, among those that the config gives."""
    given = [key for key, _ in leaves(job.config.tree) if key in OPTIONS or key.split(".")[0] in ("model", "parallel")]
    given = [key for key in given if not key.startswith("msctx.")]
    names = {key.rpartition(".")[2]: key for key in given} | _other_names(job)
    mentions = [
        (match.start(), key)
        for name, key in names.items()
        if key in job.config and name not in ("type", "mode") and (match := re.search(rf"\b{re.escape(name)}\b", cause))
    ]
    return min(mentions)[1] if mentions else None


def _other_names(job: Job) -> dict[str, str]:
    """What the stack calls a setting where that is not the setting's name."""
    parallelism = job.parallelism
    settings: dict[str, Setting[object]] = {
        "tensor_parallel": parallelism.mp,
        "tensor_model_parallel_size": parallelism.mp,
        "expert_model_parallel_size": parallelism.ep,
        "device_num": parallelism.dp,
        "sequence parallelism": parallelism.sequence_parallel,
        "Offset": job.pipeline.offset,
        "pipeline_scheduler": job.pipeline.section,
    }
    fields = job.registry.release.model_keys  # MindFormers' messages call a model's key by any of its names
    for size in job.model.sizes:
        field = fields.get(size.name)
        settings |= {name: size for name, other in fields.items() if field and field == other}
        if field:
            settings[field] = size
    return {name: setting.key for name, setting in settings.items()}
