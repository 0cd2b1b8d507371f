"""What `prepare` has made."""

from dataclasses import asdict, dataclass
from typing import Any

from msctx.system.files import as_json


@dataclass(frozen=True)
class PrepareResult:
    """The file that `prepare` has written, and its figures."""

    output: str
    seq_length: int
    samples: int  # that are in the file
    too_long: int  # that are not
    bad_records: int  # that `skip_bad` left out
    rows: int
    tokens: int  # without padding
    counted_tokens: int
    padding: float  # from 0 to 1
    median_length: int
    longest: int
    unused_columns: tuple[str, ...]
    sample: str  # what counts in the loss stands in [[double brackets]]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json(asdict(self))
