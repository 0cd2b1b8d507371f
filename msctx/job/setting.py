"""One value of a job, with where it came from."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from msctx.config import UnknownValue
from msctx.diagnostics import DEFAULT, Origin

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """`key` is the one that gives the value; failing that, the one that would. It is empty if the dialect has none."""

    key: str
    state: Literal["given", "default", "absent", "unusable"]
    _value: Any
    origin: Origin = DEFAULT

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def given(self) -> bool:
        return self.state == "given"

    @property
    def is_known(self) -> bool:
        return self.state in ("given", "default")

    @property
    def value(self) -> T:
        """Raises UnknownValue where there is none, which lists a rule as not checked."""
        if not self.is_known:
            raise UnknownValue(self.key)
        value: T = self._value
        return value

    def otherwise(self, fallback: U) -> T | U:
        """The fallback stands in for an absent value, never for an unusable one."""
        return fallback if self.state == "absent" else self.value

    def if_known(self) -> T | None:
        return self.value if self.is_known else None


Changes = dict[Setting[Any], Any]  # the new value of each setting; None deletes


def fixed(value: U, key: str = "") -> Setting[U]:
    """A value that no key of the config gives."""
    return Setting(key, "default", value)


def absent(key: str = "") -> Setting[Any]:
    return Setting(key, "absent", None)
