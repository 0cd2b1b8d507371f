"""Each function of the API gives its command's JSON, in silence."""

import dataclasses
import inspect
import json

import pytest
from click.testing import CliRunner

from msctx import MsctxError, api
from msctx.cli import main
from tests.support import ROOT

EIGHT, MODEL = str(ROOT / "configs/ascend_8.yaml"), str(ROOT / "examples/tutorial/model")
SCRIPT, LOGS = str(ROOT / "examples/mlp.py"), str(ROOT / "examples/tutorial/failed_job")
HOSTS = {"nodes": 2, "node_rank": 1, "master_addr": "192.0.2.1", "log_dir": "logs", "dry_run": True}
CALLS = [
    ("check", [EIGHT], {"world_size": 16}),
    ("show", [EIGHT], {"rank": 3}),
    ("estimate", [EIGHT], {"world_size": 8}),
    ("estimate", [MODEL], {"task": "predict", "world_size": 2}),
    ("search", [EIGHT], {"world_size": 16, "global_batch": 64}),
    ("init", [MODEL], {"task": "lora", "world_size": 8, "output": "job.yaml", "force": True}),
    ("topo", [], {"ranks": 1}),
    ("doctor", [], {}),
    ("diagnose", [LOGS], {}),
    ("launch", [EIGHT], HOSTS | {"script": [SCRIPT]}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), CALLS)
def test_a_result_is_its_commands_json(name, arguments, options, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    result = getattr(api, name)(*arguments, **options)
    assert capfd.readouterr() == ("", "")
    assert type(result) is getattr(api, f"{name.capitalize()}Result")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.changed = True
    flags = [
        f"--{key.replace('_', '-')}" + f"={value}" * (value is not True)
        for key, value in options.items()
        if key != "script"
    ]
    printed = CliRunner().invoke(
        main, [name, *arguments, *flags, "--format=json", *(["--", SCRIPT] * ("script" in options))]
    )
    assert result.to_dict() == json.loads(printed.stdout)


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.check(EIGHT, world_size=0),
        lambda: api.check(EIGHT, mindformers="0.1"),
        lambda: api.check([]),
        lambda: api.estimate("absent.yaml"),
        lambda: api.estimate({"use_legacy": False, "pretrained_model_dir": "absent"}),
        lambda: api.estimate(EIGHT, world_size="8"),
        lambda: api.estimate(EIGHT, device="H100"),
        lambda: api.estimate(EIGHT, overrides={"parallel_config.data_parallel": "many"}),
        lambda: api.search(EIGHT, pin={"colour": 1}),
        lambda: api.search(EIGHT, top=-1),
        lambda: api.show(EIGHT, rank=8),
        lambda: api.show(),
        lambda: api.init("absent", task="lora", world_size=8, output="never.yaml"),
        lambda: api.init(MODEL, task="distil", world_size=8, output="never.yaml"),
        lambda: api.rehearse(EIGHT, quick=True, memory=True),
        lambda: api.launch(EIGHT, script=[]),
        lambda: api.diagnose(["absent"]),
        lambda: api.topo(sysroot="absent"),
        lambda: api.explain("no-such-rule"),
        lambda: api.rehearse(EIGHT, output=f"{EIGHT}/logs"),
    ],
)
def test_bad_input_raises_only_our_error(call):
    with pytest.raises(MsctxError):
        call()


def test_warnings_go_to_the_callback():
    messages = []
    api.estimate(EIGHT, overrides={"parallel_config.micro_batch_num": 1}, progress=messages.append)
    assert [(each.kind, each.diagnostic.code) for each in messages] == [("warning", "few-micro-batches")]


@pytest.mark.parametrize("name", api.COMMANDS)
def test_each_flag_is_a_keyword(name):
    only_printing = {"format", "strict", "words"}
    flags = {each.name for each in main.get_command(None, name).params} - only_printing
    assert flags <= set(inspect.signature(getattr(api, name)).parameters)


def test_help_groups_the_commands():
    text = CliRunner().invoke(main, ["--help"]).stdout
    assert [line for line in text.splitlines() if line.endswith(":")][1:] == [
        f"{step.capitalize()}:" for step in api.STEPS
    ]
