"""Severity is earned: MindFormers must fail each error rule's bad example for that reason, and pass its good one."""

from pathlib import Path
from random import Random

import pytest

from benchmarks.differential import oracle
from msctx.config import read_config
from msctx.config.tree import nested
from msctx.dialects import make_job
from msctx.rules import RULES
from tests.dialects.pynative_oracles import trainer_verdicts
from tests.rules.files import write_safetensors
from tests.rules.reasons import REASONS
from tests.support import needs_mindformers, needs_shared, python, slow_cases, small_job, write_yaml

pytestmark = [needs_shared, needs_mindformers]

BEYOND_THE_DRIVER = {
    "not-in-release": "MindFormers drops the option before MindSpore sees it; see tests/runtime/test_options.py",
    "fault-tolerance": "the good example needs MindIO, which is not on PyPI",
    "remote-save-url": "MindFormers imports moxing on ModelArts, and that is not on PyPI",
    "dump-path": "MindFormers starts no dump; see tests/runtime/test_single_process.py",
    "flat-option": "it is for a script's own flags, which no trainer reads; see tests/runtime/test_single_process.py",
    "setting-lost": "the job runs, and trains another model; see tests/job/test_resolved_model.py",
    **dict.fromkeys(
        ("token-hidden", "weights-scrambled", "model-differs"),
        "the logits show it; see tests/rehearsal/test_numbers.py",
    ),
    **dict.fromkeys(
        ("labels-shifted-twice", "never-stops", "prepared-data", "sample-ends"),
        "the trainer's batches show it; see tests/rehearsal/test_labels.py",
    ),
    "frozen-weights-not-loaded": "the job runs, with random weights; see tests/rehearsal/test_evidence.py",
    **dict.fromkeys(("folder-key", "checkpoint-wiped", "weights-need-concat"), "needs real files"),
    "mindformers-cannot-read": "its example is bytes, not settings; see tests/rules/test_reading_faults.py",
    **dict.fromkeys(("data-handlers", "wrong-path"), "needs real files; see tests/rules/test_features.py"),
    "memory-limit": "a simulated card grows to any limit, which a real one cannot",
    **dict.fromkeys(("too-many-ranks", "cluster-nodes", "sharding-policy"), "these settings are msctx's own"),
    **dict.fromkeys(("checkpoint-files", "checkpoint-ranks", "weight-shapes", "data-format"), "needs real files"),
    **dict.fromkeys(("pynative-optimizer", "token-ids"), "the job runs, and trains the wrong thing"),
    **dict.fromkeys(("unread-key", "lost-value"), "the job runs; see tests/rules/test_keys.py"),
    "cannot-evaluate": "the dry run takes no step; see tests/rules/test_silent_slips.py",
    "unloadable-save": "needs real files; see tests/rules/test_silent_slips.py",
    "affinity-keys": "MindFormers' builder raises; see tests/rules/test_silent_slips.py",
}
ERRORS = [code for code, rule in RULES.items() if rule.severity == "error" and code not in BEYOND_THE_DRIVER]
PYNATIVE_ERRORS = [code for code in ERRORS if RULES[code].example == "pynative"]
GRAPH_ERRORS = [code for code in ERRORS if code not in PYNATIVE_ERRORS]
SAMPLE = Random(0).sample(GRAPH_ERRORS, 4)  # CI has time for these


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with oracle.trainer(tmp_path_factory.mktemp("verdicts")) as judge:
        yield judge


def with_a_whole_dataset(tree):
    """The examples show only the loader."""
    if "config" not in tree.get("train_dataset", {}).get("data_loader", {}):
        return tree
    dataset = tree["train_dataset"]
    dataset |= {"construct_args_key": dataset["input_columns"], "num_parallel_workers": 1}
    dataset |= {"seed": 1, "prefetch_size": 1, "numa_enable": False, "python_multiprocessing": False}
    dataset["data_loader"]["config"] |= {"seed": 1, "eod": 1, "pad": -1, "data_path": ["1", "data/corpus"]}
    task = {"type": "CausalLanguageModelDataset", "dataset_config": dataset}
    return nested({"train_dataset_task": task, "parallel.full_batch": False}, onto=tree)


def test_each_error_has_its_reason_though_ci_runs_only_a_sample():
    assert set(ERRORS) <= REASONS.keys()


@pytest.mark.parametrize("fixed", [False, True], ids=["bad", "good"])
@pytest.mark.parametrize("code", [*SAMPLE, *slow_cases(*(code for code in GRAPH_ERRORS if code not in SAMPLE))])
def test_real_stack_agrees(code, fixed, tmp_path, driver_env, judge):
    rule = RULES[code]
    tree = with_a_whole_dataset(small_job(rule.example, rule.bad, rule.good if fixed else {}))
    path = write_yaml(tmp_path / "job.yaml", tree)
    job = make_job(read_config(path), rule.facts.get("ranks"))
    if job.task.trains:
        error = judge(f"{code}-{fixed}", tree, job.world_size, 0)[1]["error"]
    else:
        result = python(Path(__file__).with_name("real_stack.py"), path, job.world_size, env=driver_env, cwd=tmp_path)
        error = "" if "DRY RUN: passed" in result.stdout else result.stderr.rpartition("\n    raise ")[2]
    assert not error if fixed else REASONS[code] in error, error


@pytest.mark.slow
def test_the_pynative_trainer_agrees(tmp_path):
    write_safetensors(tmp_path / "same_model/model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    corpus = {"train_dataset.dataloader.config.data_path": ["1", "data/corpus"]}
    files = [
        write_yaml(tmp_path / f"{code}-{name}.yaml", small_job("pynative", corpus, RULES[code].bad, changes))
        for code in PYNATIVE_ERRORS
        for name, changes in (("bad", {}), ("good", RULES[code].good))
    ]
    verdicts = {Path(each["file"]).stem: each for each in trainer_verdicts(tmp_path, 8, *files)}
    for code in PYNATIVE_ERRORS:
        bad, good = verdicts[f"{code}-bad"], verdicts[f"{code}-good"]
        assert REASONS[code] in bad["error"]
        if code in (
            "pynative-dispatcher",
            "pynative-checkpoint",
        ):  # a dry run routes no token; the stand-in cannot save
            assert good["stage"] == "step", good
        else:
            assert "error" not in good, good
