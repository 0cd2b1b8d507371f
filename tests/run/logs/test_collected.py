"""Logs as users collect them, and jobs that end with no error."""

import bz2
import gzip
import json
import lzma
import os
import time

import pytest

from msctx import api
from msctx.diagnostics import SetupError
from tests.support import SHARED, msctx, needs_shared, python

STEPS = "step 39/50 loss 2.0\nstep 40/50 loss 1.9\n"
FRAMES = 'Traceback (most recent call last):\n  File "train.py", line 3, in main\n'
RAISED = f"{STEPS}{FRAMES}ValueError: 形状 is bad\n"
WAITED = f"{STEPS}{FRAMES}RuntimeError: EI0002: The wait execution of the Notify register times out.\n"
TAGS = ["{}: ", "  {}: ", "[1,{}]<stderr>:", "[prterun-host-7@1,{}]<stdout>: ", "[rank{}]: ", "[{}] ", "0: [rank{}]:"]


def diagnosed(folder, text, name="worker_0.log"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return api.diagnose(folder)


def essence(result):
    return [result.cause[name] for name in ("code", "text", "line", "source")]


def tagged(text, tag):
    return [tag + line for line in text.splitlines(keepends=True)]


@pytest.mark.parametrize(
    ("ending", "convert"),
    [
        (".gz", lambda text: gzip.compress(text.encode())),
        (".gz", lambda text: gzip.compress(text.encode())[:-8]),
        (".xz", lambda text: lzma.compress(text.encode())),
        (".bz2", lambda text: bz2.compress(text.encode())),
        ("", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
        ("", lambda text: text.encode("utf-8-sig")),
        ("", lambda text: text.encode("gbk")),
        ("", lambda text: "".join(f"\x1b[1;31m{line}\x1b[0m\n" for line in text.splitlines())),
        *(("", lambda text, tag=tag: "".join(tagged(text, tag.format(0)))) for tag in TAGS),
        ("", lambda text: "".join(tagged(text, "[pod/job-0/main] 2026-01-01T10:00:00.123456789Z "))),
        ("", lambda text: "".join(tagged(text, "(Trainer pid=71) "))),
    ],
)
def test_any_form_of_a_log_gives_the_same_cause(tmp_path, ending, convert):
    result = diagnosed(tmp_path, convert(RAISED), f"worker_0.log{ending}")
    assert essence(result) == ["exception", "ValueError: 形状 is bad", 5, "train.py:3"]
    assert result.cause["log"] == str(tmp_path / f"worker_0.log{ending}")


@pytest.mark.parametrize("tag", TAGS)
def test_ranks_that_share_a_file_are_told_apart(tmp_path, tag):
    ranks = [tagged(text, tag.format(rank)) for rank, text in enumerate((WAITED, WAITED, RAISED))]
    result = diagnosed(tmp_path, "".join(line for lines in zip(*ranks, strict=True) for line in lines), "slurm-7.out")
    assert (result.cause["rank"], result.cause["line"], list(result.roles.values())) == (
        2,
        15,
        ["echo", "echo", "first"],
    )


@pytest.mark.parametrize(("name", "data"), [("worker_0.log", b""), ("worker_0.log.gz", b"no archive")])
def test_a_log_that_says_nothing_is_refused_by_name(tmp_path, name, data):
    with pytest.raises(SetupError, match=name):
        diagnosed(tmp_path, data, name)


@pytest.mark.parametrize(
    "later",
    ["wandb: step 40, loss 1.9\n", "step 41/50 loss 1.8\n", "best: step 30 loss 1\nlast: step 40 loss 2\n", "done\n"],
)
def test_no_later_line_cancels_a_traceback(tmp_path, later):
    assert diagnosed(tmp_path, RAISED + later).cause["text"] == "ValueError: 形状 is bad"


def test_a_traceback_of_a_destructor_is_no_failure(tmp_path):
    text = f"{STEPS}step 50/50 loss 1\ndone\nException ignored in: <function A.__del__>\n{FRAMES}KeyError: 1\n"
    assert diagnosed(tmp_path, text).state == "ended well"


def test_the_first_cause_is_found_under_megabytes_of_errors(tmp_path):
    later = "[ERROR] RUNTIME(7,python):2026-01-01-10:00:00.000.000 [a.cc:1] Sync stream failed\n" * 40_000
    result = diagnosed(tmp_path, STEPS * 9000 + "[ERROR] EL0004: no memory\n" + later + WAITED.removeprefix(STEPS))
    assert (result.cause["code"], result.cause["line"]) == ("no-memory-for-hccl", 18_001)


def test_an_unknown_code_of_cann_beats_the_echoes_and_is_explained(tmp_path):
    error = "RuntimeError: Launch kernel failed: Default/AllReduce-op0\nOdd_Error(EL0007): No permission.\n"
    diagnosed(tmp_path, WAITED)
    cause = diagnosed(tmp_path, FRAMES + error, "worker_1.log").cause
    assert (cause["rank"], cause["text"]) == (1, "Odd_Error(EL0007): No permission.")
    assert ("EL0007: The driver" in cause["details"][-2], cause["details"][-1]) == (
        True,
        "kernel: Default/AllReduce-op0",
    )


def test_an_error_in_a_real_datasets_function_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        "import mindspore.dataset as ds\n"
        "def bad(x):\n    return {}['label']\n"
        "list(ds.NumpySlicesDataset([1, 2]).map(bad))"
    )
    cause = diagnosed(tmp_path, python("train.py", cwd=tmp_path).stderr).cause
    assert "KeyError: 'label'" in "\n".join([cause["text"], *cause["details"]])
    assert cause["source"].endswith("train.py:3")


@pytest.mark.parametrize(
    ("text", "age", "state", "words"),
    [
        (STEPS, 0, "still running", "step 40 of 50"),
        (STEPS, 9000, "stopped", "stopped at step 40 of 50 with no error"),
        (f"2020-01-01 10:00:00 {STEPS}".replace("\n", " ", 1), 0, "stopped", "no error"),
        (STEPS + "step 50/50 loss 1\n", 9000, "cannot tell", "no closing line"),
        (STEPS + "step 50/50 loss 1\ndone\n", 9000, "ended well", "step 50 of 50"),
        (STEPS + "done\n", 0, "stopped", "closed early"),
        (STEPS + "step 50/50 loss 1\ndone\nrun.sh: line 3:  4711 Killed    python a.py\n", 0, "stopped", "was killed"),
        (STEPS + "Killed\n", 0, "stopped", "was killed"),
        ("loading the data\ndone\n", 9000, "stopped", "before any logged step"),
        (STEPS + "step 41/50 lo", 9000, "stopped", "may be incomplete"),
    ],
)
def test_an_all_clear_needs_evidence(tmp_path, text, age, state, words):
    (tmp_path / "worker_0.log").write_text(text)
    os.utime(tmp_path / "worker_0.log", (time.time() - age,) * 2)
    result = msctx("diagnose", tmp_path)
    assert (api.diagnose(tmp_path).state, words in result.stdout) == (state, True), result.stdout
    assert result.returncode == (state in ("stopped", "cannot tell"))


def test_only_the_last_attempt_counts(tmp_path):
    diagnosed(tmp_path, RAISED)
    (tmp_path / "restart_1").mkdir()
    (tmp_path / "restart_1/events_0.jsonl").write_text(json.dumps({"rank": 0, "status": 0, "time": 1}))
    assert diagnosed(tmp_path, STEPS, "restart_1/worker_0.log").state == "stopped"  # short of step 50
    assert diagnosed(tmp_path, f"{STEPS}step 50/50 loss 1\n", "restart_1/worker_0.log").state == "ended well"


@needs_shared
@pytest.mark.parametrize(
    ("folder", "code", "words"),
    [
        ("faults/logs/aclnn-parameter", "bad-argument", "aclnnInplaceCopy"),
        ("faults/logs/aicpu-exception", "kernel-fault", "Bprop/gradDense/Reshape-op1"),
        ("faults/logs/aicpu-package", "driver-against-cann", "E39999"),
        ("faults/logs/cann-mismatch-e80003", "cann-error", "gather_nd"),
        ("faults/logs/data-thread-died", "data-thread-died", "unsupported acl datatype"),
        ("faults/logs/date-name", "collective-time-out", "rank 0-1"),
        ("faults/logs/own-exception", "exception", "Diverged"),
        ("faults/logs/pynative-wrapped", "exception", "no attribute 'clip'"),
        ("faults/logs/static-tls", "static-tls", "LD_PRELOAD"),
        ("faults/logs/transport-init", "no-connection", "EI0009"),
        ("runs/yolo-killed", "killed", "epoch 152 of 600"),
    ],
)
def test_known_logs(folder, code, words):
    printed = msctx("diagnose", SHARED / folder).stdout
    assert (f"cause[{code}]" in printed, words in printed) == (True, True), printed
