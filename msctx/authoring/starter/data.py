"""The dataset's sections of a new config."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.config.document import read_document
from msctx.config.paths import MEGATRON_LOADER, placeholder
from msctx.config.schema.releases import MindFormers
from msctx.config.tree import Tree
from msctx.dialects.loaders import TOKEN_COLUMNS
from msctx.job.data import COMPRESSED_MASK_LENGTH
from msctx.job.prepared import MASK_LENGTH

_LONGEST_SQUARE_MASK = 8192


@dataclass(frozen=True)
class Corpus:
    """Tokens in Megatron's format. What is not known is None."""

    prefix: str | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class PreparedFile:
    """A file of `msctx prepare`. What is not known is None."""

    path: str | None = None
    rows: int | None = None
    samples: int | None = None
    is_packed: bool = True


def sections(loader: Tree, columns: list[str]) -> Tree:
    dataset: Tree = {
        "data_loader": loader,
        "input_columns": columns,
        "construct_args_key": columns,
        "drop_remainder": True,
        "num_parallel_workers": 1,
        "python_multiprocessing": False,
        "numa_enable": False,
        "prefetch_size": 1,
        "seed": 42,
    }
    return {"train_dataset": dataset, "train_dataset_task": {"type": "CausalLanguageModelDataset"}}


def prepared_loader(file: PreparedFile, length: int, release: MindFormers) -> tuple[Tree, list[str]]:
    """Returns the loader and its columns. It has no handler, since MindFormers' own would shift the labels again."""
    path = glob.escape(os.path.abspath(file.path)) if file.path else placeholder("the file from msctx prepare")
    source = {"load_func": "load_dataset", "path": "parquet", "data_files": path, "split": "train"}
    loader: Tree = {"type": "HFDataLoader", **source, "shuffle": True}
    if not file.is_packed:
        return loader, list(TOKEN_COLUMNS[:2])
    loader["create_attention_mask"] = True
    # Before 1.9, the compressed mask is wrong with gradient accumulation.
    if length < COMPRESSED_MASK_LENGTH or (not release.since("1.9") and length <= _LONGEST_SQUARE_MASK):
        return loader, [*TOKEN_COLUMNS, "attention_mask"]
    loader |= {"create_compressed_eod_mask": True, "compressed_eod_mask_length": MASK_LENGTH}
    return loader, [*TOKEN_COLUMNS, "actual_seq_len"]


def megatron_loader(
    prefix: str | None, length: int, end: Any, samples: int, *, with_mask: bool = False
) -> tuple[Tree, list[str]]:
    corpus = os.path.abspath(prefix) if prefix else placeholder("your corpus in Megatron's format, without .bin")
    settings = {"data_path": ["1", corpus], "seq_length": length, "split": "1, 0, 0", "seed": 42}
    settings |= {"create_attention_mask": with_mask, "create_compressed_eod_mask": False}
    settings |= {"eod": end[0] if isinstance(end, list) else end or 0, "pad": -1}
    sizes = [samples, 0, 0]
    loader = {"type": MEGATRON_LOADER, "datasets_type": "GPTDataset", "sizes": sizes, "config": settings}
    return loader, [*TOKEN_COLUMNS, "attention_mask"] if with_mask else list(TOKEN_COLUMNS)


def dataset_strategy(columns: list[str]) -> list[list[int]]:
    return [[1, 1, 1, 1] if name == "attention_mask" else [1, 1] for name in columns]


def legacy_tokenizer(folder: Path) -> Tree:
    """Without its special tokens, this tokenizer would add Llama 2's to the vocabulary."""
    tokenizer: Tree = {"type": "LlamaTokenizerFast", "vocab_file": ""}  # MindFormers wants the key, even if empty
    file = folder / "tokenizer.json"
    settings_file = folder / "tokenizer_config.json"
    if not file.is_file() or not settings_file.is_file():
        return tokenizer | {"tokenizer_file": placeholder("the model's tokenizer.json")}
    settings = read_document(settings_file, strict_json=True).tree
    tokenizer["tokenizer_file"] = os.path.abspath(file)
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = settings.get(name) or settings.get("eos_token")
        tokenizer[name] = token["content"] if isinstance(token, Mapping) else token
    return tokenizer | {"add_bos_token": settings.get("add_bos_token", b'"SpecialToken"' in file.read_bytes())}
