"""One value of a job, with where it came from."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from msctx.config import UnknownValue
from msctx.diagnostics import DEFAULT, Origin

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """`key` is the one that gives the value; failing that, the one that would."""

    key: str
    state: Literal["given", "default", "absent", "unusable"]
    _value: T
    origin: Origin = DEFAULT

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def given(self) -> bool:
        return self.state == "given"

    @property
    def value(self) -> T:
        """Raises UnknownValue where there is none, which lists a rule as not checked."""
        if self.state in ("absent", "unusable"):
            raise UnknownValue(self.key)
        return self._value

    def otherwise(self, fallback: U) -> T | U:
        """The fallback stands in for an absent value, never for an unusable one."""
        return fallback if self.state == "absent" else self.value
