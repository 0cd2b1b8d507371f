"""What the import contract cannot hold: who may know a key, and who a model's name."""

import ast
import re

import pytest

from msctx.models import FAMILIES
from msctx.schema.options import TOP_LEVEL_KEYS
from tests.support import ROOT

PACKAGE = ROOT / "msctx"
MAY_KNOW_KEYS = ("config", "schema", "dialects", "models", "rules/examples.py")
DOTTED_KEY = re.compile(rf"({'|'.join(TOP_LEVEL_KEYS)})\.(\w+\.)*\w*")
NOT_A_KEY = re.compile(
    r"msctx\.(cli|runtime|files|sharding\.randomness)\b.*|msctx\.rehearsal\.\w+|msctx\.|.*\.(json|yaml|safetensors|log)"
)
FILES = [path for path in PACKAGE.rglob("*.py") if not str(path.relative_to(PACKAGE)).startswith(MAY_KNOW_KEYS)]


def logic(path):
    """Every node but those of a rule's examples."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
    return list(ast.walk(tree))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_keys_and_family_names_stay_at_home(path):
    nodes = logic(path)
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    assert [text for text in texts if DOTTED_KEY.fullmatch(text) and not NOT_A_KEY.fullmatch(text)] == []
    assert [text for text in texts if text and text.lower() in FAMILIES] == []
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "msctx.rules.examples"]
    example_keys = {alias.name for node in imports for alias in node.names}
    assert [node.id for node in nodes if isinstance(node, ast.Name) and node.id in example_keys] == []


def test_rules_sizing_and_search_read_only_the_typed_job():
    paths = [path for package in ("rules", "sizing", "search") for path in (PACKAGE / package).glob("*.py")]
    readers = {path.name for path in paths for node in logic(path) if getattr(node, "attr", "") == "config"}
    assert readers == {"engine.py", "fixing.py"}  # for the reader's own problems, dotted keys, and the file's path
