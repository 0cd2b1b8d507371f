"""A LoRA as peft's folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from msctx.diagnostics import MsctxError
from msctx.export.shards import write_safetensors
from msctx.export.weights import SavedModel
from msctx.huggingface.tensors import Array, TensorFiles, as_float32, rounded
from msctx.huggingface.tokens import read_json
from msctx.system import headers
from msctx.system.files import write_json
from msctx.system.headers import TensorHeader

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


def _matrix_names(weight: str) -> tuple[str, str]:
    module = f"base_model.model.{weight.removesuffix('.weight')}"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def write_adapter(folder: Path, saved: SavedModel, base: Path, dtype: str) -> int:
    """Returns the number of tensors."""
    tensors = dict(_matrices(saved, dtype))
    found = {name: TensorHeader(dtype, tensor.shape) for name, tensor in tensors.items()}
    write_safetensors(folder / _WEIGHTS, found, iter(tensors.items()))
    tuning = saved.job.model.tuning
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.absolute()),
        "r": tuning.rank.value,
        "lora_alpha": tuning.alpha.value,
        "lora_dropout": tuning.dropout.if_known() or 0.0,
        "target_modules": _targets(saved),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / _CONFIG, config)
    return len(tensors)


def _matrices(saved: SavedModel, dtype: str) -> Iterator[tuple[str, Array]]:
    """The projections of a fused layer share its first matrix, and each takes its own rows of the second."""
    for weight in saved.adapted:
        first, second = (saved.converted(name, dtype) for name in weight.adapter_names or ())
        for name, part in weight.parts.items():
            yield from zip(_matrix_names(name), (first, part(second)), strict=True)


def _targets(saved: SavedModel) -> list[str]:
    """Servers know only the short names, which stand for that module of every layer."""
    modules = [name.removesuffix(".weight") for weight in saved.adapted for name in weight.parts]
    short = sorted({module.rpartition(".")[2] for module in modules})
    matched = [name for name in saved.tensor_names if name.endswith(tuple(f".{each}.weight" for each in short))]
    return short if len(matched) == len(modules) else modules


def require_unchanged_base(saved: SavedModel, base: Path) -> None:
    """An adapter alone would lose whatever else the job has trained."""
    tensors = TensorFiles.of_folder(base)
    for weight in saved.weights:
        tensor = saved.tensors[weight.name]
        whole = tensor.joined()
        for name, part in weight.parts.items():
            if name not in tensors.headers:
                raise MsctxError(f"{base} has no {name}; name the base model's folder with --model")
            if not np.array_equal(part(whole), rounded(tensors.stored(name), tensor.dtype)):
                raise MsctxError(
                    f"the save's {name} is not that of {base}, so the job has trained more than its adapters, or "
                    "began from other weights; leave --adapter out, to export the whole model"
                )


class AdaptedTensors(TensorFiles):
    """The weights that peft computes with: those of the base model, in the job's types, and the adapter's change."""

    def __init__(self, base: Path, adapter: Path, dtypes: dict[str, str]) -> None:
        super().__init__(headers.whole_files(base))
        config = read_json(adapter / _CONFIG)
        self._scale = config["lora_alpha"] / config["r"]
        self._adapter = TensorFiles([adapter / _WEIGHTS])
        self._dtypes = dtypes

    def values(self, name: str, rows: Sequence[int] | None = None) -> Array:
        values = as_float32(rounded(self.stored(name, rows), self._dtypes[name]))
        first, second = _matrix_names(name)
        if first not in self._adapter.headers:
            return values
        return values + self._scale * self._adapter.values(second, rows) @ self._adapter.values(first)
