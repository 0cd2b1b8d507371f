"""Explanations in Markdown, made from the rules and the options themselves."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import yaml

from msctx.config.schema.options import OPTIONS, Option, release_name
from msctx.config.tree import nested, thaw
from msctx.diagnostics import to_yaml
from msctx.dialects import DIALECTS
from msctx.rules import READING_CODES, RULES, TOPICS
from msctx.rules.rule import Rule

_EXAMPLE_JOBS = {
    "custom": "a network of your own",
    "dense": "an mcore model in semi-auto mode",
    "moe": "an mcore mixture of experts",
    "latent": "an mcore DeepSeek",
    "legacy": "a legacy Llama in semi-auto mode",
    "pynative": "a PyNative file",
}


def severity(code: str) -> str:
    return READING_CODES[code][0] if code in READING_CODES else RULES[code].severity


def summary(code: str) -> str:
    text = READING_CODES[code][1] if code in READING_CODES else RULES[code].explanation
    first_paragraph = text.split("\n\n")[0]
    return " ".join(first_paragraph.split())


def explanation(code: str) -> str:
    paragraphs = [f"### {code} ({severity(code)})"]
    if code in READING_CODES:
        paragraphs.append(READING_CODES[code][1])
    else:
        paragraphs.extend(_rule_paragraphs(RULES[code]))
    return "\n\n".join(paragraphs) + "\n"


def _rule_paragraphs(rule: Rule) -> Iterator[str]:
    if rule.explanation:
        yield rule.explanation
    if rule.dialects != DIALECTS:
        yield f"For these kinds of config: {', '.join(each.name for each in rule.dialects)}."
    ranks = f" on {rule.facts['ranks']} ranks" if "ranks" in rule.facts else ""
    fixed = {key: value for key, value in {**rule.bad, **rule.good}.items() if value is not None}
    good = _yaml(fixed) if fixed else "# remove the key\n"
    yield f"```yaml\n# bad, for {_EXAMPLE_JOBS[rule.example]}{ranks}\n{_yaml(rule.bad)}---\n# good\n{good}```"


def rule_reference() -> str:
    codes_under = {"Reading": list(READING_CODES)}
    for name, topic in TOPICS.items():
        codes_under[topic.title] = [code for code, rule in RULES.items() if rule.topic == name]
    parts = ["# Rules\n\nMade by `msctx explain --reference rules`; edit the rules, not this page.\n"]
    parts.append(_index(codes_under))
    for title, codes in codes_under.items():
        parts.append(f"## {title}\n")
        parts.extend(map(explanation, codes))
    return "\n".join(parts)


def _index(codes_under: Mapping[str, list[str]]) -> str:
    lines = ["| topic | rules |", "| --- | --- |"]
    for title, codes in codes_under.items():
        links = ", ".join(f"[{code}](#{code}-{severity(code)})" for code in codes)
        lines.append(f"| {title} | {links} |")
    return "\n".join(lines) + "\n"


def option_reference() -> str:
    lines = [
        "# Options\n\nMade by `msctx explain --reference options`; edit the table in `msctx/config/schema/options.py`."
    ]
    for section, options in groupby(OPTIONS.values(), key=lambda row: "." in row.key and row.key.split(".")[0]):
        lines += [f"\n## {section or 'Top level'}\n", "| key | meaning | values | default | set through |"]
        lines += ["| --- | --- | --- | --- | --- |", *map(_option_row, options)]
    return "\n".join(lines) + "\n"


def _option_row(option: Option) -> str:
    name = option.key.partition(".")[2] or option.key
    if option.inert:
        return f"| `{name}` | No effect: {option.inert} | | | |"
    default = "" if option.default is None else to_yaml(thaw(option.default))
    if option.file_default is not None:
        default = f"{to_yaml(thaw(option.file_default))} in a file" + (f", {default} in a dict" if default else "")
    via = f"`{option.via.partition(':')[0].lstrip('$')}`" if option.via else ""
    removed = f" (removed in {release_name(option.removed_in)})" if option.removed_in else ""
    return f"| `{name}` | {option.about}{removed} | {option.kind.expects} | {default} | {via} |"


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(thaw(nested(values)), sort_keys=False, default_flow_style=None, width=100)
