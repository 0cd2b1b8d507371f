"""The dataset's sections of a new config, chosen by the first record of the data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msctx.config.document import read_document
from msctx.config.paths import MEGATRON_LOADER, placeholder
from msctx.config.tree import Tree
from msctx.diagnostics import MsctxError
from msctx.dialects.loaders import ALPACA, TOKEN_COLUMNS

PRETRAINING_STEPS = 1000
TO_MEGATRON = "make a corpus in Megatron's format with MindFormers' `preprocess_indexed_dataset.py`, and name its .bin"

_LONGEST_RECORD = 2**24
# The names of a record's request and answer, the first of which are Alpaca's own.
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("question", "answer"),
)


def is_json(data: str) -> bool:
    return data.lower().endswith((".json", ".jsonl"))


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


def json_loader(data: str | None, length: int, tokenizer: Tree) -> tuple[Tree, list[str]]:
    """The loader and its columns. Samples are padded, because packing would shift their labels a second time."""
    handlers: list[Tree] = [{"type": ALPACA, "seq_length": length, "padding": True, "tokenizer": tokenizer}]
    if data and os.path.isfile(data) and (names := _renamed_columns(data)):
        handlers.insert(0, {"type": "rename_columns", "column_mapping": names})
    file = os.path.abspath(data) if data else placeholder("your data, as Alpaca's JSON")
    source = {"load_func": "load_dataset", "path": "json", "data_files": file, "split": "train"}
    return {"type": "HFDataLoader", **source, "shuffle": True, "handler": handlers}, list(TOKEN_COLUMNS[:2])


def megatron_loader(data: str | None, length: int, end: Any, samples: int) -> tuple[Tree, list[str]]:
    corpus = placeholder("your corpus in Megatron's format, without .bin")
    if data:
        if os.path.isfile(data) and not data.endswith((".bin", ".idx")):
            raise MsctxError(f"{data} is neither JSON nor a corpus; {TO_MEGATRON}")
        corpus = os.path.abspath(data.removesuffix(".bin").removesuffix(".idx"))
    settings = {"data_path": ["1", corpus], "seq_length": length, "split": "1, 0, 0", "seed": 42}
    settings |= dict.fromkeys(("create_attention_mask", "create_compressed_eod_mask"), False)
    settings |= {"eod": end[0] if isinstance(end, list) else end or 0, "pad": -1}
    sizes = [samples, 0, 0]
    loader = {"type": MEGATRON_LOADER, "datasets_type": "GPTDataset", "sizes": sizes, "config": settings}
    return loader, list(TOKEN_COLUMNS)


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


def _renamed_columns(data: str) -> dict[str, str]:
    record = _first_record(data)
    for pair in _PAIRS:
        if all(isinstance(record.get(name), str) for name in pair):
            return {name: alpacas for name, alpacas in zip(pair, _PAIRS[0], strict=True) if name != alpacas}
    advice = "write each record as {instruction, input, output}"
    if any(isinstance(record.get(name), list) for name in ("messages", "conversations")):
        advice += ", with the user's turn as `instruction` and the assistant's as `output`"
    message = f"the records of {data} have {', '.join(record) or 'no keys'}, and MindFormers has no handler for those"
    raise MsctxError(f"{message}; {advice}, or {TO_MEGATRON}")


def _first_record(data: str) -> dict[str, Any]:
    """The file holds a list, or one record a line."""
    try:
        with open(data, encoding="utf-8-sig") as file:
            start = file.read(_LONGEST_RECORD).lstrip().removeprefix("[").lstrip()
        record, _ = json.JSONDecoder().raw_decode(start)
    except (OSError, ValueError, RecursionError) as error:
        raise MsctxError(f"{data} does not begin with a JSON record in UTF-8: {error}") from error
    return record if isinstance(record, dict) else {}
