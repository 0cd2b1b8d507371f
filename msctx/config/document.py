"""One YAML or JSON text, read within limits, with the place of every value."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from msctx.config.tree import Tree, entries, join
from msctx.diagnostics import ConfigError, Diagnostic, Origin, Severity, to_yaml
from msctx.system.decoding import Decoded, decode

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 50_000  # counted after aliases are expanded; the largest real config has under 1,000

Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TYPING_SLIPS = {
    r"(```)": ("this is a Markdown fence, pasted with the config", "delete it"),
    r" *(\t)\s*[^\s#]": ("a tab indents this line", "indent with spaces"),
    r" *(?:- )?[\w.-]+ *(\uff1a)": ("a full-width colon (\uff1a) follows this key", "type an ASCII colon"),
    r" *(?:[\w.-]+:)?([\xa0\u3000])": ("this is a non-breaking or full-width space", "type a plain space"),
}


@dataclass
class Document:
    tree: Tree = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    problems: list[Diagnostic] = field(default_factory=list)
    bases: list[Path] = field(default_factory=list)  # every file that it is built on
    inherited: Tree = field(default_factory=dict)  # what those files set


def read_file(path: Path, limit: int = MAX_BYTES) -> Decoded:
    origin = Origin("file", str(path))
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        message = f"cannot read {path}: {getattr(error, 'strerror', error)}"
        raise refusal("unreadable-file", message, "name a YAML or JSON file", origin) from error
    if len(data) > limit:
        raise refusal("too-large", f"the file is over {limit:,} bytes", "is this a config?", origin)
    if (decoded := decode(data)) is None:
        raise refusal("unreadable-file", "the file is not text", "save it as UTF-8", origin)
    return decoded


def read_document(path: Path, *, strict_json: bool = False) -> Document:
    """`strict_json` is for a file that others read with JSON's parser, which takes no comma at an end."""
    file = read_file(path)
    document = parse_document(file.text, str(path), strict_json=strict_json)
    guessed = [key for key, value in entries(document.tree) if not f"{key}{value}".isascii()]
    if guessed and not file.encoding.startswith("utf"):
        message = f"the file is not UTF-8, so `{guessed[0]}` was read as {file.encoding}, which is a guess"
        origin = document.origins.get(guessed[0], Origin("file", str(path)))
        document.problems.append(
            Diagnostic("guessed-encoding", "warning", guessed[0], message, "save it as UTF-8", origin)
        )
    return document


def parse_document(text: str, path: str, *, strict_json: bool = False) -> Document:
    reader = _TreeBuilder(text, path)
    tree = _read_json(text, reader, strict_json) if reader.is_json else reader.read()
    if tree is None:
        raise reader.refusal("empty-file", "the file is empty", "add a `context:` section", 0, 0)
    if not isinstance(tree, dict):
        message = f"the file holds one {type(tree).__name__}, not keys and values"
        raise reader.refusal("syntax", message, "write `key: value`, with a space after the colon", 0, 0)
    return Document(tree, reader.origins, reader.problems)


def _read_json(text: str, reader: "_TreeBuilder", strict: bool) -> Any:
    """JSON's own parser gives the values. YAML's gives their places, or says what is wrong."""
    try:
        tree = json.loads(text)
    except (ValueError, RecursionError) as error:
        if strict and isinstance(error, json.JSONDecodeError):
            help = "check the commas, quotes and brackets here"
            raise reader.refusal("syntax", error.msg, help, error.lineno - 1, error.colno - 1) from error
        return reader.read()
    try:
        reader.read()
    except ConfigError as error:
        if error.diagnostics[0].code != "syntax":
            raise
    return tree


def as_yaml(json_text: str) -> str:
    """Stand-ins of the same length for what JSON may hold and YAML may not: tabs, some controls, escaped emoji."""
    text = re.sub(r"(?<!\\)\\(?=u[dD][89a-fA-F])", "/", json_text.replace("\t", " "))
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: chr(0xF0000 + ord(match[0])), text)


def parse_value(text: str) -> Any:
    """Reads one YAML value, as typed after `--set KEY=`. Only here is `1e-5` a number, as whoever types it expects."""
    if re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}", text):
        return float(text)
    return _TreeBuilder(text, "--set").read()


def refusal(code: str, message: str, help: str, origin: Origin, key: str = "") -> ConfigError:
    return ConfigError([Diagnostic(code, "error", key, message, help, origin)])


