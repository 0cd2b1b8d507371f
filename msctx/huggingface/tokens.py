"""What a folder's files say about its tokenizer, read without one."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from msctx.job.prepared import TokenizerIdentity

_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*')
_VOCABULARY_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt")
_USUAL_LENGTH = 4096
_START_CHARACTERS = 2**20  # tokenizer.json lists its added tokens before a vocabulary of many megabytes


@dataclass(frozen=True)
class SpecialTokens:
    texts: Mapping[int, str]  # of the tokens that were added to the vocabulary
    ends: frozenset[int]  # at which generation stops
    starts: frozenset[int]
    pads: frozenset[int]
    in_template: frozenset[int]
    unknowns: frozenset[int]
    specials: frozenset[int]

    def is_only_padding(self, token: int) -> bool:
        """Whether no text and no chat holds this token, so that it may be hidden from attention."""
        if token in self.ends | self.starts | self.unknowns | self.in_template:
            return False
        return token in self.specials if self.texts else token in self.pads

    def described(self, token: int) -> str:
        return f"{token} ({self.texts[token]})" if token in self.texts else str(token)


def special_tokens(folder: Path) -> SpecialTokens:
    settings = read_json(folder / "tokenizer_config.json")
    added = dict(_added_tokens(folder, settings))
    texts = {token: str(entry.get("content")) for token, entry in added.items()}
    configs = [read_json(folder / name) for name in ("config.json", "generation_config.json")]

    def with_role(role: str) -> frozenset[int]:
        text = settings.get(f"{role}_token")
        text = text.get("content") if isinstance(text, Mapping) else text
        stated = [token for config in configs for token in _ids(config.get(f"{role}_token_id"))]
        return frozenset([*stated, *(token for token in texts if texts[token] == text)])

    template = chat_template(folder) or ""
    special = frozenset(token for token, entry in added.items() if entry.get("special"))
    return SpecialTokens(
        texts=texts,
        ends=with_role("eos"),
        starts=with_role("bos"),
        pads=with_role("pad"),
        in_template=frozenset(token for token, text in texts.items() if text in template),
        unknowns=with_role("unk"),
        specials=special,
    )


def chat_template(folder: Path) -> str | None:
    """transformers prefers a file of its own. A folder may hold several templates, of which this is the default."""
    with suppress(OSError, ValueError):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        named = {each.get("name"): each.get("template") for each in template if isinstance(each, Mapping)}
        template = named.get("default")
    return template if isinstance(template, str) else None


def has_tokenizer(folder: Path) -> bool:
    return _vocabulary_file(folder) is not None


def vocabulary_size(folder: Path) -> int:
    """One more than the tokenizer's largest id, as far as its JSON files tell."""
    model = read_json(folder / "tokenizer.json").get("model")
    listed = model.get("vocab", ()) if isinstance(model, Mapping) else read_json(folder / "vocab.json")
    return max(len(listed), 1 + max(special_tokens(folder).texts, default=-1))


def tokenizer_identity(folder: Path) -> TokenizerIdentity | None:
    file = _vocabulary_file(folder)
    return TokenizerIdentity(_digest(file.read_bytes()), _vocabulary_digest(file)) if file else None


def has_other_tokenizer(folder: Path, identity: TokenizerIdentity) -> bool:
    file = _vocabulary_file(folder)
    return bool(
        file and _digest(file.read_bytes()) != identity.file and _vocabulary_digest(file) != identity.vocabulary
    )


def _vocabulary_file(folder: Path) -> Path | None:
    return next((file for pattern in _VOCABULARY_FILES for file in sorted(folder.glob(pattern))), None)


def _vocabulary_digest(file: Path) -> str:
    content = read_json(file) if file.name == "tokenizer.json" else {}
    with suppress(LookupError, TypeError):
        listed = content["model"]["vocab"]
        ids = listed if isinstance(listed, dict) else {entry[0]: index for index, entry in enumerate(listed)}
        added = {entry["content"]: entry["id"] for entry in content.get("added_tokens", ())}
        return _digest(json.dumps(ids | added, sort_keys=True).encode())
    return _digest(file.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def usual_length(folder: Path) -> int:
    """Returns the length of a sequence where the user names none."""
    positions = read_json(folder / "config.json").get("max_position_embeddings")
    return min(positions, _USUAL_LENGTH) if type(positions) is int and positions > 1 else _USUAL_LENGTH


def read_json(path: Path) -> Mapping[str, Any]:
    """A file that is absent or damaged states nothing."""
    with suppress(OSError):
        status = path.stat()
        return _parsed(path, status.st_mtime_ns, status.st_size) if path.is_file() else {}
    return {}


@lru_cache(maxsize=32)  # a config is checked again for each fix that is tried
def _parsed(path: Path, *_version: int) -> Mapping[str, Any]:
    with suppress(ValueError, RecursionError):
        value = json.loads(path.read_bytes())
        return value if isinstance(value, dict) else {}
    return {}


def _ids(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if type(each) is int and each >= 0]


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """transformers 5 lists them only in tokenizer.json."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if listed := settings.get("added_tokens_decoder"):
            yield from ((int(token), dict(entry)) for token, entry in listed.items())
        elif (folder / "tokenizer.json").is_file():
            with (folder / "tokenizer.json").open(encoding="utf-8-sig") as file:
                start = file.read(_START_CHARACTERS)
            if found := _ADDED_TOKENS.search(start):
                entries, _ = json.JSONDecoder().raw_decode(start, found.end())
                yield from ((int(entry["id"]), dict(entry)) for entry in entries)
