"""A training state as a folder: one safetensors file for each rank that holds something of its own, and an index.

A save writes files under new names, then replaces the index, and only then removes the files of the save before.
So whenever it stops, the index names a whole state.
"""

import atexit
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import mindspore as ms
import numpy as np

from msctx.diagnostics import SetupError
from msctx.sharding import randomness
from msctx.sharding.axis import Tensor, overwrite
from msctx.sharding.cells import Cell, named_buffers
from msctx.sharding.placement import Placement, is_counted_here, is_placed, overlaps, shape_of
from msctx.sharding.ranks import Ranks
from msctx.sharding.slices import placements_of, sliced_shapes, unknown_split
from msctx.sharding.state import tensor_files
from msctx.sharding.state.extra import ExtraState
from msctx.sharding.state.position import DataPosition
from msctx.sharding.state.pretrained import some
from msctx.sharding.state.tensor_files import Piece
from msctx.system import headers
from msctx.system.files import replacing
from msctx.system.lock import FolderLock
from msctx.system.log import logger

VERSION = 1
_RUNNING = re.compile(r"moving_|running_|num_batches")
_RANK_FILE = re.compile(r"rank_\d+-[0-9a-f]{12}\.safetensors")
_MOST_LOCKS = 4  # a job may save each step into a new folder

_locks: dict[Path, FolderLock] = {}  # the one that was used last comes last


@dataclass(frozen=True)
class _Entry:
    tensor: Tensor
    placement: Placement


@dataclass(frozen=True)
class TrainingObjects:
    """What a state is of."""

    net: Cell
    optimizer: Cell | None = None
    others: Mapping[str, Any] = field(default_factory=dict)
    dataset: Any = None


def save(
    folder: Path,
    subjects: TrainingObjects,
    extra: Any,
    ranks: Ranks,
    *,
    trainable_only: bool = False,
    position: DataPosition | None = None,
) -> None:
    name = f"rank_{ranks.rank}-{ranks.share(uuid4().hex[:12])[0]}.safetensors"
    try:
        with ranks.together():
            if ranks.rank == 0:
                _hold(folder)
            entries, others = _entries(subjects, trainable_only=trainable_only)
            values = {each.key: as_json(each.value) for each in others.leaves if each.key not in entries}
            facts = {"extra": as_json(extra), "replicas": ranks.replicas}
            if values:
                facts["values"] = values
            if trainable_only:
                facts["trainable_only"] = True
            if position:
                facts["position"] = asdict(position)
        _refuse_unknown_slices(entries, ranks)
        with ranks.together():
            written = _write_own(folder / name, entries, ranks)
        every_ranks = ranks.share([name, written])
    except BaseException:
        if os.path.isfile(folder / name):
            os.unlink(folder / name)
        raise
    with ranks.together():
        if ranks.rank == 0:
            _commit(folder, dict(each for each in every_ranks if each[1]), facts)


def _hold(folder: Path) -> None:
    """The lock lasts from the first save until the process ends, since two jobs would delete each other's files."""
    path = folder.resolve()
    lock = _locks.pop(path, None)
    if lock is None:
        lock = FolderLock(path, "each job needs a folder of its own for its state")
        atexit.register(lock.close)
    _locks[path] = lock
    if len(_locks) > _MOST_LOCKS:
        _locks.pop(next(iter(_locks))).close()


