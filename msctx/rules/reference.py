"""Explanations in Markdown, made from the rules and the options themselves."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import yaml

from msctx.config.tree import nested, thaw
from msctx.diagnostics import spell
from msctx.dialects import DIALECTS
from msctx.rules import FAMILIES, READING_CODES, RULES
from msctx.rules.rule import Rule
from msctx.schema.options import OPTIONS, Option, release_name

_EXAMPLE_JOBS = {
    "custom": "a network of your own",
    "dense": "an mcore model in semi-auto mode",
    "moe": "an mcore mixture of experts",
    "latent": "an mcore DeepSeek",
    "legacy": "a legacy Llama in semi-auto mode",
    "pynative": "a PyNative file",
}


def severity(code: str) -> str:
    return READING_CODES[code][0] if code in READING_CODES else _rules_called(code)[0].severity


def summary(code: str) -> str:
    text = READING_CODES[code][1] if code in READING_CODES else _rules_called(code)[0].explanation
    return " ".join(text.split("\n\n")[0].split())


def explanation(code: str) -> str:
    if code in READING_CODES:
        return f"### {code} ({severity(code)})\n\n{READING_CODES[code][1]}\n"
    return "\n".join(map(_rule_explanation, _rules_called(code)))


def _rules_called(code: str) -> list[Rule]:
    return [rule for rule in RULES.values() if code in (rule.code, *rule.other_codes.values())]


def _rule_explanation(rule: Rule) -> str:
    names = ", ".join(each.name for each in rule.dialects)
    scope = "" if rule.dialects == DIALECTS else f" For these kinds of config: {names}."
    scope += "".join(f" In {each.name} configs its code is `{code}`." for each, code in rule.other_codes.items())
    ranks = f" on {rule.facts['ranks']} ranks" if "ranks" in rule.facts else ""
    mended = {key: value for key, value in {**rule.bad, **rule.good}.items() if value is not None}
    good = _yaml(mended) if mended else "# remove the key\n"
    examples = f"```yaml\n# bad, for {_EXAMPLE_JOBS[rule.example]}{ranks}\n{_yaml(rule.bad)}---\n# good\n{good}```"
    return (
        "\n\n".join(filter(None, (f"### {rule.code} ({rule.severity})", rule.explanation, scope.strip(), examples)))
        + "\n"
    )


def rule_reference() -> str:
    parts = [
        "# Rules\n\nMade by `msctx explain --reference rules`; edit the rules, not this page.\n",
        "## Reading\n",
    ]
    parts += map(explanation, READING_CODES)
    for family in FAMILIES:
        parts += [
            f"## {family.capitalize()}\n",
            *(explanation(c) for c, r in RULES.items() if r.family == family),
        ]
    return "\n".join(parts)


def option_reference() -> str:
    lines = ["# Options\n\nMade by `msctx explain --reference options`; edit the table in `msctx/schema/options.py`."]
    for section, options in groupby(OPTIONS.values(), key=lambda row: "." in row.key and row.key.split(".")[0]):
        lines += [f"\n## {section or 'Top level'}\n", "| key | meaning | values | default | set through |"]
        lines += ["| --- | --- | --- | --- | --- |", *map(_option_row, options)]
    return "\n".join(lines) + "\n"


def _option_row(option: Option) -> str:
    name = option.key.partition(".")[2] or option.key
    if option.inert:
        return f"| `{name}` | No effect: {option.inert} | | | |"
    default = "" if option.default is None else spell(thaw(option.default))
    if option.file_default is not None:
        default = f"{spell(thaw(option.file_default))} in a file" + (f", {default} in a dict" if default else "")
    via = f"`{option.via.partition(':')[0].lstrip('$')}`" if option.via else ""
    removed = f" (removed in {release_name(option.removed_in)})" if option.removed_in else ""
    return f"| `{name}` | {option.about}{removed} | {option.kind.expects} | {default} | {via} |"


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(thaw(nested(values)), sort_keys=False, default_flow_style=None, width=100)
