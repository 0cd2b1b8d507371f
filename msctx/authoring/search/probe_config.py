"""A graph-mode config as a short job that needs no weights and no data of the user's."""

import struct
from array import array
from pathlib import Path
from random import Random
from typing import Any

from msctx.authoring.stand_ins import SINK_MODE, with_stand_ins
from msctx.authoring.starter import data as datasets
from msctx.config.tree import Tree, nested
from msctx.job import Job
from msctx.system.files import write_bytes

_DOCUMENTS = 64
_TOKENS = 4096
_INT32 = 4
_MASKS = ("use_eod_attn_mask_compression", "eod_reset")  # which need columns that this data lacks


def on_made_up_data(job: Job, folder: Path, sequence: int, samples: int) -> Tree:
    config = job.config
    stored = job.model.config_json
    loader, columns = datasets.megatron_loader(str(folder / "corpus"), sequence, 0, samples)
    tree = with_stand_ins(config, stored, folder, real=[SINK_MODE]) | datasets.sections(loader, columns)
    changes: dict[str, Any] = {
        "run_mode": "train",
        "output_dir": str(folder / "output"),
        "runner_config.epochs": 1,
        "parallel.full_batch": False,
        "parallel.dataset_strategy": [[1, 1]] * len(columns),
        "model.model_config.input_sliced_sig": True,
        "lr_schedule.total_steps": -1,
    }
    changes |= {f"model.model_config.{name}": False for name in _MASKS if f"model.model_config.{name}" in config}
    return nested(changes, onto=tree)


def write_corpus(folder: Path, vocab: int) -> None:
    """Random tokens in Megatron's format. They spread evenly over the experts, as a trained router's do."""
    tokens = Random(0).choices(range(1, vocab), k=_DOCUMENTS * _TOKENS)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _INT32, _DOCUMENTS, _DOCUMENTS + 1)
    starts = array("q", range(0, 4 * len(tokens), 4 * _TOKENS))
    index = array("i", [_TOKENS] * _DOCUMENTS), starts, array("q", range(_DOCUMENTS + 1))
    write_bytes(folder / "corpus.bin", array("i", tokens).tobytes())
    write_bytes(folder / "corpus.idx", header + b"".join(part.tobytes() for part in index))