def load(folder: Path, subjects: TrainingObjects, ranks: Ranks) -> tuple[Any, DataPosition | None]:
    """Returns `extra`, and the place in the data. Every rank checks all that it will read before any change."""
    with ranks.together():
        index = _read_index(folder)
        values = index.get("values", {})
        saved = {*index["tensors"], *values}
        entries, others = _entries(subjects, saved, trainable_only=index.get("trainable_only", False))
        wanted = _without_unsaved_schedulers([*entries, *(each.key for each in others.leaves)], saved)
        entries = {key: entry for key, entry in entries.items() if key in wanted}
        _refuse_if_unlike(folder, index, entries, wanted, subjects)
        position = DataPosition(**index["position"]) if "position" in index else None
        first_step = _first_step(index, position, subjects, ranks)
        files = _Files(folder, index["tensors"])
        pieces = {key: files.pieces(key, entry.placement) for key, entry in entries.items()}
        replica = ranks.replica if ranks.replica < index["replicas"] else 0
        key = f"random/{replica}"
        (random_state,) = files.pieces(key, Placement.whole(index["tensors"][key]["shape"]))
    for key, entry in entries.items():
        part = tensor_files.read(pieces[key], entry.placement.held, entry.tensor.dtype)
        overwrite(entry.tensor, part)
    for leaf in others.leaves:
        if leaf.key not in wanted:
            continue
        if isinstance(leaf.value, np.ndarray):
            leaf.value[...] = entries[leaf.key].tensor.asnumpy()
        elif leaf.key in values:
            leaf.assign(tuple(values[leaf.key]) if isinstance(leaf.value, tuple) else values[leaf.key])
    others.finish_loading()
    randomness.set_state(json.loads(random_state.mapped().tobytes()))
    if replica != ranks.replica:
        randomness.branch(ranks.replica, randomness.state()["mindspore"])
    if first_step is not None:
        subjects.dataset.set_init_step(first_step)
    return index["extra"], position


def _first_step(
    index: dict[str, Any], position: DataPosition | None, subjects: TrainingObjects, ranks: Ranks
) -> int | None:
    """Returns the step at which the dataset goes on, if one was given."""
    has_other_ranks = index["replicas"] != ranks.replicas
    if subjects.dataset is None:
        if position and has_other_ranks and subjects.optimizer is not None:
            logger.warning(
                "the saved `step` counts global batches of %s; to go on from the same sample with another batch, "
                "give `load_state` the `dataset`",
                position.global_batch,
            )
        return None
    if position:
        return position.step_in(subjects.dataset, ranks.replicas)
    step = index["extra"].get("step") if isinstance(index["extra"], dict) else None
    if type(step) is not int or has_other_ranks:
        raise SetupError(
            "this state does not say how many samples it has seen; leave `dataset` out, and call its `set_init_step`"
        )
    return step


def as_json(extra: Any) -> Any:
    """Tuples and arrays become lists. Anything that would come back as something else is refused."""
    if isinstance(extra, dict) and all(isinstance(key, str) for key in extra):
        return {key: as_json(value) for key, value in extra.items()}
    if isinstance(extra, list | tuple):
        return [as_json(item) for item in extra]
    if isinstance(extra, ms.Tensor | np.ndarray | np.generic):
        return as_json((tensor_files.to_array(extra) if isinstance(extra, ms.Tensor) else extra).tolist())
    if extra is None or isinstance(extra, bool | int | float | str):
        return extra
    raise SetupError(f"`extra` cannot hold {extra!r:.60}; use numbers, text, lists, and dicts whose keys are text")


def _entries(
    subjects: TrainingObjects, saved: Collection[str] = (), *, trainable_only: bool
) -> tuple[dict[str, _Entry], ExtraState]:
    net = subjects.net
    optimizer = subjects.optimizer
    named = {f"model/{path}": parameter for path, parameter in net.parameters_and_names()}
    known = set(map(id, named.values()))
    if trainable_only:  # a layer may write to a frozen parameter, such as a running mean
        named = {key: each for key, each in named.items() if each.requires_grad or _RUNNING.search(key)}
    optimizer_state = () if optimizer is None else parameters_of_optimizer(optimizer)
    for parameter in optimizer_state:
        if id(parameter) not in known and named.setdefault(f"optimizer/{parameter.name}", parameter) is not parameter:
            raise SetupError(f"the optimizer has two parameters called {parameter.name}; give each its own name")
    named |= {f"model/{name}": buffer for name, buffer in named_buffers(net).items()}
    known |= {id(net), id(optimizer), *map(id, named.values())}
    others = ExtraState(subjects.others, known, list(net.get_parameters()), saved)
    if optimizer is not None:
        others.add_schedulers_of(optimizer)
    named |= {each.key: each.value for each in others.leaves if isinstance(each.value, ms.Tensor)}
    named |= {each.key: ms.Tensor(each.value) for each in others.leaves if isinstance(each.value, np.ndarray)}
    named = {key: each.init_data() if isinstance(each, ms.Parameter) else each for key, each in named.items()}
    return {key: _Entry(named[key], placement) for key, placement in placements_of(named).items()}, others


