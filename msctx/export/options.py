"""What `export` takes and gives. This file needs no NumPy."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from msctx.rehearsal.evidence import NumberEvidence
from msctx.system.files import as_json

# transformers' names, and those in a safetensors file.
DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class ExportOptions:
    output: Path
    step: int | None = None
    adapter: bool = False
    dtype: str | None = None
    model_dir: Path | None = None
    prove: bool = True
    force: bool = False


@dataclass(frozen=True)
class ExportResult:
    """The folder that `export` has written."""

    output: str
    step: int
    tensors: int
    dtype: str
    save: str
    changes: tuple[str, ...]  # of the base model's config.json and tokenizer
    numbers: NumberEvidence | None  # MindFormers' logits with the save, against the folder's
    unproven: str | None  # why there are no numbers

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))
