"""What a record means: a conversation, a text or ready tokens. No text of it goes unused in silence."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from msctx.diagnostics import MsctxError
from msctx.huggingface.data.conversations import Conversation, as_list, as_text, make_conversation
from msctx.huggingface.data.files import BadRecord
from msctx.huggingface.data.options import COLUMN_NAMES, DataOptions

IGNORED_LABEL = -100

_ROLE_OF = {name: role for role, names in COLUMN_NAMES.items() for name in (*names, role)}
_RANK_OF = {name: rank for rank, name in enumerate(_ROLE_OF)}
_MASKS_OF_LABELS = ("loss_mask", "completion_mask", "assistant_masks")
# Ids and tags are shorter than four words. Two Chinese characters count as a word.
_WORD = re.compile(r"[\u3400-\u9fff]{1,2}|[^\s\u3400-\u9fff]+")
_WORDS_OF_PROSE = 4


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Tokens:
    """`learnt` has the start and the end of each stretch of tokens that the model learns to predict."""

    ids: list[int]
    learnt: list[tuple[int, int]]


Sample = Conversation | Text | Tokens


class UnusedText(MsctxError):
    """The argument is the message, to follow the record's place."""


class _Columns:
    """A record, from which each column is taken once."""

    def __init__(self, record: Mapping[str, Any], names_of: Mapping[str, list[str]]) -> None:
        self.left = dict(record)
        self.names_of = names_of

    def has(self, role: str) -> bool:
        return any(self.left.get(name) not in (None, "", []) for name in self.names_of.get(role, ()))

    def take(self, role: str) -> Any:
        for name in self.names_of.get(role, ()):
            if (value := self.left.pop(name, None)) not in (None, "", []):
                return value
        return None


class SampleReader:
    """Keeps the names of the columns that hold only ids and tags, which go unused."""

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.unused_columns: dict[str, None] = {}
        self._names_for: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def sample_of(self, record: object) -> Sample:
        """Raises BadRecord, or UnusedText."""
        if isinstance(record, BadRecord):
            raise record
        if not isinstance(record, dict):
            raise BadRecord(f"it is {type(record).__name__} {str(record)[:40]!r}, and no object with named columns")
        columns = _Columns(record, self._names_of(tuple(record)))
        sample = self._sample(columns)
        for name, value in columns.left.items():
            self._leave_unused(name, value, "column")
        return sample

    def _names_of(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Returns the record's columns for each role. One that the user mapped comes first."""
        if names not in self._names_for:
            mapped = self.options.columns
            names_of: dict[str, list[str]] = {}
            for name in sorted(names, key=lambda name: -1 if name in mapped else _RANK_OF.get(name.lower(), 0)):
                role = _ROLE_OF.get(mapped.get(name, name.lower()))
                if role and name not in self.options.drop:
                    names_of.setdefault(role, []).append(name)
            self._names_for[names] = names_of
        return self._names_for[names]

    def _sample(self, columns: _Columns) -> Sample:
        if columns.has("messages"):
            turns = as_list(columns.take("messages"), "its conversation")
        elif columns.has("input_ids"):
            return _tokens(columns)
        elif "answer" in columns.names_of and (columns.has("answer") or not columns.has("text")):
            turns = list(_turns_of_pair(columns))
        elif columns.has("text"):
            return Text(as_text(columns.take("text"), "its text"))
        elif columns.names_of.keys() & {"messages", "text"}:
            raise BadRecord("it is empty")
        else:
            advice = "say what they hold with --map, as in `--map NAME=prompt --map NAME=answer` or `--map NAME=text`"
            names = ", ".join(columns.left) or "nothing"
            raise BadRecord(f"it has no conversation, answer, text or tokens, but {names}; {advice}")
        system = columns.take("system")
        tools = columns.take("tools")
        return make_conversation(turns, system, tools, self.options.drop, self._leave_key_unused)

    def _leave_key_unused(self, name: str, value: object) -> None:
        self._leave_unused(name, value, "key of a turn")

    def _leave_unused(self, name: str, value: object, kind: str) -> None:
        if value in (None, "", []):
            return
        if name not in self.options.drop and (text := next(filter(_is_prose, _texts_in(value)), None)):
            advice = f"leave it out with `--drop {name}`"
            if kind == "column":
                advice += f", or use it with `--map {name}=ROLE`, where ROLE is one of {', '.join(COLUMN_NAMES)}"
            raise UnusedText(f"the {kind} `{name}` holds text that would go unused, such as {text[:60]!r}; {advice}")
        self.unused_columns[name] = None


def _is_prose(text: str) -> bool:
    return len(list(islice(_WORD.finditer(text), _WORDS_OF_PROSE))) == _WORDS_OF_PROSE


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _turns_of_pair(columns: _Columns) -> Iterator[Any]:
    """Alpaca's form, and TRL's, in which the prompt and the answer may each be a list of turns."""
    for item in as_list(columns.take("history") or [], "its history"):
        if isinstance(item, list) and len(item) == 2:
            yield {"role": "user", "content": item[0]}
            yield {"role": "assistant", "content": item[1]}
        else:
            yield item
    parts = [columns.take("prompt")] if columns.has("prompt") else []
    while columns.has("input"):
        parts.append(columns.take("input"))
    if not parts:
        raise BadRecord("it has an answer, but no prompt; name its column with `--map NAME=prompt`")
    if len(parts) == 1 and isinstance(parts[0], list):
        yield from (turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in parts[0])
    else:
        yield {"role": "user", "content": "\n".join(as_text(part, "its prompt") for part in parts)}
    answer = columns.take("answer")
    if isinstance(answer, list):
        yield from answer
    else:
        yield {"role": "assistant", "content": answer, "reasoning_content": columns.take("reasoning")}


def _tokens(columns: _Columns) -> Tokens:
    if "actual_seq_len" in columns.left:
        raise BadRecord("it is packed already; name the data that it was made from")
    ids = _whole_numbers(columns.take("input_ids"), "its tokens")
    labels = _whole_numbers(columns.take("labels") or ids, "its labels", len(ids))
    for name in _MASKS_OF_LABELS:
        mask = _whole_numbers(columns.left.pop(name, None) or [1] * len(ids), f"`{name}`", len(ids))
        labels = [label if counts else IGNORED_LABEL for label, counts in zip(labels, mask, strict=True)]
    if mask := columns.left.pop("attention_mask", None):
        kept = [index for index, is_real in enumerate(_whole_numbers(mask, "`attention_mask`", len(ids))) if is_real]
        ids = [ids[index] for index in kept]
        labels = [labels[index] for index in kept]
    counted = [index for index, label in enumerate(labels) if label != IGNORED_LABEL]
    if any(labels[index] != ids[index] for index in counted):  # then they must be shifted already
        counted = [index + 1 for index in counted]
        if counted[-1] == len(ids):
            ids = [*ids, labels[-1]]
        if any(labels[index - 1] != ids[index] for index in counted):
            raise BadRecord("its labels are neither its tokens nor the tokens that follow them")
    if not any(counted):
        raise BadRecord("none of its tokens counts in the loss")
    return Tokens(ids, [(index, index + 1) for index in counted])


def _whole_numbers(value: Any, what: str, count: int | None = None) -> list[int]:
    if not isinstance(value, list) or not all(isinstance(each, int) for each in value):
        raise BadRecord(f"{what} must be a list of whole numbers, not {str(value)[:40]}")
    if count not in (None, len(value)):
        raise BadRecord(f"it has {count} tokens, but {len(value)} values in {what}")
    return value
