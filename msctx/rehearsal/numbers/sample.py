"""The tokens on which the two models are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from msctx.huggingface.tokens import SpecialTokens

LENGTH = 128

_MOST_REAL = 64
_MOST_SPECIAL = 24
_PACKED_ENDS = (40, 88, LENGTH)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    ends: tuple[int, ...]  # of the samples that are packed into the row
    compared: int  # the tokens after these are padding, which the job may hide

    @property
    def parts(self) -> list[list[int]]:
        return [self.tokens[start:end] for start, end in zip((0, *self.ends), self.ends, strict=False)]


def make_sample(
    real: Sequence[int], special: SpecialTokens, pad: int | None, vocab: int, *, is_packed: bool, seed: int
) -> Sample:
    """The job's own first tokens, then each special token, token 0 and the job's `pad`, among random tokens."""
    is_padding = pad is not None and special.is_only_padding(pad) and pad not in _without_padding(real, pad)
    padding = [pad] if pad is not None and is_padding and pad < vocab else []
    draw = Random(seed)

    def random_tokens(count: int) -> list[int]:
        drawn = (draw.randrange(vocab) for _ in range(count))
        return [(token + 1) % vocab if token in padding else token for token in drawn]

    with_a_role = sorted(special.ends | special.starts | special.pads | special.in_template)
    wanted = dict.fromkeys([0, *([] if pad is None else [pad]), *with_a_role, *special.texts])
    specials = [token for token in wanted if token in range(vocab) and token not in padding]
    tokens = random_tokens(min(seed, 1))
    tokens += [token for token in _without_padding(real, pad) if token in range(vocab)][:_MOST_REAL]
    for token in specials[:_MOST_SPECIAL]:
        tokens += [token, *random_tokens(1)]
    compared = LENGTH - len(padding)
    tokens += random_tokens(compared - len(tokens))
    return Sample(tokens + padding, _PACKED_ENDS if is_packed else (LENGTH,), compared)


def _without_padding(tokens: Sequence[int], pad: int | None) -> list[int]:
    kept = list(tokens)
    while kept and kept[-1] == pad:
        kept.pop()
    return kept