class _TreeBuilder:
    def __init__(self, text: str, path: str) -> None:
        self.is_json = path.lower().endswith(".json")
        self.text = as_yaml(text) if self.is_json else text
        self.lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", self.text)
        self.path = path
        self.origins: dict[str, Origin] = {}
        self.problems: list[Diagnostic] = []
        self.constructor = yaml.constructor.SafeConstructor()

    def read(self) -> Any:
        try:
            self._scan()
            root = yaml.compose(self.text, Loader)
            return None if root is None else self._value(root, "")
        except yaml.MarkedYAMLError as error:
            marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
            self._refuse_slips(max(marks[-1].line - 1, 0), marks[-1].line)
            self._refuse_slips(marks[0].line, marks[0].line)
            message = ", ".join(filter(None, (error.context, error.problem)))
            code = "too-large" if "nesting depth" in message else "syntax"  # libyaml looks ahead of our own count
            help = "check the indentation, quotes and brackets here and just above"
            raise self.refusal(code, message, help, marks[-1].line, marks[-1].column) from error
        except (yaml.YAMLError, UnicodeError) as error:
            line = next((n for n, text in enumerate(self.lines) if not text.expandtabs().isprintable()), 0)
            raise self.refusal("syntax", "this line has a control character", "delete it", line, 0) from error

    def origin(self, line: int, column: int) -> Origin:
        line = min(line, len(self.lines) - 1)
        return Origin("file", self.path, line + 1, column + 1, self.lines[line])

    def refusal(self, code: str, message: str, help: str, line: int, column: int) -> ConfigError:
        return refusal(code, message, help, self.origin(line, column))

    def _refuse_slips(self, first_line: int, last_line: int) -> None:
        for number, text in enumerate(self.lines[first_line : last_line + 1], first_line):
            for pattern, (message, help) in _TYPING_SLIPS.items():
                if slip := re.match(pattern, text, re.ASCII):
                    raise self.refusal("syntax", message, help, number, slip.start(1))

    def _scan(self) -> None:
        """Measure the text as if its aliases were expanded, before anything is built from it."""
        values = 0
        unfinished: list[list[Any]] = []  # of each open collection: its anchor, first value and height
        sizes: dict[str, tuple[int, int]] = {}  # of each anchor: its values and height
        for event in yaml.parse(self.text, Loader):
            at: Any = event.start_mark
            size = 1
            height = 0
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append([event.anchor, values, 0])
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, first, height = unfinished.pop()
                size = 0
                height = height + 1
                sizes[anchor] = (values - first, height)
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == anchor for anchor, *_ in unfinished):
                    message = f"the alias *{event.anchor} contains itself"
                    raise self.refusal("cycle", message, "remove the alias", at.line, at.column)
                size, height = sizes.get(str(event.anchor), (1, 0))
            elif isinstance(event, yaml.ScalarEvent) and not event.style and not event.value.isascii():
                self._refuse_slips(at.line, event.end_mark.line if event.end_mark else at.line)
            values += size
            if unfinished:
                unfinished[-1][2] = max(unfinished[-1][2], height)
            if limit := exceeded_limit(values, len(unfinished) + height):
                raise self.refusal("too-large", limit, "remove nested aliases or lists", at.line, at.column)

    def _value(self, node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.MappingNode) and node.tag.endswith(":map"):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode) and node.tag.endswith(":seq"):
            return [self._value(item, join(key, index)) for index, item in enumerate(node.value)]
        at = node.start_mark
        try:
            if not isinstance(node, yaml.ScalarNode):
                raise ValueError(node.tag)
            if self.is_json and not node.style:
                return json.loads(node.value)  # YAML would take 1e-5 for text
            value = self.constructor.construct_object(node)
            str(value)  # Python cannot print an integer of thousands of digits
            return value
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
            message = f"cannot read this value as {node.tag.rpartition(':')[2]}"
            raise self.refusal("syntax", message, "remove its tag, or quote it", at.line, at.column) from error

    def _mapping(self, node: yaml.MappingNode, section: str) -> Tree:
        inherited: Tree = {}
        own: Tree = {}
        first_lines: dict[Any, int] = {}
        for name_node, value_node in sorted(node.value, key=lambda pair: not _is_merge(pair[0])):
            at = name_node.start_mark
            if _is_merge(name_node):
                bases = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if not all(isinstance(base, yaml.MappingNode) for base in bases):
                    raise self.refusal("syntax", "`<<` takes a mapping", "write `<<: *name`", at.line, at.column)
                for base in reversed(bases):
                    inherited |= self._mapping(base, section)
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.refusal("syntax", "a key must be a name", "quote it", at.line, at.column)
            name = self._value(name_node, section)
            key = join(section, name)
            value = self._value(value_node, key)
            # An alias's node lies at its anchor, and a block's on later lines: point at the key then.
            beside = value_node.start_mark.line == at.line and value_node.start_mark.column > at.column
            self.origins[key] = self.origin(at.line, (value_node.start_mark if beside else at).column)
            if name in own:
                self._report_duplicate(key, first_lines[name], own[name], value)
            own[name] = value
            first_lines[name] = at.line + 1
        return inherited | own

    def _report_duplicate(self, key: str, first_line: int, first: Any, second: Any) -> None:
        severity: Severity = "warning" if first == second else "error"
        message = f"duplicate key `{key}`: line {first_line} sets it too"
        label = "" if first == second else f"this would silently replace {to_yaml(first)[:60]}"
        duplicate = Diagnostic("duplicate-key", severity, key, message, "keep one", self.origins[key], label)
        self.problems.append(duplicate)


def exceeded_limit(values: int, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return f"the config is nested more than {MAX_DEPTH} deep"
    return f"the config expands to more than {MAX_VALUES:,} values" if values > MAX_VALUES else None


def _is_merge(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:merge")
