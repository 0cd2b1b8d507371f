"""The files that a job reads, and where they are on this machine."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from msctx.config.schema.values import is_weight
from msctx.job.data import Content, NamedPath
from msctx.job.sections import Setting

_REMOTE = re.compile(r"[a-z][a-z0-9]*://")
_TOKENIZER_NAMES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")


@dataclass(frozen=True)
class Input:
    setting: Setting[object]
    content: Content
    name: str  # as the config writes it
    path: Path | None  # None where nothing is there
    meant: str | None = None  # where the files here show that the name is written wrongly: the right one

    @property
    def is_remote(self) -> bool:
        return bool(_REMOTE.match(self.name))


def inputs_of(paths: Iterable[NamedPath], beside: str | None, model_beside: str | None) -> list[Input]:
    """A job reads from its working folder. On another machine, the folder of the config `beside` is as good a guess."""
    inputs = []
    for setting, content in paths:
        config_path = model_beside if content == "model" else beside
        for name in _names(setting, content):
            path = _located(name, content, config_path)
            inputs.append(Input(setting, content, name, path, None if path else _meant(name, content, config_path)))
    return inputs


def has_tokenizer(inputs: list[Input]) -> bool:
    """Whether the files that the config names are here; failing those, some in the model's folder."""
    named = [each for each in inputs if each.content == "tokenizer"] or [
        each for each in inputs if each.content == "model"
    ]
    return bool(named) and all(each.path and (each.path.is_file() or _holds_tokenizer(each.path)) for each in named)


def _holds_tokenizer(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _TOKENIZER_NAMES)


def _names(setting: Setting[object], content: Content) -> list[str]:
    value = setting.if_known()
    items = value if isinstance(value, tuple) else (value,)
    if content == "corpus":
        items = tuple(item for item in items if not is_weight(item))
    return [item for item in items if isinstance(item, str) and item.isprintable() and item not in ("", "None")]


def _located(name: str, content: Content, beside: str | None) -> Path | None:
    for place in (name, os.path.join(os.path.dirname(beside or ""), name)):
        if content == "corpus":
            found = [f"{place}.idx"] if os.path.exists(f"{place}.idx") and os.path.exists(f"{place}.bin") else []
        else:
            found = [place] if os.path.exists(place) else []
        if not found and content == "data":
            found = glob(place)
        if found:
            return Path(found[0])
    return None


def _meant(name: str, content: Content, beside: str | None) -> str | None:
    """Megatron's loader takes a corpus by the start that its two files share."""
    if content != "corpus":
        return None
    stem = name.removesuffix(".bin").removesuffix(".idx")
    return next((each for each in (stem, f"{stem}_text_document") if _located(each, content, beside)), None)
