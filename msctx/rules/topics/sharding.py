"""The policies under `msctx.sharding`, as far as they can be judged without the network."""

from collections.abc import Mapping
from typing import Any

from msctx.config.schema.sharding import (
    COMPUTE_DTYPES,
    DEGREES,
    POLICY_ARGUMENTS,
    SHIPPED_POLICIES,
    SHIPPED_POLICY,
    STATE_MODES,
    STYLE_OPTIONS,
)
from msctx.diagnostics import nearest, to_yaml
from msctx.dialects import Custom
from msctx.job import Job
from msctx.job.setting import Setting
from msctx.rules.rule import Finding, Findings, rule

_CHOICES: dict[str, tuple[object, ...]] = {
    "state": STATE_MODES,
    "compute_dtype": COMPUTE_DTYPES,
    "split_batch": (True, False),
    SHIPPED_POLICY: tuple(SHIPPED_POLICIES),
}
_SETTINGS = (*POLICY_ARGUMENTS, SHIPPED_POLICY)


@rule("error", bad={"msctx.sharding.state": "zero9"}, good={"msctx.sharding.state": "zero3"}, after_setup=True)
def sharding_policy(job: Job) -> Findings:
    """`ctx.shard` would refuse or ignore this part of a policy.

    A style that is not built in is a warning, since the script may register it. A misspelt one is an error.
    """
    section = job.own.sharding.value or {}
    key = job.own.sharding.key
    yield from _policy_findings({name: value for name, value in section.items() if name != "networks"}, key, job)
    networks = section.get("networks") or {}
    if not isinstance(networks, Mapping):
        yield _not_a_section(job, f"{key}.networks", networks)
        return
    for name, policy in networks.items():
        place = f"{key}.networks.{name}"
        if isinstance(policy, Mapping):
            yield from _policy_findings(policy, place, job)
        else:
            yield _not_a_section(job, place, policy)


@rule("warning", bad={"seed": -1}, good={"seed": 42}, example="custom", dialects=(Custom,))
def unusable_seed(job: Job) -> Findings:
    """`build_context` seeds MindSpore, NumPy and Python with `seed`, but only with a whole number that they take."""
    if job.task.seed.given and not job.task.has_usable_seed:
        message = f"the seed {to_yaml(job.task.seed.value)[:60]} is not applied"
        yield Finding(job.task.seed, message, advice="write a whole number from 0 to 4294967295")


def _policy_findings(policy: Mapping[Any, Any], key: str, job: Job) -> Findings:
    for name, choices in _CHOICES.items():
        if (value := policy.get(name)) not in (None, *choices):
            advice = f"use one of {', '.join(map(to_yaml, choices))}"
            yield Finding(_at(job, f"{key}.{name}"), f"there is no {name} {to_yaml(value)}", advice=advice)
    if given := [name for name in DEGREES if name in policy]:
        try:
            job.network_mesh(*(policy.get(name) for name in DEGREES))
        except ValueError as error:
            message, _, advice = str(error).partition("; ")
            yield Finding(_at(job, f"{key}.{given[0]}"), message, advice=advice)
    styles = policy.get("styles") or {}
    if not isinstance(styles, Mapping):
        yield _not_a_section(job, f"{key}.styles", styles)
        return
    places = {f"{key}.{name}": style for name, style in policy.items() if name not in _SETTINGS}
    places |= {f"{key}.styles.{name}": style for name, style in styles.items()}
    for place, style in places.items():
        stacked = style if isinstance(style, tuple) else [style]
        for each in stacked:
            yield from _style_findings(job, each, place)


def _style_findings(job: Job, style: Any, key: str) -> Findings:
    options = dict(style) if isinstance(style, Mapping) else {"style": style}
    name = options.pop("style", None)
    if not isinstance(name, str | Mapping | tuple | int | float | None):
        return  # a Style, in a config made in Python
    if isinstance(name, str) and name in STYLE_OPTIONS:
        for option in options:
            if option in STYLE_OPTIONS[name]:
                continue
            advice = f"its options are: {', '.join(STYLE_OPTIONS[name]) or 'none'}"
            yield Finding(
                _at(job, f"{key}.{option}"), f"the style {name} has no option {to_yaml(option)}", advice=advice
            )
        return
    near_style = nearest(str(name), STYLE_OPTIONS, cutoff=0.75)
    near_key = nearest(key.rpartition(".")[2], (*_SETTINGS, "networks"), cutoff=0.75)
    if near := near_style or near_key:
        advice = f"did you mean `{near}`?"
    else:
        advice = f"a key is one of {', '.join(_SETTINGS)}, or names cells for one of {', '.join(STYLE_OPTIONS)}"
    confirmed = bool(near) or not isinstance(name, str)
    message = f"`{key}` is no setting, and {to_yaml(style)[:60]} is no style"
    yield Finding(_at(job, key), message, advice=advice, confirmed=confirmed)


def _not_a_section(job: Job, key: str, value: object) -> Finding:
    message = f"`{key}` is {to_yaml(value)[:60]}, not a section"
    return Finding(_at(job, key), message, advice="write `key: value` lines under it")


def _at(job: Job, key: str) -> Setting[object]:
    """A pattern of cells may hold dots, so its key is not looked up: only its place matters."""
    return Setting(key, "given", None, job.config.origin(key))
