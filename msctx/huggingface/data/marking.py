"""A sample as text, with what counts in the loss in [[double brackets]]."""

from collections.abc import Callable, Sequence
from itertools import groupby

_MOST_TOKENS_SHOWN = 48  # of each stretch that counts, or does not
_MOST_STRETCHES = 6

Decode = Callable[[list[int]], str]


def marked_sample(tokens: Sequence[int], is_learnt: Sequence[bool], decode: Decode) -> str:
    texts = []
    for is_counted, pairs in groupby(zip(tokens, is_learnt, strict=False), key=lambda pair: pair[1]):
        text = _shortened([token for token, _ in pairs], decode)
        texts.append(f"[[{text}]]" if is_counted else text)
    if len(texts) > _MOST_STRETCHES:
        texts = [*texts[:_MOST_STRETCHES], "..."]
    return " ".join(texts)


def _shortened(tokens: list[int], decode: Decode) -> str:
    if len(tokens) > 3 and len(set(tokens[1:])) == 1:  # padding
        repeats = len(tokens) if tokens[0] == tokens[1] else len(tokens) - 1
        return f"{decode(tokens[:2])} (x {repeats})"
    if len(tokens) <= _MOST_TOKENS_SHOWN:
        return decode(tokens)
    half = _MOST_TOKENS_SHOWN // 2
    return f"{decode(tokens[:half])} ... {decode(tokens[-half:])}"