def _refuse_unknown_slices(entries: dict[str, _Entry], ranks: Ranks) -> None:
    """One rank saves a tensor that is taken to be whole. If it has a slice's shape, all ranks must hold the same."""
    shapes = sliced_shapes()
    is_sharded = any(is_placed(each.tensor) for key, each in entries.items() if key.startswith("model/"))
    unplaced = {
        key: each.tensor for key, each in entries.items() if not is_placed(each.tensor) and not each.placement.cuts
    }
    suspects = {key: each for key, each in unplaced.items() if not (is_sharded and key.startswith("model/"))}
    sums = {
        key: zlib.crc32(tensor_files.to_array(each).tobytes()) for key, each in suspects.items() if each.shape in shapes
    }
    every_ranks = ranks.share(sums)
    for key in sorted(set().union(*every_ranks)):
        if len({theirs[key] for theirs in every_ranks if key in theirs}) > 1:
            raise SetupError(unknown_split(key))


def _without_unsaved_schedulers(keys: list[str], saved: set[str]) -> set[str]:
    """A scheduler that nobody named may be new, or be made only after the load."""
    here = {key.split("/")[1] for key in keys if key.startswith("schedulers/")}
    there = {key.split("/")[1] for key in saved if key.startswith("schedulers/")}
    for name in here - there:
        logger.warning("the state holds no %s, so that scheduler starts from its beginning", name)
    if any(key.startswith("optimizer/") for key in keys):
        for name in there - here:
            logger.warning(
                "the state of a %s is not loaded; make it before `load_state`, or name it in `others=`", name
            )
    return {key for key in keys if not key.startswith("schedulers/") or key.split("/")[1] in there}


def parameters_of_optimizer(optimizer: Cell) -> Iterator[Any]:
    """Learning rates and some optimizers' state are in plain lists, which `get_parameters` passes over."""
    yield from optimizer.get_parameters()
    for value in (*vars(optimizer).values(), *optimizer._params_list.values()):
        if isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, ms.Parameter))


