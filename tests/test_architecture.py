"""What the import contract cannot hold: who may know a key, and who a model's name."""

import ast
import re
from importlib.util import find_spec

import pytest

from msctx.config.schema.options import TOP_LEVEL_KEYS
from msctx.job.families import FAMILIES
from tests.support import ROOT, python

PACKAGE = ROOT / "msctx"
MAY_KNOW_KEYS = (
    "config",
    "dialects",
    "authoring/starter",
    "authoring/migration",
    "authoring/facts.py",
    "authoring/stand_ins.py",
    "authoring/search/probe_config.py",
    "export/choice.py",
    "huggingface/architecture.py",
    "huggingface/config_json.py",
    "huggingface/layouts.py",
    "huggingface/names.py",
    "job/families.py",
    "rehearsal/numbers/on_cpu.py",
    "rehearsal/parts.py",
    "rules/topics/examples.py",
    "runtime/rehearsed.py",
)
DOTTED_KEY = re.compile(rf"({'|'.join(TOP_LEVEL_KEYS)})\.(\w+\.)*\w*")
NOT_A_KEY = re.compile(
    r"msctx\.(api|cli|export|rehearsal|runtime|system|sharding\.randomness)\b.*|msctx\.|.*\.(json|yaml|safetensors|log|py)"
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
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "msctx.rules.topics.examples"
    ]
    example_keys = {alias.name for node in imports for alias in node.names}
    assert [node.id for node in nodes if isinstance(node, ast.Name) and node.id in example_keys] == []


@pytest.mark.skipif(not find_spec("mypy"), reason="no mypy")
def test_mypy_catches_a_misspelt_field_and_a_wrong_type(tmp_path):
    rule = "from msctx.job import Job\ndef rule(job: Job) -> None:\n    job.batch.sise\n    job.batch.size.value + ''\n"
    (tmp_path / "rule.py").write_text(rule)
    errors = python("-m", "mypy", tmp_path / "rule.py", cwd=ROOT).stdout
    assert re.findall(r"rule.py:(\d).*\[(.*)\]", errors) == [("3", "attr-defined"), ("4", "operator")]


@pytest.mark.parametrize("folder", ["scripts", "benchmarks", "examples"])
def test_programs_that_no_test_runs_import_modules_that_exist(folder):
    nodes = [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    ours = [ROOT / name.replace(".", "/") for name in modules if name.startswith(("msctx", "tests"))]
    assert [path for path in ours if not path.is_dir() and not path.with_suffix(".py").exists()] == []


@pytest.mark.skipif(not find_spec("mypy"), reason="no mypy")
def test_mypy_catches_a_users_misspelt_name_and_state(tmp_path):
    lines = ["import msctx", "print(msctx.__version__)", "msctx.bild_context()", "msctx.Policy(state='zero33')"]
    (tmp_path / "train.py").write_text("\n".join(lines))
    errors = python("-m", "mypy", tmp_path / "train.py", cwd=ROOT).stdout
    assert [f"train.py:{line}: error" in errors for line in (2, 3, 4)] == [False, True, True]
