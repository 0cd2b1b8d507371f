"""Made-up logs, for the failures that need a device. Real ones are in tests/run/launch/test_diagnosis.py."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msctx.run.logs.places import Places
from msctx.run.logs.signatures import SIGNATURES
from msctx.run.logs.verdict import judge
from tests.support import msctx, small_job, write_yaml

TRAINING = "2026-01-01 10:00:00,000 - mindformers[a.py:1] - INFO - { Epoch:[ 1/ 1], step:[ 507015/ 9], loss: 2.1 }\n"
NOISE = "[WARNING] DISTRIBUTED({pid},7f,python):2026-01-01-{time}.000.000 [a.cc:1] Build] Topology build timed out.\n"
ADVICE = "        Possible Cause: 1. error cqe\n        Solution: look for a lost heartbeat\n"
WAITED = f"RuntimeError: Sync stream failed\nEI0002: The wait execution of the Notify register times out.\n{ADVICE}"
SAMPLED = [signature for signature in SIGNATURES.values() if signature.sample]


def raised(error, time="10:00:01", pid=7):
    error = error if error.split()[0].rstrip(":").endswith(("Error", "Interrupt")) else f"RuntimeError: failed\n{error}"
    frames = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    GetNext()\n'
    return f"{NOISE.format(pid=pid, time=time)}{frames}{error}\n"


def verdict(folder, *logs):
    for rank, text in enumerate(logs):
        if text is not None:
            (folder / f"worker_{rank}.log").write_bytes(text if isinstance(text, bytes) else (TRAINING + text).encode())
    found = judge(Places((folder,)), lambda _: None).diagnosis
    return found.cause and (found.cause.rank, found.cause.code, found.cause.is_certain), list(found.roles.values())


@pytest.mark.parametrize("signature", SAMPLED, ids=lambda each: each.code)
def test_each_signature_knows_its_sample(signature, tmp_path):
    assert verdict(tmp_path, raised(signature.sample))[0][1] == signature.code


def test_a_first_cause_beats_earlier_echoes(tmp_path):
    logs = raised(WAITED, "10:00:01"), raised("RuntimeError: Out of Memory!!!", "10:00:09"), raised(WAITED)
    assert verdict(tmp_path, *logs) == ((1, "out-of-memory", True), ["echo", "first", "echo"])


def test_a_cause_that_all_share_has_no_rank(tmp_path):
    assert verdict(tmp_path, *[raised("KeyError: 'lr'")] * 3)[0] == (None, "exception", True)


def test_the_silent_the_missing_and_the_late_are_suspected(tmp_path):
    assert verdict(tmp_path, raised(WAITED), None, raised(WAITED))[1] == ["echo", "missing", "echo"]
    assert verdict(tmp_path, None, "")[0] == (1, "silent-ranks", True)
    assert verdict(tmp_path, None, raised(WAITED, "10:40:00"))[0] == (1, "collective-time-out", False)
    assert verdict(tmp_path, None, raised(WAITED))[0] == (None, "collective-time-out", False)


def test_an_error_that_a_job_survived_is_no_cause(tmp_path):
    goes_on = TRAINING.replace("507015", "507016") + TRAINING.replace("507015", "507017")
    assert verdict(tmp_path, raised("OSError: try again") + goes_on, NOISE * 9) == (None, ["ok", "ok"])


def test_the_earliest_error_is_found_behind_much_noise(tmp_path):
    noise = NOISE * 9000
    assert verdict(tmp_path, noise + raised("EL0004: no memory") + noise + raised(WAITED), raised(WAITED))[0][:2] == (
        0,
        "no-memory-for-hccl",
    )


def test_only_this_jobs_plogs_count(tmp_path):
    (tmp_path / "plog").mkdir()
    for pid, code in ((8, "bad-link"), (99, "device-failed")):
        (tmp_path / f"plog/plog-{pid}_2026.log").write_text(f"[ERROR] {SIGNATURES[code].sample}\n")
    assert verdict(tmp_path, raised(WAITED), raised(WAITED, pid=8))[0][:2] == (1, "bad-link")


def test_the_config_gives_the_key_and_the_place_and_a_log_stays_text(tmp_path):
    error = "RuntimeError: Out of Memory!!! 内存 \x1b[2J"
    verdict(tmp_path, *[raised(WAITED)] * 5, (TRAINING + raised(error)).encode("gbk"))
    config = write_yaml(
        tmp_path / "job.yaml", small_job("dense", {"parallel_config": {"data_parallel": 4, "model_parallel": 2}})
    )
    cause = json.loads(msctx("diagnose", tmp_path, "--config", config, "--format", "json").stdout)["cause"]
    assert (cause["key"], cause["place"]["dp"], cause["place"]["mp"], cause["line"]) == (
        "context.max_device_memory",
        2,
        1,
        6,
    )
    text = msctx("diagnose", tmp_path).stdout
    assert ("内存" in text, "\x1b" in text) == (True, False)


pieces = st.binary(max_size=40) | st.sampled_from([raised(each.sample).encode() for each in SAMPLED])


@given(st.lists(st.lists(st.tuples(pieces, st.integers(0, 400)), max_size=5), min_size=1, max_size=3))
def test_cut_binary_and_interleaved_logs_never_crash_it(tmp_path_factory, logs):
    texts = [b"\n" + b"".join(piece[:length] for piece, length in log) for log in logs]
    assert len(verdict(tmp_path_factory.mktemp("logs"), *texts)[1]) == len(logs)
