"""The kinds of value that settings take.

msctx's own options accept any usual spelling, such as "8" for 8. MindFormers' trainers convert nothing, so the kinds
that are made with `exactly` take a value only as it is written.
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum, IntEnum
from numbers import Real
from typing import Any, Generic, Literal, TypeVar
from unicodedata import normalize

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
Degree = int | Literal["auto"]
Strategy = tuple[tuple[int, ...], ...] | str
LayerCounts = bool | tuple[Any, ...] | Mapping[str, Any] | frozenset[int]  # a set holds layers by number

MAX_RANKS = 2**20
_JSON_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", tuple: "array"}
_MAX_INT = 2**31 - 1
_FLAGS = {
    "true": True,
    "yes": True,
    "on": True,
    "t": True,
    "y": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "off": False,
    "f": False,
    "n": False,
    "0": False,
    "0.0": False,
}


class Mode(IntEnum):
    """The values of `context.mode`."""

    GRAPH_MODE = 0
    PYNATIVE_MODE = 1


class ParallelMode(str, Enum):
    """The values are MindSpore's; MindFormers numbers the first four from 0."""

    DATA_PARALLEL = "data_parallel"
    SEMI_AUTO_PARALLEL = "semi_auto_parallel"
    AUTO_PARALLEL = "auto_parallel"
    HYBRID_PARALLEL = "hybrid_parallel"
    STAND_ALONE = "stand_alone"
    MANUAL_PARALLEL = "stand_alone"  # noqa: PIE796 - MindFormers' other name for it


# Each rank holds the whole model, and MindSpore adds up the ranks' gradients.
MODES_THAT_COPY_THE_MODEL = (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL)


@dataclass(frozen=True, eq=False)
class Kind(Generic[T]):
    """`convert` gives a value's normal form, or raises ValueError. `expects` describes the kind to a user."""

    convert: Callable[[Any], T]
    expects: str
    json_schema: Mapping[str, Any]
    spellings: tuple[Any, ...] = ()

    def parse(self, value: object) -> T:
        return self.convert(value.strip() if type(value) is str else value)

    def called(self, expects: str) -> "Kind[T]":
        return replace(self, expects=expects)

    def takes(self, value: object) -> bool:
        try:
            self.convert(value)
        except ValueError:
            return False
        return True

    def where(self, holds: Callable[[Any], object], expects: str) -> "Kind[T]":
        """Narrows this kind to the values for which a condition holds."""

        def convert(value: object) -> T:
            converted = self.convert(value)
            _require(holds(converted))
            return converted

        return replace(self, convert=convert, expects=expects)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _as_float(value: Any) -> float:
    _require(isinstance(value, str | Real) and not isinstance(value, bool) and len(str(value)) < 100)
    return float(value)


def whole(least: int, most: int = _MAX_INT) -> Kind[int]:
    def convert(value: object) -> int:
        number = _as_float(value)
        _require(least <= number <= most and number.is_integer())
        return int(number)

    bounds = f"from {least} to {most:,}" if most < _MAX_INT else f"of at least {least}"
    return Kind(convert, f"a whole number {bounds}", {"type": "integer", "minimum": least, "maximum": most})


def choice(*names: Any, meanings: Mapping[Any, Any] | None = None) -> Kind[Any]:
    """Takes one of `names`, or of the keys of `meanings`, in any case or width."""
    table = {name: name for name in names} | dict(meanings or {})
    by_text = {str(name).lower(): meaning for name, meaning in table.items()}
    switch = [True, False] if "on" in by_text else []  # YAML reads a bare `on` as true
    if switch:
        by_text |= {"true": by_text["on"], "false": by_text["off"]}

    def convert(value: object) -> Any:
        text = normalize("NFKC", str(value.value if isinstance(value, Enum) else value)).lower()
        _require(text in by_text)
        return by_text[text]

    return Kind(convert, f"one of {', '.join(map(str, table))}", {"enum": [*table, *switch]}, tuple(table))


def either(*kinds: Kind[Any]) -> Kind[Any]:
    """The first of these that takes the value."""

    def convert(value: object) -> Any:
        for kind in kinds:
            with suppress(ValueError):
                return kind.parse(value)
        raise ValueError

    schema = {"anyOf": [kind.json_schema for kind in kinds]}
    return Kind(convert, ", or ".join(kind.expects for kind in kinds), schema)


def list_of(item: Kind[U], *, least: int = 0) -> Kind[tuple[U, ...]]:
    def convert(value: Any) -> tuple[U, ...]:
        _require(isinstance(value, list | tuple | set) and len(value) >= least)
        return tuple(item.parse(each) for each in value)

    schema = {"type": "array", "items": item.json_schema, "minItems": least}
    return Kind(convert, f"a list, each item {item.expects}", schema)


def mapping_of(name: Kind[U], item: Kind[V]) -> Kind[Mapping[U, V]]:
    def convert(value: Any) -> dict[U, V]:
        _require(isinstance(value, Mapping))
        return {name.parse(key): item.parse(each) for key, each in value.items()}

    return Kind(convert, "a mapping", {"type": "object", "additionalProperties": item.json_schema})


def exactly(*types: type, expects: str) -> Kind[Any]:
    """Takes these Python types and no other spelling. A bool is no int here."""

    def convert(value: object) -> object:
        _require(type(value) in types)
        return value

    return Kind(convert, expects, {"type": [_JSON_TYPES[each] for each in types]})


def exact_whole(least: int, most: int | None = None) -> Kind[int]:
    if most is None:
        return EXACT_WHOLE.where(lambda value: value >= least, f"a whole number of at least {least}")
    return EXACT_WHOLE.where(lambda value: least <= value <= most, f"a whole number from {least} to {most:,}")


