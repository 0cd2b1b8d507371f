"""The kinds of value that options take, and the spellings that each accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, IntEnum
from functools import cached_property
from typing import Annotated, Any, Literal
from unicodedata import normalize

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    WithJsonSchema,
)

MAX_RANKS = 2**20


class Mode(IntEnum):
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


@dataclass(frozen=True, eq=False)
class Kind:
    """A pydantic type, with the words that describe it to a user."""

    annotation: Any
    expects: str
    spellings: tuple[Any, ...] = ()

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def parse(self, value: object) -> Any:
        """The normal form of `value`; raises ValueError."""
        return self.adapter.validate_python(value.strip() if isinstance(value, str) else value)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError
    return value


def whole(least: int, most: int = 2**31 - 1) -> Kind:
    bounds = f"from {least} to {most:,}" if most < 2**31 - 1 else f"of at least {least}"
    annotation = Annotated[int, Field(ge=least, le=most), BeforeValidator(_not_a_flag)]
    return Kind(annotation, f"a whole number {bounds}")


def choice(*names: Any, meanings: Mapping[Any, Any] | None = None) -> Kind:
    """One of `names`, or of the keys of `meanings`, in any case or width."""
    table = {name: name for name in names} | dict(meanings or {})
    by_text = {str(name).lower(): meaning for name, meaning in table.items()}
    switch = [True, False] if "on" in by_text else []  # YAML reads a bare `on` as true
    if switch:
        by_text |= {"true": by_text["on"], "false": by_text["off"]}

    def parse(value: object) -> Any:
        text = normalize("NFKC", str(value.value if isinstance(value, Enum) else value)).lower()
        if text not in by_text:
            raise ValueError
        return by_text[text]

    annotation = Annotated[Any, PlainValidator(parse), WithJsonSchema({"enum": [*table, *switch]})]
    return Kind(annotation, f"one of {', '.join(map(str, table))}", tuple(table))


def _memory(value: object) -> str:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)\s*([GM])(?:i?B)?", str(value), re.IGNORECASE)
    if not match or not Decimal(match[1]):
        raise ValueError
    gigabytes = Decimal(match[1]) / (1024 if match[2] in "Mm" else 1)
    return f"{gigabytes.normalize():f}GB"


def mebibytes(memory: str) -> float:
    """The size of a normalised value such as `58GB`."""
    return float(memory.removesuffix("GB")) * 1024


def _unless_switched_off(value: object) -> object:
    # MindFormers' own files turn these options off with a bare `None`, which YAML reads as text.
    return None if value is False or value == "None" else value


def _text(value: object) -> object:
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if isinstance(text, str) and not text.isprintable():
        raise ValueError
    return str(text) if type(text) is int else text


def _one_or_many(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


FLAG = Kind(bool, "true or false", ("true", "false"))
TEXT = Kind(Annotated[str, BeforeValidator(_text)], "text")
NAMES = Kind(Annotated[list[str], BeforeValidator(_one_or_many)], "a list of names")
COUNT = whole(1)
NATURAL = whole(0)
NUMBER = Kind(Annotated[float, Field(gt=0, lt=1e9), BeforeValidator(_not_a_flag)], "a positive number")
SECTION = Kind(dict[str, Any], "a mapping")
ANYTHING = Kind(Any, "any value")
MEMORY = Kind(
    Annotated[str, PlainValidator(_memory), WithJsonSchema({"type": "string"})],
    "a positive size with its unit, such as 58GB",
)
DEGREE = whole(1, 2**16)
DEGREE_OR_AUTO = Kind(DEGREE.annotation | Literal["auto"], f"{DEGREE.expects}, or auto")
SIZE_OR_ALL = Kind(COUNT.annotation | choice(-1).annotation, "a positive whole number, or -1 for all")
COUNTS = Kind(list[NonNegativeInt], "a list of whole numbers")
MODE = choice(meanings={**Mode.__members__, **dict(enumerate(Mode))})
PARALLEL_MODE = choice(meanings={**ParallelMode.__members__, **dict(enumerate(list(ParallelMode)[:4]))})
GRAPH_DETAIL = Kind(StrictBool | choice(0, 1, 2, 3).annotation | bool, "true, false, or a level from 0 to 3")

_Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
_Splits = Annotated[list[Annotated[list[_Count], Field(min_length=1)]], Field(min_length=1)]
DATASET_STRATEGY = Kind(
    _Splits | Literal["full_batch", "data_parallel"],
    "a list of splits for each column, such as [[8, 1], [8, 1]]; or full_batch or data_parallel",
)

_Layers = Annotated[StrictBool | NonNegativeInt, Field(union_mode="left_to_right")]
_LayerLists = bool | list[_Layers | list[_Layers]]
RECOMPUTE = Kind(_LayerLists, "true, false, or a count of layers for each stage")
SELECT_RECOMPUTE = Kind(
    _LayerLists | list[str] | dict[str, _LayerLists],
    "true, false, a count of layers for each stage, or operator patterns",
)

_CpuList = list[Annotated[str, BeforeValidator(_text), Field(pattern=r"^\d{1,5}([-,] ?\d{1,5})*$")]]
_DeviceName = Annotated[str, Field(pattern=r"^device_?\d{1,5}$")]
_DeviceEntry = dict[Literal["affinity_cpu_list", "module_to_cpu_dict"], _CpuList | dict[str, list[int]] | None]
CPU_LISTS = Kind(
    Annotated[dict[_DeviceName, _CpuList] | None, BeforeValidator(_unless_switched_off)],
    'CPU ranges for each device, such as {device0: ["0-23"]}',
)
AFFINITY_CONFIG = Kind(
    Annotated[
        dict[_DeviceName, _DeviceEntry] | Annotated[str, Field(pattern=r"\.json$")] | None,
        BeforeValidator(_unless_switched_off),
    ],
    'a .json bind file, or a mapping such as {device_0: {affinity_cpu_list: ["0-23"]}}',
)
