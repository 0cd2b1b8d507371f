"""The manual's commands and code, run as a reader would run them."""

import re
import runpy
import shlex
import shutil
from importlib.util import find_spec
from itertools import dropwhile

import click
import pytest

from msctx import check
from msctx.cli import main
from msctx.rules import reference
from msctx.run.explain import REFERENCES
from tests.authoring.folders import smollm2
from tests.host.hosts import A2, write_host
from tests.support import ROOT, free_port, msctx, output_of, python, run, write_yaml

GENERATED = {"rules.md": reference.rule_reference, "options.md": reference.option_reference}
GENERATED |= {"failures.md": REFERENCES["failures"]}
GENERATED |= runpy.run_path(str(ROOT / "scripts/make_reference.py"))["PAGES"]
PAGES = [page for page in (*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/*/*.md"))) if page.name not in GENERATED]
CHINESE = [page for page in PAGES if page.name.endswith(".zh.md")]
TUTORIALS = [page for page in PAGES if page.name.startswith("tutorial") and page not in CHINESE]


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def blocks(language):
    """A tutorial's steps depend on each other, so they run in a test of their own."""
    pages = [page for page in PAGES if page not in CHINESE and (page not in TUTORIALS or language == "sh")]
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in pages
        for number, text in enumerate(blocks_of(page, language))
    ]


@pytest.fixture
def checkout(tmp_path):
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    write_host(tmp_path / "atlas-800", A2)
    return tmp_path


@pytest.mark.parametrize("block", blocks("console"))
def test_commands_print_what_the_manual_shows(block, checkout):
    follow(block, checkout)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_can_be_followed(page, checkout):
    if "mindformers" in page.name:
        if not find_spec("mindformers"):
            pytest.skip("no MindFormers")
        (checkout / "model").symlink_to(smollm2())
    for script in blocks_of(page, "python"):
        (checkout / script.splitlines()[0].removeprefix("# ")).write_text(script)
    for block in blocks_of(page, "console"):
        follow(block, checkout)


@pytest.mark.parametrize("page", CHINESE, ids=lambda page: page.stem)
def test_a_chinese_page_has_the_english_ones_commands(page):
    def commands(page):
        return [re.sub(r" +#.*", "", block) for block in blocks_of(page, r"\w+")]

    assert commands(page) == commands(page.with_name(page.name.replace(".zh", ""))) != []


def follow(block, checkout):
    for session in block.split("$ msctx ")[1:]:
        command, *shown = session.splitlines()
        words = shlex.split(command)
        result = msctx(*words[:1], *(["--output", "logs"] if words[0] == "rehearse" else []), *words[1:], cwd=checkout)
        assert result.returncode == any(line.startswith(("error", "cause", "it ended after")) for line in shown), (
            output_of(result)
        )
        printed = (result.stdout + result.stderr).splitlines()
        assert [line for line in shown if line not in printed] == [], output_of(result)


def test_each_way_to_start_the_readmes_script_works(tmp_path):
    readme = ROOT / "README.md"
    (tmp_path / "job.yaml").write_text(blocks_of(readme, "yaml")[0])
    (tmp_path / "train.py").write_text(blocks_of(readme, "python")[0])
    check, launch, msrun, plain = (shlex.split(line, comments=True) for line in blocks_of(readme, "sh")[1].splitlines())
    assert "no mistakes found" in run(*check, cwd=tmp_path).stdout
    assert "rank 0 of 2" in output_of(run(*launch, cwd=tmp_path))
    run(msrun[0], "--join=True", f"--master_port={free_port()}", *msrun[1:], cwd=tmp_path)
    assert "rank 1 of 2" in (tmp_path / "worker_1.log").read_text()
    (tmp_path / "job.yaml").write_text(blocks_of(readme, "yaml")[0].replace("parallel: true", "parallel: false"))
    assert "rank 0 of 1" in run(*plain, cwd=tmp_path).stdout


@pytest.mark.parametrize("block", [each for each in blocks("python") if not each.id.startswith("README")])
def test_code_runs(block, checkout):
    config = write_yaml(checkout / "job.yaml", {"context": {"device_target": "CPU", "mode": 1}})
    result = python("-c", block, env={"MSCTX_CONFIG": str(config)}, cwd=checkout)
    assert result.returncode == 0, output_of(result)


@pytest.mark.parametrize("block", blocks("yaml"))
def test_configs_pass(block, checkout):
    (checkout / "configs/job.yaml").write_text(block)
    assert [each for each in check(checkout / "configs/job.yaml").diagnostics if each.severity != "note"] == []


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_too_long_to_run_exist_and_parse(block, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    (checkout / "my_model").mkdir()
    for line in block.splitlines():
        program, *words = dropwhile(lambda word: "=" in word, shlex.split(line.partition(" > ")[0], comments=True))
        if program == "msctx":
            main.get_command(click.Context(main), words[0]).make_context(words[0], words[1:])
        else:
            assert program in ("pip", "python", "msrun", "hf") or (ROOT / program).is_file()


@pytest.mark.parametrize("name", GENERATED)
def test_generated_pages_are_current(name):
    assert (ROOT / "docs/reference" / name).read_text() == GENERATED[name]()


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "docs/reference/json.md", ROOT / "docs/reference/rules.md"):
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text())
            assert not heading or heading in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ], (page, heading)
