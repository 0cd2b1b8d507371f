"""The rotary position embedding that a config.json describes, with each kind of scaling that transformers has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil, floor, log, pi, sqrt
from typing import Any

Scaled = tuple[list[float], float]  # the angle by which each pair turns for each position, and a factor on both


@dataclass(frozen=True)
class RotaryEmbedding:
    base: float
    head_size: int
    positions: int  # `max_position_embeddings`
    scaling: Mapping[str, Any]

    @property
    def kind(self) -> str:
        return str(self.scaling.get("rope_type") or self.scaling.get("type") or "default")

    @property
    def trained_positions(self) -> int:
        return int(self.scaling.get("original_max_position_embeddings") or self.positions)

    @property
    def unknown_keys(self) -> list[str]:
        if self.kind not in _KINDS:
            return [f"rope_type: {self.kind}"]
        known = ("type", "rope_type", "factor", "original_max_position_embeddings", *_KINDS[self.kind][1])
        return [name for name in self.scaling if name not in known]

    @property
    def changes_past(self) -> int | None:
        """Two kinds turn at other rates in a sequence that is longer than this."""
        return {"dynamic": self.positions, "longrope": self.trained_positions}.get(self.kind)

    def rates(self, length: int) -> Scaled:
        return _KINDS[self.kind][0](self, length)

    def plain_rates(self, base: float | None = None) -> list[float]:
        return [(base or self.base) ** (-pair / self.head_size) for pair in range(0, self.head_size, 2)]


def _default(rope: RotaryEmbedding, _length: int) -> Scaled:
    return rope.plain_rates(), 1


def _linear(rope: RotaryEmbedding, _length: int) -> Scaled:
    return [rate / rope.scaling["factor"] for rate in rope.plain_rates()], 1


def _dynamic(rope: RotaryEmbedding, length: int) -> Scaled:
    excess = max(length / rope.positions - 1, 0)
    growth = 1 + rope.scaling["factor"] * excess
    return rope.plain_rates(rope.base * growth ** (rope.head_size / (rope.head_size - 2))), 1


def _llama3(rope: RotaryEmbedding, _length: int) -> Scaled:
    """Pairs that turn often within the trained length keep their rate."""
    low = rope.scaling["low_freq_factor"]
    high = rope.scaling["high_freq_factor"]
    turns = (rope.trained_positions * rate / (2 * pi) for rate in rope.plain_rates())
    return _slowed(rope, [1 - _between(each, low, high) for each in turns]), 1


def _yarn(rope: RotaryEmbedding, _length: int) -> Scaled:
    def pair_that_turns(times: float) -> float:
        return rope.head_size / 2 * log(rope.trained_positions / (2 * pi * times), rope.base)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(scaling["factor"], 1))

    scaling = rope.scaling
    first = pair_that_turns(scaling.get("beta_fast") or 32)
    last = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first = floor(first)
        last = ceil(last)
    shares = [_between(pair, max(first, 0), min(last, rope.head_size - 1)) for pair in range(rope.head_size // 2)]
    factor = sharpening(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        factor = sharpening(scaling["mscale"]) / sharpening(scaling["mscale_all_dim"])
    return _slowed(rope, shares), scaling.get("attention_factor") or factor


def _longrope(rope: RotaryEmbedding, length: int) -> Scaled:
    divisors = rope.scaling["long_factor" if length > rope.trained_positions else "short_factor"]
    stretch = rope.scaling.get("factor") or rope.positions / rope.trained_positions
    factor = sqrt(1 + log(max(stretch, 1), rope.trained_positions))
    rates = [rate / divisor for rate, divisor in zip(rope.plain_rates(), divisors, strict=True)]
    return rates, rope.scaling.get("attention_factor") or factor


def _between(value: float, low: float, high: float) -> float:
    """Returns 0 up to `low`, 1 from `high` on, and rises evenly between them."""
    return min(max((value - low) / (high - low or 1e-3), 0), 1)


def _slowed(rope: RotaryEmbedding, shares: list[float]) -> list[float]:
    """A share of 1 divides a pair's rate by the factor, and a share of 0 keeps it."""
    factor = rope.scaling["factor"]
    return [rate * (1 - share + share / factor) for rate, share in zip(rope.plain_rates(), shares, strict=True)]


# With the keys that only this kind has.
_KINDS: dict[str, tuple[Callable[[RotaryEmbedding, int], Scaled], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ()),
    "dynamic": (_dynamic, ()),
    "llama3": (_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor")),
    "longrope": (_longrope, ("short_factor", "long_factor", "attention_factor")),
}
