"""A save's weights as Hugging Face's tensors, one weight in memory at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from msctx.diagnostics import MsctxError, some_of
from msctx.export.slices import SlicedTensor
from msctx.huggingface import names
from msctx.huggingface.architecture import Architecture
from msctx.huggingface.layouts import SavedWeight, saved_weights
from msctx.huggingface.tensors import STORAGE_TYPES, Array, as_float32, is_finite, store_rounded
from msctx.job import Job
from msctx.job.weights import layer_of

_BLOCK_VALUES = 2**17  # which stay in the processor's cache


@dataclass(frozen=True)
class Adapter:
    first: Array
    second: Array
    scale: float

    def change(self, rows: slice = slice(None)) -> Array:
        return self.scale * self.second[rows] @ self.first


class SavedModel:
    """Making one raises MsctxError unless the save holds each weight of the model whole, and no other."""

    def __init__(self, job: Job, model: Architecture, tensors: Mapping[str, SlicedTensor]) -> None:
        self.job = job
        self.model = model
        self.tensors = tensors
        self.weights = saved_weights(job, model)
        self.adapted = [each for each in self.weights if tensors.keys() & set(each.adapter_names or ())]
        shapes = {weight.name: weight.shape for weight in self.weights}
        for weight in self.adapted:
            rows, columns = weight.shape
            rank = job.model.tuning.rank.value
            shapes |= dict(zip(weight.adapter_names or (), [(rank, columns), (rows, rank)], strict=True))
        self._require(shapes)

    def _require(self, shapes: Mapping[str, names.Shape]) -> None:
        if lacking := [name for name in shapes if name not in self.tensors]:
            raise MsctxError(f"the save lacks {some_of(lacking)}")
        of_the_model = (
            name for name, each in self.tensors.items() if len(each.counts) > 1 or layer_of(name) is not None
        )
        if others := [name for name in of_the_model if name not in shapes]:
            raise MsctxError(f"transformers' {self.model.family} has no place for the save's {some_of(others)}")
        for name, shape in shapes.items():
            tensor = self.tensors[name]
            tensor.require_all_slices()
            if tensor.shape != shape:
                raise MsctxError(
                    f"the slices of {name} give the shape {list(tensor.shape)}, and the model has {list(shape)}; "
                    "the job's `strategy` folder must hold the file of each rank, from the run that saved"
                )

    def adapter_of(self, weight: SavedWeight) -> Adapter | None:
        if not weight.adapter_names or weight.adapter_names[0] not in self.tensors:
            return None
        tuning = self.job.model.tuning
        first, second = (self.converted(name, "F32") for name in weight.adapter_names)
        return Adapter(first, second, tuning.alpha.value / tuning.rank.value)

    def converted(self, name: str, dtype: str, adapter: Adapter | None = None) -> Array:
        """Returns the whole tensor with the adapter merged, in the storage type. Raises MsctxError unless finite."""
        saved = self.tensors[name].joined()
        is_as_saved = dtype == self.tensors[name].dtype and not adapter
        result = saved if is_as_saved else np.empty(saved.shape, STORAGE_TYPES[dtype])
        for rows in _blocks(saved):
            if not is_finite(saved[rows]):
                raise MsctxError(f"{name} holds NaN or infinity, so the training has failed; try an earlier --step")
            if is_as_saved:
                continue
            values = as_float32(saved[rows])
            store_rounded(values + adapter.change(rows) if adapter else values, result[rows])
            if not is_finite(result[rows]):
                raise MsctxError(f"{name} has values that are too large for {dtype}; use --dtype float32")
        return result

    def merged_tensors(self, dtype: str) -> Iterator[tuple[str, Array]]:
        """Yields them in the order of `tensor_names`."""
        for weight in self.weights:
            whole = self.converted(weight.name, dtype, self.adapter_of(weight))
            yield from ((name, part(whole)) for name, part in weight.parts.items())
            del whole

    @property
    def tensor_names(self) -> list[str]:
        return [name for weight in self.weights for name in weight.parts]


def _blocks(tensor: Array) -> Iterator[slice]:
    rows = max(1, _BLOCK_VALUES * len(tensor) // tensor.size)
    return (slice(start, start + rows) for start in range(0, len(tensor), rows))
