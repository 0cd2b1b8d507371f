"""The mesh of ranks."""

from dataclasses import dataclass
from math import isqrt, prod

AXES = ("dp", "mp", "cp", "pp", "ep")

# From the axis whose neighbours are adjacent ranks, outwards.
COMPILER_ORDER = ("mp", "cp", "dp", "pp")
INFERENCE_ORDER = ("mp", "cp", "pp", "dp")  # of the groups that MindFormers makes in stand-alone mode


@dataclass(frozen=True)
class Mesh:
    """Four axes span the ranks. The expert axis regroups each stage's ranks, `ep` neighbours at a time."""

    dp: int = 1
    mp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    order: tuple[str, ...] = COMPILER_ORDER

    @property
    def size(self) -> int:
        return self.dp * self.mp * self.cp * self.pp

    def degree(self, axis: str) -> int:
        if axis not in AXES:
            raise ValueError(f"no axis {axis!r}; the axes are {', '.join(AXES)}")
        return int(getattr(self, axis))

    def coordinates(self, rank: int) -> dict[str, int]:
        return {axis: self.group(axis, rank).index(rank) for axis in AXES}

    def group(self, axis: str, rank: int) -> list[int]:
        """The ranks that differ from `rank` along `axis` alone."""
        degree = self.degree(axis)
        if axis == "ep":
            stage = self.stage(rank)
            if self.order == INFERENCE_ORDER:  # there, neighbours split one expert among them
                step = max(len(stage) // degree, 1)
                return stage[stage.index(rank) % step :: step]
            start = stage.index(rank) // degree * degree
            return stage[start : start + degree]
        first = rank - self.index(axis, rank) * self.stride(axis)
        return [first + step * self.stride(axis) for step in range(degree)]

    def stage(self, rank: int) -> list[int]:
        """The ranks that hold the same layers as `rank`."""
        stride = self.stride("pp")
        index = self.index("pp", rank)
        return [other for other in range(self.size) if other // stride % self.pp == index]

    def stride(self, axis: str) -> int:
        return prod(self.degree(inner) for inner in self.order[: self.order.index(axis)])

    def index(self, axis: str, rank: int) -> int:
        return rank // self.stride(axis) % self.degree(axis)

    def __str__(self) -> str:
        text = " x ".join(f"{axis} {self.degree(axis)}" for axis in AXES[:4])
        return f"{text}, ep {self.ep}" if self.ep > 1 else text


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def resplit(strategy: tuple[tuple[int, ...], ...], dp: int) -> list[list[int]]:
    """A dataset strategy for another data-parallel degree."""
    return [[dp, *column[1:]] for column in strategy]


def is_device_count(devices: int) -> bool:
    """Whether MindSpore's compiler can shard over so many."""
    return devices in (1, 2, 4) or devices % 8 == 0
