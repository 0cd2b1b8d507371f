"""The whole state of a sharded network, in one file."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import mindspore as ms
from mindspore.train import serialization

from msctx.diagnostics import SetupError
from msctx.files import replacing
from msctx.sharding.axis import SPLIT_DIM, Axis, Tensor
from msctx.sharding.style import Cell

FORMATS = ("safetensors", "ckpt")


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix[1:]) not in FORMATS:
        raise SetupError(f"cannot tell the format of {path}; end it in .{' or .'.join(FORMATS)}")
    return suffix


def joined_slices(net: Cell, axis_of: Callable[[str], Axis]) -> Iterator[tuple[str, Tensor]]:
    for parameter in net.get_parameters():
        dim = getattr(parameter, SPLIT_DIM, None)
        yield parameter.name, parameter if dim is None else axis_of("mp").join(parameter, dim)


def merged_by_mindspore(net: Cell, pipeline: Axis | None) -> Iterator[tuple[str, Tensor]]:
    """MindSpore merges what its compiler sliced within a stage. Each stage then sends its own to the others."""
    merged = {
        entry["name"]: entry["data"] for entry in serialization._convert_save_obj_to_param_list(net, True, None, None)
    }
    owners = {
        parameter.name: cell.pipeline_stage
        for _, cell in net.cells_and_names()
        if pipeline and getattr(cell, "pipeline_stage", None) is not None
        for parameter in cell.get_parameters()
    }
    for parameter in net.get_parameters():
        if pipeline is None:
            yield parameter.name, merged[parameter.name]
        elif owners.get(parameter.name, 0) == pipeline.index:
            yield parameter.name, pipeline.sum(ms.Tensor(merged[parameter.name]))
        else:
            yield parameter.name, pipeline.sum(ms.ops.zeros(parameter.shape, parameter.dtype))


def write_checkpoint(tensors: list[tuple[str, Tensor]], path: str | os.PathLike[str]) -> None:
    with replacing(path) as draft:
        entries = [{"name": name, "data": tensor} for name, tensor in tensors]
        ms.save_checkpoint(entries, str(draft), integrated_save=False, format=format_of(path))
