"""The saves in a checkpoint folder, and whether each is whole by its files' own headers."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msctx.host.cpulist import format_list
from msctx.system import headers
from msctx.system.ckpt import ckpt
from msctx.system.headers import Tensor

# MindSpore adds a number to the prefix for each later run that saves into the folder.
_RANK_FILE = re.compile(
    r"(?P<prefix>.+)_rank_(?P<rank>\d+)(?:_(?P<run>\d+))?-(?P<epoch>\d+)_(?P<step>\d+)\.(?P<format>safetensors|ckpt)"
)
_ITERATION = re.compile(r"iteration_(\d+)")
_ITERATION_FILE = re.compile(r"(.*-)?(?P<part>model|opt)-(?P<rank>\d+)-(?P<ranks>\d+)\.safetensors")
_INTEGER_BYTES = {"I32": 4, "I64": 8, "Int32": 4, "Int64": 8}


@dataclass(frozen=True)
class RankSave:
    """One file in each `rank_N` folder."""

    files: Mapping[int, Path]
    step: int
    is_mixed: bool = False  # whether the ranks' names differ in more than the rank

    @property
    def first(self) -> Path:
        return self.files[min(self.files)]

    @property
    def format(self) -> str:
        return self.first.suffix[1:]

    @property
    def global_batch(self) -> int | None:
        return _integer(self.first, "global_batch_size")

    def damage(self, ranks: int) -> str | None:
        if lacking := set(range(ranks)) - set(self.files):
            return f"rank {format_list(lacking)} of {ranks} did not save it"
        return next(filter(None, map(_damage_of, self.files.values())), None)


@dataclass(frozen=True)
class IterationSave:
    """The newer format: a folder for each step, which loads into any layout."""

    folder: Path
    step: int

    @property
    def global_batch(self) -> int | None:
        batch = _json(self.folder / "common.json").get("global_batch_size")
        return batch if type(batch) is int else None

    def damage(self) -> str | None:
        common, metadata = _json(self.folder / "common.json"), _json(self.folder / "metadata.json")
        if not common:
            return "its common.json is missing or damaged"
        if common.get("ckpt_status"):
            return "MindFormers' health check marked it"
        files = [match for path in self.folder.iterdir() if (match := _ITERATION_FILE.fullmatch(path.name))]
        if {match["part"] for match in files} != {"model", "opt"}:
            return "it lacks the weights or the optimizer's state"
        if not metadata and any(int(match["ranks"]) > 1 for match in files):
            return "its metadata.json is missing or damaged"
        names = {match[0] for match in files} | _named_files(metadata)
        return next(filter(None, (_damage_of(self.folder / name) for name in sorted(names))), None)


def iteration_saves(root: Path) -> list[IterationSave]:
    """The latest first."""
    folders = (_ITERATION.fullmatch(path.name) for path in root.glob("iteration_*") if path.is_dir())
    saves = [IterationSave(root / match[0], int(match[1])) for match in folders if match]
    return sorted(saves, key=lambda save: save.step, reverse=True)


def rank_saves(root: Path) -> list[RankSave]:
    """The latest first."""
    by_step: dict[tuple[str, ...], dict[int, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for path in root.glob("rank_*/*"):
        if (name := _RANK_FILE.fullmatch(path.name)) and path.parent.name == f"rank_{name['rank']}":
            runs = by_step[name.group("prefix", "format", "epoch", "step")]
            runs[int(name["run"] or 0)][int(name["rank"])] = path
    saves = [save for (*_, epoch, step), runs in by_step.items() for save in _saves_of(runs, int(epoch) * int(step))]
    return sorted(saves, key=lambda save: save.step, reverse=True)


def _saves_of(runs: Mapping[int, Mapping[int, Path]], step_by_name: int) -> Iterator[RankSave]:
    """After a change of cards the ranks count their runs differently, so each rank's last file is a candidate too."""
    latest = {rank: path for run in sorted(runs) for rank, path in runs[run].items()}
    stated = (_integer(path, "step_num") for path in latest.values())
    step = next(filter(None, stated), step_by_name)
    if latest != runs[max(runs)]:
        yield RankSave(latest, step, is_mixed=True)
    yield from (RankSave(runs[run], step) for run in sorted(runs, reverse=True))


def unhealthy_names(output: Path) -> set[str]:
    """Of rank 0's files, by MindFormers' health check."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entries = json.loads((output / "health_ckpts.json").read_bytes())
        return {entry["ckpt_name"] for entry in entries if entry["is_health"] != 0}
    return set()


def tensors(path: Path) -> dict[str, Tensor]:
    return ckpt(path) if path.suffix == ".ckpt" else headers.safetensors(path)


def _damage_of(path: Path) -> str | None:
    try:
        tensors(path)
    except (ValueError, OSError) as error:
        return f"{path.name} {headers.reason(error)}"
    return None


def _integer(path: Path, name: str) -> int | None:
    with suppress(ValueError, OSError, KeyError), path.open("rb") as file:
        tensor = tensors(path)[name]
        file.seek(tensor.start)
        return int.from_bytes(file.read(_INTEGER_BYTES[tensor.dtype]), "little")
    return None


def _json(path: Path) -> dict[str, object]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _named_files(metadata: Mapping[str, object]) -> set[str]:
    stored = metadata.get("storage_data")
    places = [place for each in stored.values() for place in each] if isinstance(stored, dict) else []
    return {str(place.get("file_name")) for place in places if isinstance(place, dict)}
