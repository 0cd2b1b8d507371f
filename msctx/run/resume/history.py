"""Which layout wrote a save. A rank's file does not say, and the job's strategy files are only those of its last start.

So each `launch --resume` notes its layout in OUTPUT_DIR/resume/history.json.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from msctx.diagnostics import SetupError
from msctx.job import Job
from msctx.layout.stages import stage_of_each_layer
from msctx.run.resume.saves import RankSave, tensors
from msctx.system.files import write_json

_FORMAT = 1
_LAYER = re.compile(r"(?:decoder|model)\.layers\.(\d+)\.")
_ATTENTION_OUTPUT = re.compile(r"\.(self_attention\.linear_proj|attention\.wo)\.weight$")


@dataclass(frozen=True)
class Start:
    """Of a job. It wrote the saves after its step, up to the next start's."""

    step: int = 0
    time: float | None = None
    layout: dict[str, Any] | None = None  # None: it was started in another way
    strategy: str | None = None  # the name of the copy, once a later start has needed one


def read_history(folder: Path) -> list[Start]:
    path = folder / "history.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise SetupError(f"{path} was written by a later msctx; upgrade this one")
        return [Start(**start) for start in stored["starts"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{path} cannot be read ({error}); delete it to go by the saves alone") from error


def write_history(folder: Path, starts: Sequence[Start]) -> None:
    write_json(folder / "history.json", {"format": _FORMAT, "starts": [asdict(start) for start in starts]})


def start_of(save: RankSave, starts: Sequence[Start]) -> Start:
    start = next((each for each in reversed(starts) if each.step < save.step), Start())
    is_outgrown = start.layout and len(save.files) > start.layout["ranks"]
    return Start() if is_outgrown else start


def layout_of(job: Job) -> dict[str, Any]:
    """All that decides which slice of a weight a rank holds."""
    layout = job.layout
    degrees = {axis: layout.mesh.degree(axis) for axis in ("mp", "cp", "pp", "ep")}
    sharding = {"optimizer level": layout.optimizer_level, "optimizer shards": layout.shard_size}
    sharding |= {"optimizer threshold": layout.shard_threshold_kb, "whole vocabulary": layout.whole_vocabulary}
    stages = {"layers": job.chunks()} if job.mesh.pp > 1 and job.model.layers.if_known() else {}
    return {"ranks": job.world_size, **degrees, **sharding, **stages}


def difference(job: Job, save: RankSave, start: Start) -> str | None:
    """Why the job's ranks may not load these files as they are."""
    if len(save.files) != job.world_size:
        return f"{len(save.files)} ranks saved it, and this job has {job.world_size}"
    if job.world_size == 1:
        return None
    now = layout_of(job)
    for name, before in (start.layout or {}).items():
        if before != now.get(name):
            return f"{name} was {before}, and is now {now.get(name)}"
    if start.layout is None and any(".experts." in name for name in tensors(save.first)):
        return "its files do not show how the experts were split"
    return _other_layers(job, save) or (None if start.layout else _other_slices(job, save))


def _other_layers(job: Job, save: RankSave) -> str | None:
    if not job.model.layers.if_known():
        return None
    stages = stage_of_each_layer(job.chunks())[: job.model.layers.value]
    for stage, rank in enumerate(job.mesh.group("pp", 0)):
        saved = {int(match[1]) for name in tensors(save.files[rank]) if (match := _LAYER.search(name))}
        if saved and not saved >= {layer for layer, its_stage in enumerate(stages) if its_stage == stage}:
            return f"rank {rank} saved other layers than it now has"
    return None


def _other_slices(job: Job, save: RankSave) -> str | None:
    """The attention's output is split by mp in its columns, and by the optimizer's shards in its rows."""
    shapes = (each.shape for name, each in tensors(save.first).items() if _ATTENTION_OUTPUT.search(name))
    saved = next((shape for shape in shapes if len(shape) == 2), None)
    if saved is None or not job.model.hidden.if_known() or not job.model.heads.if_known():
        return None
    layout, model = job.layout, job.model
    latent_size = model.latent.value_size.otherwise(None) if model.latent.enabled.if_known() else None
    rows = model.hidden.value
    columns = model.heads.value * (latent_size or model.values_per_head) // job.mesh.mp
    is_sharded = layout.optimizer_level and 4 * rows * columns >= 1024 * layout.shard_threshold_kb
    shards = (layout.shard_size if layout.shard_size > 0 else job.mesh.dp * job.mesh.cp) if is_sharded else 1
    expected = (rows if rows % shards else rows // shards, columns)
    return None if saved == expected else f"rank 0 saved a weight as {saved}, which this layout makes {expected}"
