"""The whole state of a sharded network, in one file."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore.nn.cell import _cell_graph_executor
from mindspore.parallel._tensor import _reshape_param_data

from msctx.diagnostics import SetupError
from msctx.sharding.axis import Axis, Tensor
from msctx.sharding.cells import Cell, named_buffers
from msctx.sharding.slices import placements_of
from msctx.sharding.state.tensor_files import dtype_name, write
from msctx.system import headers
from msctx.system.files import replacing

WHOLE_SHAPE = "msctx_whole_shape"  # set on each parameter that the compiler may slice
FORMATS = ("safetensors", "ckpt")


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix[1:]) not in FORMATS:
        raise SetupError(f"cannot tell the format of {path}; end it in .{' or .'.join(FORMATS)}")
    return suffix


def whole_parameters(net: Any) -> tuple[dict[str, headers.TensorHeader], Iterator[Tensor]]:
    """What they will be, and then each in turn. `net` may be an optimizer, hold one, or be a list of parameters."""
    if isinstance(net, nn.Cell):
        net.check_names_and_refresh_name()
        named = {each.name: each.init_data() for each in net.get_parameters()} | named_buffers(net)
    else:
        named = {each.name: each.init_data() for each in net}
        if len(named) < len(set(map(id, net))):
            raise SetupError("two of these parameters have one name; call `update_parameters_name` on their network")
    placements = placements_of(named)
    entries = {name: headers.TensorHeader(dtype_name(each), placements[name].shape) for name, each in named.items()}
    return entries, (placements[name].joined(each) for name, each in named.items())


def merged_parameters(
    net: Cell, stage_group: str, pipeline: Axis | None
) -> tuple[dict[str, headers.TensorHeader], Iterator[Tensor]]:
    merged = dict(_merged_slices(net, stage_group, pipeline))
    return {name: headers.TensorHeader(dtype_name(each), each.shape) for name, each in merged.items()}, iter(
        merged.values()
    )


def _merged_slices(net: Cell, stage_group: str, pipeline: Axis | None) -> Iterator[tuple[str, Tensor]]:
    """Undo what the compiler sliced within a stage. Each stage then sends its parameters to the others."""
    layouts = _compiled_layouts()
    staged = (cell for _, cell in net.cells_and_names() if getattr(cell, "pipeline_stage", None) is not None)
    owners = {parameter.name: cell.pipeline_stage for cell in staged for parameter in cell.get_parameters()}
    for parameter in net.get_parameters():
        shape = getattr(parameter, WHOLE_SHAPE, None)
        if pipeline and owners.get(parameter.name, 0) != pipeline.index:
            whole = ops.zeros(shape or parameter.shape, parameter.dtype)
        else:
            whole = ms.Tensor(parameter.init_data())
            if layout := layouts.get(parameter.name):
                whole = _merged(whole, layout, stage_group)
        if shape not in (None, whole.shape):
            raise SetupError(
                f"{parameter.name} merges to {whole.shape}, not {shape}; use mindspore.unified_safetensors"
            )
        yield parameter.name, pipeline.sum(whole) if pipeline else whole


def _compiled_layouts() -> dict[str, Any]:
    """The compiled cell is usually a wrapper of the network, so ask the compiler itself."""
    api = sys.modules[type(_cell_graph_executor).__module__]
    phases = api.ms_compile_cache.union(*api.cells_compile_cache.values())
    executor = _cell_graph_executor._graph_executor
    compiled = (phase for phase in phases if executor.has_compiled(phase))
    return {name: layout for phase in compiled for name, layout in executor.get_parameter_layout(phase).items()}


def _merged(part: Tensor, layout: Any, stage_group: str) -> Tensor:
    device_matrix = layout[0]
    tensor_map = layout[1]
    optimizer_group = layout[5]
    if optimizer_group:
        part = ops.AllGather(group=optimizer_group)(part)
    if all(axis == -1 for axis in tensor_map):
        return part
    return _reshape_param_data(ops.AllGather(group=stage_group)(part), device_matrix, tensor_map)


def write_checkpoint(
    entries: dict[str, headers.TensorHeader], tensors: Iterable[Tensor], path: str | os.PathLike[str]
) -> None:
    with replacing(path) as draft:
        if format_of(path) == "safetensors":
            write(draft, entries, tensors)
        else:
            named = [{"name": name, "data": tensor} for name, tensor in zip(entries, tensors, strict=True)]
            ms.save_checkpoint(named, str(draft), integrated_save=False, format="ckpt")
