"""Bytes to text, in whichever encoding an editor or a library left them."""

from dataclasses import dataclass

from charset_normalizer import from_bytes

# Of the readings that are text, the first in this order counts. By statistics alone, short UTF-8 may pass for cp1252.
_PREFERRED = ("utf_8", "gb18030")
_OTHERS = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252")
_MOST_NOISE = 3.0  # configs and logs are full of symbols; UTF-16 that is read as UTF-8 has 4


@dataclass(frozen=True)
class Decoded:
    text: str
    encoding: str
    data: bytes

    def encode(self, text: str) -> bytes:
        """Other text in the same form, with the same byte order mark. Raises ValueError where that would garble."""
        for encoding in (self.encoding, f"{self.encoding}_le", f"{self.encoding}_be"):
            for mark in ("", "\ufeff"):
                if encoding in (*_PREFERRED, *_OTHERS) and (mark + self.text).encode(encoding) == self.data:
                    return (mark + text).encode(encoding)
        raise ValueError(f"it cannot be written back as {self.encoding}")


def decode(data: bytes) -> Decoded | None:
    """Returns None for what is not text."""
    readings = from_bytes(data, cp_isolation=[*_PREFERRED, *_OTHERS], threshold=_MOST_NOISE, preemptive_behaviour=False)
    best = min(readings, key=lambda each: [name not in each.could_be_from_charset for name in _PREFERRED], default=None)
    return None if best is None else Decoded(str(best).lstrip("\ufeff"), best.encoding, data)
