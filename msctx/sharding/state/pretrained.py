"""Finds each parameter of a network in whole safetensors files, such as a Hugging Face folder."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.sharding.cells import Cell, walk
from msctx.sharding.placement import Placement, placement_of
from msctx.sharding.state.tensor_files import DTYPES, Piece
from msctx.system import headers

# MindSpore's layers call some parameters by other names than the files of PyTorch models do.
_THEIR_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_MOST_NAMED = 8


def find_weights(net: Cell, path: Path) -> dict[int, Piece]:
    """Maps the id of each parameter and buffer to its piece. Only the headers are read."""
    stored = _stored(path)
    prefix = getattr(net, "base_model_prefix", "")
    found: dict[int, Piece] = {}
    used = set()
    problems = []
    for tensor, names, is_needed in _wanted(net):
        spellings = (spelling for name in names for spelling in _spellings(name, prefix))
        matches = [spelling for spelling in spellings if spelling in stored]
        if not matches:
            if is_needed:
                problems.append(f"{names[0]} is not there")
            continue
        used.update(matches)
        piece = found[id(tensor)] = stored[matches[0]]
        shape = placement_of(tensor).shape
        if piece.header.shape != shape:
            problems.append(f"{matches[0]} has the shape {piece.header.shape}, but the network's is {shape}")
        elif piece.header.dtype not in DTYPES:
            problems.append(f"{matches[0]} is {piece.header.dtype}, which MindSpore cannot read")
    if problems:
        raise SetupError(f"{path} does not hold this network's weights: {some(problems, '; ')}")
    if unused := sorted(set(stored) - used):
        logging.getLogger("msctx").warning("the network does not use these tensors of %s: %s", path, some(unused))
    return found


def some(names: list[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more


def _wanted(net: Cell) -> Iterator[tuple[object, list[str], bool]]:
    """Yields each tensor, every path that leads to it, and whether it must be found.

    Tied weights have several paths.
    """
    wanted: dict[int, tuple[object, list[str], bool]] = {}
    for path, cell in walk(net):
        for table, is_parameter in ((cell._params, True), (cell._buffers, False)):
            for name, tensor in table.items():
                if tensor is not None:
                    is_needed = is_parameter and name != "num_batches_tracked"
                    wanted.setdefault(id(tensor), (tensor, [], is_needed))[1].append(f"{path}.{name}".lstrip("."))
    for tensor, paths, is_needed in wanted.values():
        yield tensor, [*paths, getattr(tensor, "name", None) or paths[0]], is_needed


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A file may hold the base model of a network with a head, or the reverse."""
    owner, _, last = name.rpartition(".")
    for spelling in (name, f"{owner}.{_THEIR_NAMES.get(last, last)}".lstrip(".")):
        yield from (spelling, spelling.removeprefix(f"{prefix}."), f"{prefix}.{spelling}")


def _stored(path: Path) -> dict[str, Piece]:
    stored: dict[str, Piece] = {}
    for file in _files(path):
        try:
            entries = headers.safetensors(file)
        except (ValueError, OSError) as error:
            raise SetupError(f"{file} {headers.reason(error)}") from error
        for name, entry in entries.items():
            if name in stored:
                raise SetupError(f"{stored[name].path} and {file} both hold {name}; name one file, or its index")
            stored[name] = Piece(file, entry, Placement.whole(entry.shape).held)
    return stored


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        # The shortest name is the plain one, beside such variants as model.fp16.safetensors.
        indexes = sorted(path.glob("*.safetensors.index*.json"), key=lambda index: len(index.name))
        files = sorted(path.glob("*.safetensors"))
        if not indexes and not files:
            raise SetupError(f"{path} holds no .safetensors file")
        return _files(indexes[0]) if indexes else [each for each in files if "." not in each.stem] or files
    if path.suffix == ".ckpt":
        raise SetupError(
            f"{path} is a .ckpt file, from which a rank cannot read only its slices; load it with "
            "`mindspore.load_checkpoint(path, net)` before `shard`, or convert it with `mindspore.ckpt_to_safetensors`"
        )
    if path.suffix != ".json":
        return [path]
    try:
        return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is not an index of safetensors files") from error
