"""A policy: which cells get which styles."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from msctx.config.schema.sharding import (
    COMPUTE_DTYPES,
    DEGREES,
    POLICY_ARGUMENTS,
    SHIPPED_POLICIES,
    SHIPPED_POLICY,
    STATE_MODES,
    ComputeDtype,
    StateMode,
)
from msctx.diagnostics import MsctxError, nearest
from msctx.sharding.styles.style import STYLES, Style

Target = str | type


class PolicyError(MsctxError, ValueError):
    """The policy does not suit the network or the job. Nothing has been changed, unless `verify` found it."""


@dataclass(frozen=True)
class Selector:
    """A path pattern, a class, or a class's name; below `prefix` where one is given."""

    target: Target
    prefix: str = ""
    is_optional: bool = False
    beside: tuple[Target, ...] = ()  # the other classes of its list, of which one is enough

    def __str__(self) -> str:
        name = self.target if isinstance(self.target, str) else self.target.__name__
        return f"{self.prefix}.{name}".strip(".")

    def may_match_nothing(self, cells: Mapping[str, Any]) -> bool:
        return self.is_optional or any(replace(self, target=other).select(cells) for other in self.beside)

    def select(self, cells: Mapping[str, Any]) -> list[str]:
        """The paths of the matching cells. `*` stands for one level, and `**` for any number."""
        if isinstance(self.target, str):
            pattern = _levels(self.prefix) + _levels(self.target)
            if paths := [path for path in cells if _matches(pattern, _levels(path))]:
                return paths
        inside = [*_levels(self.prefix), "**"]
        return [
            path
            for path, cell in cells.items()
            if any(self.target in (kind, kind.__name__) for kind in type(cell).__mro__)
            and _matches(inside, _levels(path))
        ]


