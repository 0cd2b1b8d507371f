"""What a file of `msctx prepare` records about itself. It is read from the file's footer, without pyarrow."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from msctx.job.inputs import Input
from msctx.system import headers

RECORD_KEY = "msctx"
MASK_LENGTH = 128  # the entries of `actual_seq_len` that MindFormers' loader has by default
MOST_SAMPLES_IN_A_ROW = MASK_LENGTH - 1  # the last entry must stay free for the end of the padding

_VERSION = 1
_VERSION_KEY = "msctx_prepared_data"


@dataclass(frozen=True)
class TokenizerIdentity:
    """Digests. Saving a tokenizer again may change its file, but not its vocabulary."""

    file: str
    vocabulary: str


@dataclass(frozen=True)
class PreparedData:
    length: int
    is_packed: bool
    rows: int
    samples: int
    tokens: int
    most_samples_in_a_row: int
    counted_ends: int  # the labels that are end tokens
    end_tokens: tuple[int, ...]  # the first ends an answer
    template: str | None  # None where the data has no conversation
    has_plain_template: bool  # the model had none
    tokenizer: TokenizerIdentity | None

    def to_json(self) -> str:
        return json.dumps({_VERSION_KEY: _VERSION} | asdict(self))


def prepared_data(path: Path) -> PreparedData | None:
    """Returns None for a Parquet file from elsewhere. Raises ValueError or OSError for a damaged one."""
    _, start, rest = headers.parquet_footer(path).partition(f'{{"{_VERSION_KEY}":'.encode())
    if not start:
        return None
    record, _ = json.JSONDecoder().raw_decode((start + rest).decode("ascii", errors="replace"))
    if record.pop(_VERSION_KEY) != _VERSION:
        raise ValueError("was prepared by a later release of msctx")
    tokenizer = TokenizerIdentity(**record["tokenizer"]) if record["tokenizer"] else None
    return PreparedData(**record | {"end_tokens": tuple(record["end_tokens"]), "tokenizer": tokenizer})


def is_prepared(path: Path) -> bool:
    with suppress(ValueError, OSError):
        return path.suffix == ".parquet" and prepared_data(path) is not None
    return False


def prepared_inputs(inputs: Iterable[Input]) -> Iterator[tuple[Input, PreparedData]]:
    """Yields the training data that `prepare` wrote."""
    for each in inputs:
        is_for_training = each.content == "data" and not each.setting.key.startswith("eval")
        if is_for_training and each.path and is_prepared(each.path) and (record := prepared_data(each.path)):
            yield each, record
