"""The files that a job reads, and where they are on this machine."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any, Literal

from msctx.config.paths import MEGATRON_LOADER
from msctx.layout.job import Job
from msctx.sections import Setting
from msctx.sections.part import Part

Content = Literal["weights", "strategy", "model", "corpus", "mindrecord", "data", "tokenizer"]

_REMOTE = re.compile(r"[a-z][a-z0-9]*://")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_TOKENIZER_NAMES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")
_TOKENIZER_FILES = ("vocab_file", "merges_file", "tokenizer_file")


@dataclass(frozen=True)
class Input:
    setting: Setting[Any]
    content: Content
    name: str  # as the config writes it
    path: Path | None  # None where nothing is there

    @property
    def may_be_elsewhere(self) -> bool:
        """A remote path, or a name on a model hub."""
        is_hub_name = self.content == "model" and _HUB_NAME.fullmatch(self.name)
        return bool(_REMOTE.match(self.name) or (is_hub_name and not os.path.isdir(os.path.dirname(self.name))))


def inputs_of(job: Job) -> list[Input]:
    return [
        Input(setting, content, name, _located(job, name, content))
        for setting, content in _named(job)
        for name in _names(setting, content)
    ]


def weights_of(job: Job) -> Input | None:
    """The checkpoint; failing that the model's folder, whose weights MindFormers then loads."""
    inputs = inputs_of(job)
    checkpoint = next((each for each in inputs if each.content == "weights"), None)
    return checkpoint or next((each for each in inputs if each.content == "model"), None)


def has_tokenizer(job: Job) -> bool:
    """Whether the files that the config names are here; failing those, some in the model's folder."""
    inputs = inputs_of(job)
    if named := [each for each in inputs if each.content == "tokenizer"]:
        return all(each.path for each in named)
    folders = [each.path for each in inputs if each.content == "model" and each.path]
    return any(next(folder.glob(pattern), None) for folder in folders for pattern in _TOKENIZER_NAMES)


def _named(job: Job) -> Iterator[tuple[Setting[Any], Content]]:
    parts = job.parts
    if job.is_mcore or not (job.is_mindformers and job.task.trains):  # legacy training passes it over
        yield parts.top_level["pretrained_model_dir"], "model"
    yield parts.new_checkpoint["load_path"], "weights"
    if not job.is_mindformers:
        return
    yield parts.top_level["load_checkpoint"], "weights"
    if parts.top_level.get("load_checkpoint") and job.checkpoints.reshard.value:
        yield parts.top_level["src_strategy_path_or_dir"], "strategy"
    for part in parts.used:
        if part.role == "dataset_loader" and job.registry.is_built_in(part):
            yield from _of_loader(part)
        elif part.role == "tokenizer":
            yield from ((part[name], "tokenizer") for name in _TOKENIZER_FILES)


def _of_loader(loader: Part) -> Iterator[tuple[Setting[Any], Content]]:
    if loader.class_name == MEGATRON_LOADER:
        yield loader.section("config")["data_path"], "corpus"
    else:
        content: Content = "mindrecord" if loader.class_name == "MindDataset" else "data"
        yield from ((loader[name], content) for name in ("dataset_dir", "dataset_files", "data_files"))
        yield from ((loader.section("tokenizer")[name], "tokenizer") for name in _TOKENIZER_FILES)


def _names(setting: Setting[Any], content: Content) -> list[str]:
    value = setting.otherwise(())
    items = value if isinstance(value, tuple) else (value,)
    if content == "corpus" and len(items) > 1 and _is_number(items[0]):  # a weight stands before each corpus
        items = items[1::2]
    return [item for item in items if isinstance(item, str) and item.isprintable() and item not in ("", "None")]


def _is_number(item: object) -> bool:
    return str(item).replace(".", "", 1).isdecimal()


def _located(job: Job, name: str, content: Content) -> Path | None:
    """A job reads from its working folder. On another machine, the config's folder is as good a guess."""
    beside = os.path.join(os.path.dirname(job.config.path or ""), name)
    for place in (name,) if job.on_its_host and content != "model" else (name, beside):
        if content == "corpus":
            found = [f"{place}.idx"] if os.path.exists(f"{place}.idx") and os.path.exists(f"{place}.bin") else []
        else:
            found = [place] if os.path.exists(place) else glob(place) if content == "data" else []
        if found:
            return Path(found[0])
    return None