def _write_own(path: Path, entries: dict[str, _Entry], ranks: Ranks) -> dict[str, Any]:
    """Returns what the index needs to know of each tensor that was written."""
    own = {key: entry for key, entry in entries.items() if is_counted_here(entry.placement, ranks.rank)}
    if ranks.rank in ranks.leaders:
        text = ms.Tensor(np.frombuffer(json.dumps(randomness.state()).encode(), np.uint8).copy())
        own[f"random/{ranks.replica}"] = _Entry(text, Placement.whole(text.shape))
    if not own:
        return {}
    described = {
        key: headers.TensorHeader(tensor_files.dtype_name(each.tensor), each.tensor.shape) for key, each in own.items()
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        checksums = tensor_files.write(path, described, (entry.tensor for entry in own.values()))
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
    return {
        key: {"dtype": described[key].dtype, "shape": entry.placement.shape, "held": entry.placement.held, "crc32": crc}
        for (key, entry), crc in zip(own.items(), checksums, strict=True)
    }


def _commit(folder: Path, files: dict[str, dict[str, Any]], facts: dict[str, Any]) -> None:
    tensors: dict[str, Any] = {}
    for name, written in files.items():
        if not (folder / name).is_file():
            raise SetupError(f"rank 0 cannot see {folder / name}; save to a folder that all ranks share")
        for key, each in written.items():
            tensor = tensors.setdefault(key, {"dtype": each["dtype"], "shape": each["shape"], "pieces": []})
            tensor["pieces"].append({"file": name, "held": each["held"], "crc32": each["crc32"]})
    index = {"version": VERSION, **facts, "tensors": tensors}
    with replacing(folder / headers.STATE_INDEX) as draft, draft.open("w") as file:
        json.dump(index | {"crc32": _checksum(index)}, file)
        file.flush()
        os.fsync(file.fileno())
    for path in folder.iterdir():
        if _RANK_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink(missing_ok=True)


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / headers.STATE_INDEX
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
        version = index["version"]
        checksum = index.pop("crc32", None)
    except (FileNotFoundError, NotADirectoryError):
        raise SetupError(f"{folder} holds no saved state: {headers.STATE_INDEX} is not there") from None
    except OSError as error:
        raise SetupError(f"{path} {headers.reason(error)}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{path} is damaged") from error
    if version != VERSION:
        raise SetupError(f"{path} has version {version}, and this msctx reads version {VERSION}; upgrade msctx")
    if checksum != _checksum(index):
        raise SetupError(f"{path} is damaged: it was changed after it was saved")
    return index


def _refuse_if_unlike(
    folder: Path, index: dict[str, Any], entries: dict[str, _Entry], wanted: set[str], subjects: TrainingObjects
) -> None:
    saved = index["tensors"]
    values = index.get("values", {})
    kinds = ["model/", *(f"others/{name}/" for name in subjects.others)]
    if subjects.optimizer is not None:
        kinds.append("optimizer/")
    problems = [
        f"{key} was saved, but is not used here" for key in {*saved, *values} - wanted if key.startswith(tuple(kinds))
    ]
    problems += [f"{key} was not saved" for key in wanted - {*entries, *values}]
    problems.sort()
    for key, entry in entries.items():
        here = f"{tensor_files.dtype_name(entry.tensor)} {list(entry.placement.shape)}"
        if key not in saved:
            problems.append(f"{key} was not saved")
        elif (there := f"{saved[key]['dtype']} {saved[key]['shape']}") != here:
            problems.append(f"{key} was saved as {there}, and is {here} here")
    if problems:
        raise SetupError(f"{folder} is the state of another network or optimizer: {some(problems, '; ')}")


class _Files:
    def __init__(self, folder: Path, tensors: dict[str, Any]) -> None:
        self._folder = folder
        self._tensors = tensors
        self._headers: dict[Path, dict[str, headers.TensorHeader]] = {}

    def pieces(self, key: str, placement: Placement) -> list[Piece]:
        """Lists the pieces that hold some of this rank's elements, each found to be as it was saved."""
        pieces = []
        elements = 0
        for each in self._tensors[key]["pieces"]:
            blocks = [ours for ours, _ in overlaps(placement.held, each["held"])]
            if blocks or not prod(placement.shape):
                pieces.append(self._checked(key, each))
                elements += sum(prod(part.stop - part.start for part in block) for block in blocks)
        if elements != prod(placement.local_shape):
            raise SetupError(f"{self._folder} holds only a part of {key}")
        return pieces

    def _checked(self, key: str, saved: dict[str, Any]) -> Piece:
        path = self._folder / Path(saved["file"]).name
        try:
            if path not in self._headers:
                self._headers[path] = headers.safetensors(path)
            header = self._headers[path].get(key)
            expected = headers.TensorHeader(self._tensors[key]["dtype"], shape_of(saved["held"]))
            piece = Piece(path, header or expected, saved["held"])
            if header != expected or piece.checksum() != saved["crc32"]:
                raise ValueError(f"is damaged: {key} is not as it was saved")
        except (ValueError, OSError) as error:
            raise SetupError(f"{path} {headers.reason(error) if path.exists() else 'is missing'}") from error
        return piece
