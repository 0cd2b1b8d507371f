"""A run_mindformer.py command in the place of FILE."""

import json
import shutil

import pytest
import yaml

from msctx.config.tree import leaves, lookup
from msctx.diagnostics import ConfigError
from msctx.dialects.script import script_command
from tests.support import SHARED, msctx, needs_mindformers, needs_shared, output_of, python, small_job, write_yaml

COMMANDS = [
    "--parallel_config.data_parallel 4 --parallel_config.model_parallel=2 --seed 3 --use_parallel False",
    "--options seed=1 runner_config.batch_size=2 a.b=[1,(2.5,x)] c=True d=1,2 --batch_size 4 --seed 9",
    "--epoch 3 --runner_config.epochs 5 --lr_schedule.learning_rate 1e-5 --optimizer.betas [0.8,0.9] --x true --y a-b",
    "--run_mode finetune --resume_training last.ckpt --device_target CPU --sink_mode TRUE --output_dir out",
]
# The real script, with its `main` changed to print the config that it would train with.
PRINTS_CONFIGS = """
import json, sys
prints = "    print('CONFIG', json.dumps(config_, default=str))"
source = open("run_mindformer.py").read().replace("    main(config_)", prints)
for words in json.loads(sys.argv[1]):
    sys.argv = ["run_mindformer.py", *words]
    exec(source, {"__name__": "__main__", "__file__": "run_mindformer.py", "json": json})
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_yaml(tmp_path / "job.yaml", small_job())
    (tmp_path / "run_mindformer.py").touch()
    return tmp_path


def script(text):
    return ["run_mindformer.py", "--config", "job.yaml", *text.split()]


@needs_shared
@needs_mindformers
def test_a_command_is_read_as_the_real_script_reads_it(folder):
    shutil.copy(SHARED / "mindformers-configs/r1.9.0/run_mindformer.py", folder)
    result = python("-c", PRINTS_CONFIGS, json.dumps([script(text)[1:] for text in COMMANDS]))
    theirs = [json.loads(line[7:]) for line in result.stdout.splitlines() if line.startswith("CONFIG ")]
    assert len(theirs) == len(COMMANDS), output_of(result)
    plain = dict(leaves(small_job()))
    for text, real in zip(COMMANDS, theirs, strict=True):
        ours = json.loads(json.dumps(script_command(script(text)).config().written, default=dict))
        assert {key: lookup(real, key) for key, _ in leaves(ours)} == dict(leaves(ours))
        assert dict(leaves(ours)) != plain


@pytest.mark.parametrize(
    "text", ["--seed x", "--a.b 1", "--seed 1 --x", "--x 1.0", "--callbacks.0.type A", "--options a"]
)
def test_what_stops_the_script_is_an_error(folder, text):
    with pytest.raises(ConfigError, match="would stop"):
        script_command(script(text)).config()


def test_a_relative_config_lies_beside_the_script():
    assert script_command(["python", "a/run_mindformer.py", "--config", "b.yaml"]).config_path == "a/b.yaml"


def test_each_command_sees_the_scripts_overrides(folder):
    wrong = script("--parallel_config.model_parallel 3")
    for command in ("check", "show", "estimate", "rehearse", "launch", "doctor"):
        result = msctx(command, "--", *wrong)
        assert (result.returncode, "heads-per-rank" in output_of(result)) == (1, True), command
    assert (
        msctx("launch", "--dry-run", "--workers", 4, "--", *script("--parallel_config.data_parallel 4")).returncode == 0
    )


def test_doctor_skips_the_rules_that_it_is_told_to(folder):
    words = ("doctor", "job.yaml", "--set", "load_checkpoint=absent")
    assert "missing-path" in msctx(*words).stderr
    assert "missing-path" not in msctx(*words, "--ignore", "missing-path").stderr


def test_what_is_set_is_what_the_script_gets(folder):
    write_yaml(folder / "job.yaml", {"seed": 42, "context": {"device_target": "CPU"}})
    (folder / "run_mindformer.py").write_text(
        "import sys, shutil; shutil.copy(sys.argv[2], 'seen'); print(sys.argv[3:])"
    )
    result = msctx("launch", "job.yaml", "--set", "seed=7", "--", *script("--seed 1 --epochs 2 --predict_data a b"))
    seen = yaml.safe_load((folder / "seen").read_text())
    assert (seen["seed"], seen["runner_config"]["epochs"]) == (7, 2)
    assert "['--predict_data', 'a', 'b']" in result.stdout


def test_another_script_with_a_config_of_its_own_is_pointed_out(folder):
    (folder / "train.py").write_text("build_context(sys.argv[1])")
    assert "cannot make sure" in msctx("launch", "job.yaml", "--dry-run", "--", "train.py").stderr
    (folder / "train.py").write_text("msctx.build_context()")
    assert "cannot make sure" not in msctx("launch", "job.yaml", "--dry-run", "--", "train.py").stderr


def test_a_config_that_only_msctx_refuses_still_starts(folder):
    result = msctx("launch", "--dry-run", "--workers", 8, "--", *script("--context.own_key 1"))
    assert (result.returncode, "its own build_context" in result.stderr) == (0, True)