class Policy:
    """Maps cell paths or classes to styles, and says what is recomputed, staged and sharded.

    A style is a name, a Style, a mapping such as `{"style": "column", "split_output": False}`, or a list of them.
    `stages` names the list of layers that is dealt out to the pipeline's stages, evenly or by `offset`.
    `state` is no_shard, zero2, zero3 or model, and `units` names the cells whose weights are gathered together.
    With `compute_dtype`, layers compute in that type while their weights stay as they are.
    `model_parallel` and `context_parallel` give this network a layout of its own. If that has fewer ranks than the
    job's, they share out each batch, unless `split_batch` is false.
    """

    def __init__(
        self,
        styles: Mapping[Any, Any] | None = None,
        *,
        recompute: Target | Iterable[Target] = (),
        stages: str | None = None,
        offset: int | Iterable[int] | None = None,
        state: StateMode | None = None,
        units: Target | Iterable[Target] = (),
        compute_dtype: ComputeDtype | None = None,
        model_parallel: int | None = None,
        context_parallel: int | None = None,
        split_batch: bool | None = None,
    ) -> None:
        if compute_dtype not in (None, *COMPUTE_DTYPES):
            raise PolicyError(f"compute_dtype is {compute_dtype!r}; expected one of {', '.join(COMPUTE_DTYPES)}")
        for name, degree in zip(DEGREES, (model_parallel, context_parallel), strict=True):
            if degree is not None and (type(degree) is not int or degree < 1):
                raise PolicyError(f"{name} is {degree!r}; expected a whole number of at least 1")
        if state not in (None, *STATE_MODES):
            raise PolicyError(f"state is {state!r}; expected one of {', '.join(STATE_MODES)}")
        self.styles = [
            (selector, _style(each, selector.target))
            for targets, style in (styles or {}).items()
            for selector in _selectors(targets)
            for each in (style if isinstance(style, list | tuple) else [style])
        ]
        self.recompute = _selectors(recompute)
        self.units = _selectors(units)
        self.stages = None if stages is None else _selector(stages)
        self.offset = offset if offset is None or isinstance(offset, int) else list(offset)
        self.state = state
        self.compute_dtype = compute_dtype
        self.model_parallel = model_parallel
        self.context_parallel = context_parallel
        self.split_batch = split_batch
        self.network: str | None = None  # its name under `msctx.sharding.networks`

    @property
    def shards_state(self) -> bool:
        return self.state not in (None, "no_shard")

    @classmethod
    def from_mapping(cls, section: Mapping[str, Any]) -> "Policy":
        """Reads `msctx.sharding`. A key that is none of the arguments above is a path or a class's name."""
        styles: dict[Target, Any] = {
            key: value for key, value in section.items() if key not in (*POLICY_ARGUMENTS, SHIPPED_POLICY, "networks")
        }
        options = {name: section[name] for name in POLICY_ARGUMENTS[1:] if section.get(name) is not None}
        policy = cls({**styles, **section.get("styles", {})}, **options)
        return policy | cls.shipped(section[SHIPPED_POLICY]) if SHIPPED_POLICY in section else policy

    @classmethod
    def shipped(cls, name: str) -> "Policy":
        """Returns one of the tested policies for models that carry no plan of their own."""
        if not isinstance(name, str) or name not in SHIPPED_POLICIES:
            raise PolicyError(f"no shipped policy is called {name!r}; they are {', '.join(SHIPPED_POLICIES)}")
        required, optional = SHIPPED_POLICIES[name]
        policy = cls({**required, **optional})
        policy.styles = [(replace(each, is_optional=each.target in optional), style) for each, style in policy.styles]
        return policy

    def under(self, *prefixes: str) -> "Policy":
        """The same rules, for the cells below each of these paths."""

        def moved(selector: Selector) -> list[Selector]:
            return [replace(selector, prefix=f"{prefix}.{selector.prefix}".strip(".")) for prefix in prefixes]

        if self.stages and len(prefixes) != 1:
            raise PolicyError("a policy with `stages` names one list of layers, so it takes one prefix")
        policy = copy(self)
        policy.styles = [(new, style) for selector, style in self.styles for new in moved(selector)]
        policy.recompute = [new for selector in self.recompute for new in moved(selector)]
        policy.units = [new for selector in self.units for new in moved(selector)]
        policy.stages = self.stages and moved(self.stages)[0]
        return policy

    def __or__(self, other: "Policy") -> "Policy":
        """The rules of both."""
        policy = copy(self)
        for name in ("styles", "recompute", "units"):
            setattr(policy, name, getattr(self, name) + getattr(other, name))
        for name in ("stages", "offset", "state", "compute_dtype", "split_batch", *DEGREES):
            mine = getattr(self, name)
            theirs = getattr(other, name)
            if None not in (mine, theirs) and mine != theirs:
                raise PolicyError(f"the policies disagree on `{name}`: {mine} and {theirs}; keep one")
            setattr(policy, name, theirs if mine is None else mine)
        policy.network = self.network or other.network
        return policy


def _style(style: Any, target: Target) -> Style:
    if isinstance(style, Style):
        return style
    options = dict(style) if isinstance(style, Mapping) else {"style": style}
    name = str(options.pop("style", ""))
    if name not in STYLES:
        near = nearest(name, STYLES)
        hint = f"did you mean {near}?" if near else f"the styles are {', '.join(STYLES)}"
        raise PolicyError(f"{Selector(target)}: there is no style {name!r}; {hint}")
    try:
        return STYLES[name](**options)
    except TypeError as error:
        raise PolicyError(f"{Selector(target)}: {name}: {str(error).partition('() ')[2]}") from error


def _selector(target: object) -> Selector:
    if not isinstance(target, str | type):
        raise PolicyError(f"{target!r} names no cells; give a path or a class")
    return Selector(target)


def _selectors(targets: object) -> list[Selector]:
    selectors = [_selector(target) for target in (targets if isinstance(targets, list | tuple | set) else [targets])]
    classes = tuple(each.target for each in selectors if _is_class(each.target))
    return [replace(each, beside=classes) if _is_class(each.target) else each for each in selectors]


def _is_class(target: Target) -> bool:
    return not isinstance(target, str) or (target.isidentifier() and target.lstrip("_")[:1].isupper())


def _levels(path: str) -> list[str]:
    return [level for level in re.split(r"[.\[\]]", path) if level]


def _matches(pattern: list[str], path: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(pattern[1:], path[skipped:]) for skipped in range(len(path) + 1))
    if not pattern or not path:
        return not pattern and not path
    return fnmatchcase(path[0], pattern[0]) and _matches(pattern[1:], path[1:])