def exact_choice(*names: str) -> Kind[str]:
    kind = EXACT_TEXT.where(lambda value: value in names, f"one of {', '.join(names)}")
    return replace(kind, json_schema={"enum": list(names)}, spellings=names)


def choice_in_any_case(*names: str) -> Kind[str]:
    kind = EXACT_TEXT.where(lambda value: value.lower() in names, f"one of {', '.join(names)}")
    return replace(kind, json_schema={"anyOf": [{"enum": list(names)}, kind.json_schema]}, spellings=names)


def exact_list(item: Kind[Any], length: int, expects: str) -> Kind[Any]:
    return EXACT_LIST.where(lambda items: len(items) == length and all(map(item.takes, items)), expects)


def matching(pattern: str) -> Kind[str]:
    def convert(value: object) -> str:
        _require(re.search(pattern, _text(value)))
        return _text(value)

    return Kind(convert, "text", {"type": "string", "pattern": pattern})


def _flag(value: object) -> bool:
    _require(str(value).lower() in _FLAGS)
    return _FLAGS[str(value).lower()]


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    _require(type(text) is int or (isinstance(text, str) and text.isprintable()))
    return str(text)


def _names(value: object) -> tuple[str, ...]:
    return list_of(TEXT).parse(value.split(",") if isinstance(value, str) else value)


def _memory(value: object) -> str:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)\s*([GM])(?:i?B)?", str(value), re.IGNORECASE)
    if not match or not Decimal(match[1]):
        raise ValueError
    gigabytes = Decimal(match[1]) / (1024 if match[2] in "Mm" else 1)
    return f"{gigabytes.normalize():f}GB"


def mebibytes(memory: str) -> float:
    """The size of a normalised value such as `58GB`."""
    return float(memory.removesuffix("GB")) * 1024


ANYTHING: Kind[object] = Kind(lambda value: value, "any value", {})
FLAG = Kind(_flag, "true or false", {"type": "boolean"}, ("true", "false"))
TEXT = Kind(_text, "text", {"type": "string"})
NAMES = Kind(_names, "a list of names", {"type": ["array", "string"]})
COUNT = whole(1)
NATURAL = whole(0)
WHOLE = whole(-_MAX_INT - 1)
ANY_NUMBER = Kind(_as_float, "a number", {"type": "number"})
NUMBER = ANY_NUMBER.where(lambda value: 0 < value < 1e9, "a positive number")
BOOLEAN: Kind[bool] = exactly(bool, expects="true or false")
EXACT_TEXT: Kind[str] = exactly(str, expects="text")
EXACT_WHOLE: Kind[int] = exactly(int, expects="a whole number")
EXACT_FLOAT: Kind[float] = exactly(float, expects="a number with a decimal point")
EXACT_NUMBER: Kind[float] = exactly(int, float, expects="a number")
EXACT_LIST: Kind[tuple[Any, ...]] = exactly(tuple, expects="a list")
SECTION: Kind[Mapping[str, Any]] = mapping_of(EXACT_TEXT, ANYTHING)
MEMORY = Kind(_memory, "a positive size with its unit, such as 58GB", {"type": "string"})
DEGREE = whole(1, 2**16)
DEGREE_OR_AUTO: Kind[Degree] = either(DEGREE, choice("auto").called("auto"))
SIZE_OR_ALL: Kind[int] = either(COUNT, choice(-1)).called("a positive whole number, or -1 for all")
COUNTS = list_of(NATURAL).called("a list of whole numbers")
MODE: Kind[Mode] = choice(meanings={**Mode.__members__, **dict(enumerate(Mode))})
PARALLEL_MODE: Kind[ParallelMode] = choice(
    meanings={**ParallelMode.__members__, **dict(enumerate(list(ParallelMode)[:4]))}
)
GRAPH_DETAIL: Kind[int] = either(BOOLEAN, choice(0, 1, 2, 3), FLAG).called("true, false, or a level from 0 to 3")

_SPLITS = list_of(list_of(COUNT, least=1), least=1)
DATASET_STRATEGY: Kind[Strategy] = either(_SPLITS, choice("full_batch", "data_parallel")).called(
    "a list of splits for each column, such as [[8, 1], [8, 1]]; or full_batch or data_parallel"
)

_LAYERS = either(BOOLEAN, NATURAL)
RECOMPUTE: Kind[LayerCounts] = either(FLAG, list_of(either(_LAYERS, list_of(_LAYERS)))).called(
    "true, false, or a count of layers for each stage"
)
SELECT_RECOMPUTE: Kind[LayerCounts] = either(RECOMPUTE, list_of(matching(r"\D")), mapping_of(TEXT, RECOMPUTE)).called(
    "true, false, a count of layers for each stage, or operator patterns"
)

# MindFormers' own files turn options off with a bare `None`, which YAML reads as text.
OFF = choice(meanings={"None": None, False: None})
_CPU_LIST = list_of(matching(r"^\d{1,5}([-,] ?\d{1,5})*$"))
_DEVICE = matching(r"^device_?\d{1,5}$")
_DEVICE_ENTRY = mapping_of(
    choice("affinity_cpu_list", "module_to_cpu_dict"), either(_CPU_LIST, mapping_of(TEXT, COUNTS), OFF)
)
CPU_LISTS: Kind[Mapping[str, Any] | None] = either(mapping_of(_DEVICE, _CPU_LIST), OFF).called(
    'CPU ranges for each device, such as {device0: ["0-23"]}'
)
AFFINITY_CONFIG: Kind[Mapping[str, Any] | str | None] = either(
    mapping_of(_DEVICE, _DEVICE_ENTRY), matching(r"\.json$"), OFF
).called('a .json bind file, or a mapping such as {device_0: {affinity_cpu_list: ["0-23"]}}')
