"""The saves in a checkpoint folder, and whether each is whole by its files' own headers."""

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msctx.host.cpulist import format_list
from msctx.run.folder import ADAPTER_MANIFEST
from msctx.system import headers
from msctx.system.ckpt import ckpt
from msctx.system.headers import TensorHeader

# MindSpore adds a number to the prefix for each later run that saves into the folder.
_RANK_FILE = re.compile(
    r"(?P<prefix>.+)_rank_(?P<rank>\d+)(?:_(?P<run>\d+))?-(?P<epoch>\d+)_(?P<step>\d+)\.(?P<format>safetensors|ckpt)"
)
_ITERATION = re.compile(r"iteration_(\d+)")
_ITERATION_FILE = re.compile(r"(?:(?P<prefix>.*)-)?(?P<part>model|opt)-(?P<rank>\d+)-(?P<ranks>\d+)\.safetensors")
WITHOUT_OPTIMIZER = "it lacks the weights or the optimizer's state"
_INTEGER_BYTES = {"I32": 4, "I64": 8, "Int32": 4, "Int64": 8}


@dataclass(frozen=True)
class Save(ABC):
    path: Path  # the lowest rank's file, or the step's folder
    step: int
    prefix: str | None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    @abstractmethod
    def weight_files(self) -> list[Path]: ...

    @abstractmethod
    def number(self, name: str) -> int | None:
        """Reads one of the positive counters that MindFormers saves, such as `global_batch_size`."""


@dataclass(frozen=True)
class RankSave(Save):
    """One file in each `rank_N` folder."""

    files: Mapping[int, Path]
    run: int  # of the lowest rank
    is_mixed: bool = False  # whether the ranks' names differ in more than the rank

    @property
    def format(self) -> str:
        return self.path.suffix[1:]

    @property
    def weight_files(self) -> list[Path]:
        return list(self.files.values())

    def number(self, name: str) -> int | None:
        return next(filter(None, (_integer(path, name) for path in self.files.values())), None)

    def of_ranks(self, ranks: int) -> "RankSave":
        """Leaves out the files of higher ranks, which a larger job has saved under the same name."""
        return replace(self, files={rank: path for rank, path in self.files.items() if rank < ranks})

    def damage(self, ranks: int) -> str | None:
        if lacking := set(range(ranks)) - set(self.files):
            return f"rank {format_list(lacking)} of {ranks} did not save it"
        return next(filter(None, map(_damage_of, self.files.values())), None)


@dataclass(frozen=True)
class IterationSave(Save):
    """The newer format: a folder for each step, which loads into any layout."""

    @property
    def weight_files(self) -> list[Path]:
        return [self.path / file[0] for file in _files_in(self.path) if file["part"] == "model"]

    def number(self, name: str) -> int | None:
        number = _json(self.path / "common.json").get(name)
        return number if type(number) is int and number > 0 else None

    def damage(
        self, *, needs_manifest: bool = False, needs_health_mark: bool = False, needs_optimizer: bool = True
    ) -> str | None:
        common = _json(self.path / "common.json")
        metadata = _json(self.path / "metadata.json")
        files = _files_in(self.path)
        if not common:
            return "its common.json is missing or damaged"
        if common.get("ckpt_status"):
            return "MindFormers' health check marked it"
        if needs_health_mark and common.get("ckpt_status") is None:
            return "it was saved without the health check, so MindFormers would not take it"
        parts = {file["part"] for file in files}
        if "model" not in parts or (needs_optimizer and "opt" not in parts):
            return WITHOUT_OPTIMIZER
        if needs_manifest and not _json(self.path / ADAPTER_MANIFEST):
            return f"it lacks {ADAPTER_MANIFEST}, without which the base weights would stay random"
        named = _named_files(metadata)
        if not named and any(int(file["ranks"]) > 1 for file in files):
            return "its metadata.json is missing or damaged"
        names = sorted(name for name in {file[0] for file in files} | named if needs_optimizer or _is_of_model(name))
        return next(filter(None, (_damage_of(self.path / name) for name in names)), None)


def saves_in(root: Path) -> list[Save]:
    """The latest step first."""
    return sorted([*_rank_saves(root), *_iteration_saves(root)], key=lambda save: save.step, reverse=True)


def tensors(path: Path) -> dict[str, TensorHeader]:
    return ckpt(path) if path.suffix == ".ckpt" else headers.safetensors(path)


def unhealthy_names(output: Path) -> set[str]:
    """The names of rank 0's files that MindFormers' health check has marked."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entries = json.loads((output / "health_ckpts.json").read_bytes())
        return {entry["ckpt_name"] for entry in entries if entry["is_health"] != 0}
    return set()


def _iteration_saves(root: Path) -> Iterator[IterationSave]:
    for path in root.glob("iteration_*"):
        if (name := _ITERATION.fullmatch(path.name)) and path.is_dir():
            prefix = next((file["prefix"] for file in _files_in(path)), None)
            yield IterationSave(path, int(name[1]), prefix)


def _is_of_model(name: str) -> bool:
    file = _ITERATION_FILE.fullmatch(name)
    return not file or file["part"] == "model"


def _files_in(iteration: Path) -> list[re.Match[str]]:
    return [name for path in sorted(iteration.glob("*")) if (name := _ITERATION_FILE.fullmatch(path.name))]


def _rank_saves(root: Path) -> Iterator[RankSave]:
    # By the name without its rank and its run; then by the run; then by the rank.
    files: dict[tuple[str, ...], dict[int, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for path in root.glob("rank_*/*"):
        if (name := _RANK_FILE.fullmatch(path.name)) and path.parent.name == f"rank_{name['rank']}":
            runs = files[name.group("prefix", "format", "epoch", "step")]
            runs[int(name["run"] or 0)][int(name["rank"])] = path
    for (prefix, _, epoch, step), runs in files.items():
        saves = [_rank_save(prefix, runs[run], run, int(epoch) * int(step)) for run in sorted(runs, reverse=True)]
        for same_step in {save.step for save in saves}:
            yield from _with_mixed([save for save in saves if save.step == same_step])


def _rank_save(prefix: str, files: Mapping[int, Path], run: int, step_by_name: int) -> RankSave:
    """A name's step starts again at 1 in each run that does not sink its data, so the files' own counter decides."""
    save = RankSave(files[min(files)], step_by_name, prefix, dict(sorted(files.items())), run)
    return replace(save, step=save.number("step_num") or step_by_name)


def _with_mixed(latest_first: list[RankSave]) -> list[RankSave]:
    """After a change of cards the ranks count their runs differently, so each rank's last file is a candidate too."""
    files = {rank: path for save in reversed(latest_first) for rank, path in save.files.items()}
    if files == latest_first[0].files:
        return latest_first
    first = next(save for save in latest_first if min(files) in save.files)
    return [replace(first, files=dict(sorted(files.items())), is_mixed=True), *latest_first]


def _damage_of(path: Path) -> str | None:
    try:
        tensors(path)
    except (ValueError, OSError) as error:
        return f"{path.name} {headers.reason(error)}"
    return None


def _integer(path: Path, name: str) -> int | None:
    with suppress(ValueError, OSError, KeyError):
        tensor = tensors(path)[name]
        with path.open("rb") as file:
            file.seek(tensor.start)
            return max(int.from_bytes(file.read(_INTEGER_BYTES[tensor.dtype]), "little", signed=True), 0)
    return None


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _named_files(metadata: Mapping[str, Any]) -> set[str]:
    with suppress(LookupError, TypeError, AttributeError):
        return {str(place["file_name"]) for places in metadata["storage_data"].values() for place in places}
    return set()
