"""The whole tensors of a save, joined from its ranks' slices.

MindSpore's own code for this writes a second copy of the save, with the optimizer's state, and compares no copies.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from math import prod
from pathlib import Path

import numpy as np

from msctx.diagnostics import MsctxError
from msctx.huggingface.names import Shape
from msctx.huggingface.tensors import STORAGE_TYPES, Array
from msctx.job.weights import COUNTER, OPTIMIZER_STATE
from msctx.run.resume.loading import strategy_files
from msctx.run.resume.saves import RankSave, Save, tensors
from msctx.system import ckpt
from msctx.system.ckpt import Extent, SliceLayout

Position = tuple[int, ...]  # of a slice, among the slices along each dim

_BLOCK_BYTES = 2**22
_CKPT_TYPES = {"Float32": "F32", "Float16": "F16", "BFloat16": "BF16"}


@dataclass(frozen=True)
class _Slice:
    file: Path
    dtype: str
    shape: Shape
    extents: tuple[Extent, ...]

    def read_into(self, target: Array) -> None:
        """`target` must be contiguous."""
        memory = memoryview(target.reshape(-1).view(np.uint8))
        with self.file.open("rb") as file:
            for start, size in self.extents:
                file.seek(start)
                if file.readinto(memory[:size]) != size:
                    raise MsctxError(f"{self.file} is shorter than its header says; is the job still writing it?")
                memory = memory[size:]

    def equals(self, other: Array) -> bool:
        expected = other.reshape(-1).view(np.uint8)
        with self.file.open("rb") as file:
            for start, size in self.extents:
                for offset in range(0, size, _BLOCK_BYTES):
                    length = min(_BLOCK_BYTES, size - offset)
                    if os.pread(file.fileno(), length, start + offset) != expected[:length].tobytes():
                        return False
                    expected = expected[length:]
        return True


@dataclass
class SlicedTensor:
    name: str
    counts: Shape  # of the slices along each dim
    copies: dict[Position, list[_Slice]] = field(default_factory=lambda: defaultdict(list))

    @property
    def _first(self) -> _Slice:
        return next(iter(self.copies.values()))[0]

    @property
    def dtype(self) -> str:
        return self._first.dtype

    @property
    def shape(self) -> Shape:
        return tuple(size * count for size, count in zip(self._first.shape, self.counts, strict=True))

    def require_all_slices(self) -> None:
        if self.dtype not in STORAGE_TYPES:
            raise MsctxError(f"{self.name} has the type {self.dtype}; only floats can be exported")
        if lacking := prod(self.counts) - len(self.copies):
            raise MsctxError(f"no rank has saved {lacking} of the {prod(self.counts)} slices of {self.name}")
        for each in (each for copies in self.copies.values() for each in copies):
            if (each.dtype, each.shape) != (self.dtype, self._first.shape):
                raise MsctxError(f"{each.file} and {self._first.file} hold {self.name} in other shapes or types")

    def joined(self) -> Array:
        """Returns it in its storage type. Raises MsctxError if the copies of a slice disagree."""
        whole = np.empty(self.shape, STORAGE_TYPES[self.dtype])
        for position, (first, *others) in self.copies.items():
            place = whole[
                tuple(slice(at * size, (at + 1) * size) for at, size in zip(position, first.shape, strict=True))
            ]
            values = place if place.flags.c_contiguous else np.empty(first.shape, whole.dtype)
            first.read_into(values)
            if values is not place:
                place[...] = values
            if other := next((each for each in others if not each.equals(values)), None):
                raise MsctxError(
                    f"{first.file} and {other.file} must hold the same slice of {self.name}, but they disagree; "
                    "the ranks have drifted apart, or the files are of different runs"
                )
        return whole


def sliced_tensors(save: Save, strategy_folder: Path) -> dict[str, SlicedTensor]:
    """The optimizer's state and the counters are left out."""
    found: dict[str, SlicedTensor] = {}
    pieces = _of_rank_folders(save, strategy_folder) if isinstance(save, RankSave) else _of_iteration(save)
    for name, counts, position, each in pieces:
        tensor = found.setdefault(name, SlicedTensor(name, counts))
        if tensor.counts != counts:
            raise MsctxError(f"the ranks have split {name} in different ways, which export cannot join")
        tensor.copies[position].append(each)
    return found


