"""A training state as a folder: one safetensors file for each rank that holds something of its own, and an index.

A save writes files under new names, then replaces the index, and only then removes the files of the save before.
So whenever it stops, the index names a whole state.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import mindspore as ms
import numpy as np

from msctx.diagnostics import SetupError
from msctx.files import replacing
from msctx.runtime.ranks import Ranks
from msctx.sharding import randomness, tensor_files
from msctx.sharding.axis import Tensor
from msctx.sharding.cells import Cell, walk
from msctx.sharding.placement import Placement, is_counted_here, overlaps, placements_with_optimizer_state, shape_of
from msctx.sharding.pretrained import some
from msctx.sharding.tensor_files import Piece
from msctx.system import headers

INDEX = "msctx_state.json"
VERSION = 1
_RANK_FILE = re.compile(r"rank_\d+-[0-9a-f]{12}\.safetensors")


@dataclass(frozen=True)
class _Entry:
    tensor: Tensor
    placement: Placement


def save(folder: Path, net: Cell, optimizer: Cell | None, extra: Any, ranks: Ranks) -> None:
    name = f"rank_{ranks.rank}-{ranks.share(uuid4().hex[:12])[0]}.safetensors"
    try:
        with ranks.together():
            extra = as_json(extra)
            entries = _entries(net, optimizer)
            written = _write_own(folder / name, entries, ranks)
        every_ranks = ranks.share([name, written])
    except BaseException:
        if os.path.isfile(folder / name):
            os.unlink(folder / name)
        raise
    with ranks.together():
        if ranks.rank == 0:
            _commit(folder, dict(each for each in every_ranks if each[1]), extra, ranks.replicas)


def load(folder: Path, net: Cell, optimizer: Cell | None, ranks: Ranks) -> Any:
    """Every rank checks all that it will read before any rank changes anything."""
    with ranks.together():
        index, entries = _read_index(folder), _entries(net, optimizer)
        _refuse_if_unlike(folder, index["tensors"], entries, has_optimizer=optimizer is not None)
        files = _Files(folder, index["tensors"])
        pieces = {key: files.pieces(key, entry.placement) for key, entry in entries.items()}
        replica = ranks.replica if ranks.replica < index["replicas"] else 0
        key = f"random/{replica}"
        (random_state,) = files.pieces(key, Placement.whole(index["tensors"][key]["shape"]))
    for key, entry in entries.items():
        part = tensor_files.read(pieces[key], entry.placement.held, entry.tensor.dtype)
        entry.tensor.assign_value(part)
    randomness.set_state(json.loads(random_state.mapped().tobytes()))
    if replica != ranks.replica:
        randomness.branch(ranks.replica, randomness.state()["mindspore"])
    return index["extra"]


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


def _entries(net: Cell, optimizer: Cell | None) -> dict[str, _Entry]:
    named = {f"model/{path}": parameter for path, parameter in net.parameters_and_names()}
    known = set(map(id, named.values()))
    for parameter in _parameters_of(optimizer) if optimizer is not None else ():
        if id(parameter) not in known and named.setdefault(f"optimizer/{parameter.name}", parameter) is not parameter:
            raise SetupError(f"the optimizer has two parameters called {parameter.name}; give each its own name")
    placements = placements_with_optimizer_state(named.values())
    entries = {key: _Entry(named[key].init_data(), each) for key, each in zip(named, placements, strict=True)}
    for path, cell in walk(net):
        for name, buffer in cell._buffers.items():
            if buffer is not None and name not in cell._non_persistent_buffers_set:
                entries["model/" + f"{path}.{name}".lstrip(".")] = _Entry(buffer, Placement.whole(buffer.shape))
    return entries


def _parameters_of(optimizer: Cell) -> Iterator[Any]:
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
        key: headers.Tensor(tensor_files.dtype_name(each.tensor), each.tensor.shape) for key, each in own.items()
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


def _commit(folder: Path, files: dict[str, dict[str, Any]], extra: Any, replicas: int) -> None:
    tensors: dict[str, Any] = {}
    for name, written in files.items():
        if not (folder / name).is_file():
            raise SetupError(f"rank 0 cannot see {folder / name}; save to a folder that all ranks share")
        for key, each in written.items():
            tensor = tensors.setdefault(key, {"dtype": each["dtype"], "shape": each["shape"], "pieces": []})
            tensor["pieces"].append({"file": name, "held": each["held"], "crc32": each["crc32"]})
    index = {"version": VERSION, "extra": extra, "replicas": replicas, "tensors": tensors}
    with replacing(folder / INDEX) as draft, draft.open("w") as file:
        json.dump(index | {"crc32": _checksum(index)}, file)
        file.flush()
        os.fsync(file.fileno())
    for path in folder.iterdir():
        if _RANK_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink(missing_ok=True)


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
        version, checksum = index["version"], index.pop("crc32", None)
    except (FileNotFoundError, NotADirectoryError):
        raise SetupError(f"{folder} holds no saved state: {INDEX} is not there") from None
    except OSError as error:
        raise SetupError(f"{path} {headers.reason(error)}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{path} is damaged") from error
    if version != VERSION:
        raise SetupError(f"{path} has version {version}, and this msctx reads version {VERSION}; upgrade msctx")
    if checksum != _checksum(index):
        raise SetupError(f"{path} is damaged: it was changed after it was saved")
    return index


def _refuse_if_unlike(folder: Path, saved: dict[str, Any], entries: dict[str, _Entry], *, has_optimizer: bool) -> None:
    kinds = ("model/", "optimizer/") if has_optimizer else ("model/",)
    problems = [
        f"{key} was saved, but is not used here" for key in saved if key.startswith(kinds) and key not in entries
    ]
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
        self._folder, self._tensors = folder, tensors
        self._headers: dict[Path, dict[str, headers.Tensor]] = {}

    def pieces(self, key: str, placement: Placement) -> list[Piece]:
        """Those that hold some of this rank's elements, each found to be as it was saved."""
        pieces, elements = [], 0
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
            expected = headers.Tensor(self._tensors[key]["dtype"], shape_of(saved["held"]))
            if (
                not header
                or header != expected
                or (piece := Piece(path, header, saved["held"])).checksum() != saved["crc32"]
            ):
                raise ValueError(f"is damaged: {key} is not as it was saved")
        except (ValueError, OSError) as error:
            raise SetupError(f"{path} {headers.reason(error) if path.exists() else 'is missing'}") from error
        return piece
