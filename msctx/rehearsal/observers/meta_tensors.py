"""Lets the real loading code run on a checkpoint of any size, by giving it tensors with a shape and no values.

A meta tensor lies in one read-only mapping that is never touched. Whatever is copied or joined from it is one too.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor
from mindspore.parallel import transform_safetensors

from msctx.system.headers import TensorHeader, safetensors_header
from msctx.system.imports import replace_everywhere

_MOST_REAL_BYTES = 1024  # a step's number, or a loss scale, decides what the trainer does
_SPACE = np.frombuffer(mmap.mmap(-1, 2**38, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
_DTYPE_PREFIXES = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U", "bool": "BOOL"}


class _MetaArray(np.ndarray):  # type: ignore[misc]
    """All its strides are 0, so that no transposing or reshaping has to copy it."""

    def __reduce_ex__(self, _protocol: Any) -> Any:  # processes that convert a checkpoint pass tensors to one another
        return meta_tensor, (self.shape, self.dtype)

    def __eq__(self, other: object) -> bool:  # as in `None in tensors`
        return self is other

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return meta_tensor(self.shape, dtype)

    def copy(self, *_: Any, **__: Any) -> Any:
        return self


def meta_tensor(shape: Sequence[int], dtype: Any) -> Any:
    return _MetaArray(shape, dtype, _SPACE, strides=[0] * len(shape))


def is_meta(value: Any) -> bool:
    array = _array(value)
    return isinstance(array, np.ndarray) and bool(np.may_share_memory(array, _SPACE))


def _array(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, Tensor) and not value.has_init else value


def _contiguous(array: Any) -> Any:
    """MindSpore would copy any other."""
    return np.ndarray(array.shape, array.dtype, _SPACE)


def read_no_values() -> None:
    stored = transform_safetensors.PySafeSlice
    read = stored.get
    stored.get = lambda each: read(each) if each.nbytes <= _MOST_REAL_BYTES else _contiguous(each)
    for package in ("mindspore", "mindformers"):
        replace_everywhere(package, "load_file", lambda _: _load_file)
        replace_everywhere(package, "save_file", lambda _: _save_sparse_file)
    replace_everywhere("mindformers.checkpoint.reshard", "ms_load_checkpoint", _giving_arrays)
    np.concatenate = _joining(np.concatenate)
    np.stack = _joining(np.stack)
    np.copy = _copying(np.copy)
    np.ascontiguousarray = _copying(np.ascontiguousarray)
    Parameter._get_parameter_new_args = staticmethod(_sharing(Parameter._get_parameter_new_args))


def _copying(copy: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(copy)
    def copied(a: Any, *args: Any, **kwargs: Any) -> Any:
        return _contiguous(_array(a)) if is_meta(a) else copy(a, *args, **kwargs)

    return copied


def _sharing(arguments_for: Callable[..., Any]) -> Callable[..., Any]:
    """A new Parameter copies its data."""

    def shared(data: Any, *args: Any, **kwargs: Any) -> Any:
        if is_meta(data):
            return Tensor, Tensor.from_numpy(_contiguous(_array(data)))
        return arguments_for(data, *args, **kwargs)

    return shared


def _giving_arrays(load: Callable[..., Any]) -> Callable[..., Any]:
    """A tensor would be sliced on the simulated device, and come back with values."""

    def loaded(*args: Any, **kwargs: Any) -> Any:
        return {name: _detached(_array(each)) for name, each in load(*args, **kwargs).items()}

    return loaded


def _detached(array: Any) -> Any:
    """The result no longer refers to the file that it was read from."""
    return meta_tensor(array.shape, array.dtype) if is_meta(array) else array.copy()


def _joining(join: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(join)
    def joined(arrays: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if axis is None or not isinstance(arrays, list | tuple) or not any(map(is_meta, arrays)):
            return join(arrays, axis, *args, **kwargs)
        # Values of no bytes cost nothing to join, and NumPy still refuses shapes that do not fit.
        shapes = [np.empty(each.shape, np.dtype([])) for each in arrays]
        return meta_tensor(join(shapes, axis).shape, _array(next(filter(is_meta, arrays))).dtype)

    return joined


def _load_file(filename: str) -> dict[str, Any]:
    with transform_safetensors._fast_safe_open(filename, framework="np") as file:
        return {name: _detached(file.get_tensor(name)) for name in file.tensors}


def _save_sparse_file(tensor_dict: Mapping[str, Any], filename: str, metadata: Mapping[str, str] | None = None) -> None:
    arrays = sorted(tensor_dict.items(), key=lambda pair: -pair[1].itemsize)  # which keeps each aligned
    tensors = {}
    for name, array in arrays:
        kind = array.dtype.name.rstrip("0123456789")
        tensors[name] = TensorHeader(array.dtype.name.replace(kind, _DTYPE_PREFIXES[kind]), array.shape)
    with open(filename, "wb") as file:
        file.write(safetensors_header(tensors, metadata))
        for _, array in arrays:
            if array.nbytes <= _MOST_REAL_BYTES:
                file.write(array.tobytes())
            else:
                file.seek(array.nbytes, 1)
        file.truncate()