Piece = tuple[str, Shape, Position, _Slice]


def _slices_in(file: Path) -> dict[str, _Slice]:
    extents = ckpt.extents(file) if file.suffix == ".ckpt" else {}
    slices = {}
    for name, header in tensors(file).items():
        if header.shape and not OPTIMIZER_STATE.search(name) and not COUNTER.search(name):
            places = extents[name] if extents else [(header.start, header.size)]
            slices[name] = _Slice(file, _CKPT_TYPES.get(header.dtype, header.dtype), header.shape, tuple(places))
    return slices


def _unsplit(name: str, whole: _Slice) -> Piece:
    return name, (1,) * len(whole.shape), (0,) * len(whole.shape), whole


def _of_rank_folders(save: RankSave, strategy_folder: Path) -> Iterator[Piece]:
    """A tensor that its rank's strategy does not list is whole. So is each under plain data parallelism."""
    strategies = strategy_files(strategy_folder) if len(save.files) > 1 else {}
    read: Callable[[bytes], Mapping[str, SliceLayout]] = cache(ckpt.slice_layouts)  # a stage's ranks have the same
    for rank, file in save.files.items():
        try:
            layouts = read(strategies[rank].read_bytes()) if rank in strategies else {}
        except ValueError as error:
            raise MsctxError(f"{strategies[rank]} {error}; put the job's own strategy files back") from error
        for name, each in _slices_in(file).items():
            if name in layouts:
                yield name, *_place_of(rank, layouts[name]), each
            else:
                yield _unsplit(name, each)


@cache
def _place_of(rank: int, layout: SliceLayout) -> tuple[Shape, Position]:
    """Optimizer sharding splits a slice's rows further, among the ranks that would hold the same one."""
    devices = layout.device_matrix
    coordinates = np.unravel_index(rank % prod(devices), devices)

    def along(axes: list[int]) -> tuple[int, int]:
        sizes = [devices[axis] for axis in axes]
        return prod(sizes), int(np.ravel_multi_index([coordinates[axis] for axis in axes], sizes)) if axes else 0

    axes_of_dims = [[len(devices) - 1 - axis for axis in axes if axis >= 0] for axes in layout.tensor_map]
    counts, position = map(list, zip(*map(along, axes_of_dims), strict=True))
    if layout.optimizer_shards:
        copies, copy = along([axis for axis in range(len(devices)) if not any(axis in each for each in axes_of_dims)])
        shards = copies if layout.optimizer_shards < 0 else layout.optimizer_shards
        counts[0] *= shards
        position[0] = position[0] * shards + copy % shards
    return tuple(counts), tuple(position)


def _of_iteration(save: Save) -> Iterator[Piece]:
    """metadata.json numbers each tensor's slices in the order of their rows, and lists the files that hold each."""
    files = {file.name: _slices_in(file) for file in save.weight_files}
    path = save.path / "metadata.json"
    listed = set()
    try:
        metadata = json.loads(path.read_bytes()) if path.exists() else {"state_dict_metadata": {}}
        for name, entry in metadata["state_dict_metadata"].items():
            counts = tuple(entry["axis_fragmentations"])
            for number, position in enumerate(product(*map(range, counts))):
                for place in metadata["storage_data"].get(str((name, (number,))), ()):
                    if each := files.get(place["file_name"], {}).get(name):
                        listed.add(name)
                        yield name, counts, position, each
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MsctxError(f"{path} cannot be read ({error!r}); copy it again") from error
    for slices in files.values():
        yield from (_unsplit(name, each) for name, each in slices.items() if name not in listed)
