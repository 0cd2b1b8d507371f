"""The process that compares the exported folder's logits with those of MindFormers' model, which loads the save.

python -m msctx.export.proof REQUEST

MindFormers gets the save's first layers, joined, and rounded as the folder's are. So only a wrong name, layout, scale
or setting can make a difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.export.adapter import AdaptedTensors
from msctx.export.choice import choose_save
from msctx.export.shards import write_safetensors
from msctx.export.slices import sliced_tensors
from msctx.export.weights import SavedModel
from msctx.huggingface import names
from msctx.huggingface.architecture import read_architecture
from msctx.huggingface.layouts import SavedWeight, saved_weights
from msctx.huggingface.tensors import Array, TensorFiles, as_float32
from msctx.job import Job
from msctx.rehearsal.numbers.child import Subject, main
from msctx.rehearsal.numbers.cut import Cut
from msctx.rehearsal.numbers.on_cpu import loading_whole_save
from msctx.rehearsal.numbers.request import Request
from msctx.system.headers import TensorHeader
from msctx.system.messages import Messenger


@dataclass(frozen=True)
class _CutSave:
    saved: SavedModel
    dtype: str
    is_merged: bool

    def write(self, cut: Cut, folder: Path) -> dict[str, Any]:
        """Returns the settings with which the job loads it."""
        folder.mkdir()
        tensors = dict(self._tensors(cut))
        found = {name: TensorHeader("F32", tensor.shape) for name, tensor in tensors.items()}
        write_safetensors(folder / "model.safetensors", found, iter(tensors.items()))
        return loading_whole_save(folder)

    def _tensors(self, cut: Cut) -> Iterator[tuple[str, Array]]:
        for weight in saved_weights(self.saved.job, cut.model):
            is_vocabulary = cut.vocabulary is not None and weight.parts.keys() & {names.EMBEDDING, names.HEAD}
            rows = cut.vocabulary if is_vocabulary else slice(weight.shape[0])  # the first experts
            yield from self._rounded(weight, rows)

    def _rounded(self, weight: SavedWeight, rows: Any) -> Iterator[tuple[str, Array]]:
        saved = self.saved
        adapter = saved.adapter_of(weight)
        if self.is_merged:
            values = as_float32(saved.converted(weight.name, self.dtype, adapter)[rows]).copy()
            yield weight.name, values - adapter.change(rows) if adapter else values
        else:
            yield weight.name, as_float32(saved.tensors[weight.name].joined()[rows]).copy()
        if adapter and weight.adapter_names:
            first, second = weight.adapter_names
            dtype = "F32" if self.is_merged else self.dtype
            yield first, as_float32(saved.converted(first, dtype))
            yield second, as_float32(saved.converted(second, dtype)[rows])


def _exported(job: Job, request: Request) -> Subject:
    folder = Path(request.folder)
    base = Path(request.facts["base"] or folder)
    model = read_architecture(base)
    chosen = choose_save(job, request.facts["step"], Messenger())
    saved = SavedModel(job, model, sliced_tensors(chosen.save, chosen.strategy))
    if base == folder:
        tensors = TensorFiles.of_folder(folder)
    else:
        dtypes = {name: saved.tensors[weight.name].dtype for weight in saved.weights for name in weight.parts}
        tensors = AdaptedTensors(base, folder, dtypes)
    return Subject(base, model, tensors, _CutSave(saved, request.facts["dtype"], base == folder).write)


if __name__ == "__main__":
    main(_exported)
