"""`report` and `diagnose` give one verdict, which only the evidence decides."""

import bz2
import gzip
import json
import os
import time
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msctx import api
from msctx.run.logs.formats import FORMATS, message_of
from msctx.run.logs.live import LiveFindings
from msctx.run.logs.progress import reader_for
from tests.run.logs.test_report import write_log
from tests.support import MODEL, SHARED, msctx, needs_shared, small_job, write_yaml

FAULTS = SHARED / "open-faults/logs"
OUT_OF_MEMORY = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nRuntimeError: Out of Memory!!!\n'


def verdict(*paths, **options):
    report = api.report(paths, **options)
    diagnosis = api.diagnose(paths, **options)
    assert (report.state, report.exit_status) == (diagnosis.state, diagnosis.exit_status)
    assert report.exit_status == bool(diagnosis.cause)
    return report.state, report.step, diagnosis.cause and diagnosis.cause["code"]


@pytest.mark.parametrize("form", FORMATS, ids=lambda each: each.name)
def test_each_format_knows_its_sample_and_its_closing_line(form):
    reader = reader_for([form.sample])
    step = reader.step_in(f"2026-01-01 10:00:00,000 - a/test/done[a.py:1] - INFO - {form.sample}")
    assert (reader.format, step.loss, step.in_epoch in (7, None)) == (form, 2.31, True)
    assert (reader.closes(form.closing_sample), reader.closes(form.sample)) == (True, False)


@pytest.mark.parametrize(
    "prefix",
    [
        "-\\|2026-01-01 10:00:00,000 - mindformers/data/step 3 loss 1/log[a.py:1] - INFO - ",
        "[INFO] 2026-01-01 10:00:00,000 [mindformers/a.py:1] print_output_info: ",
        "[2026-01-01 10:00:00] mindcv.utils.callbacks INFO - ",
        "2026-01-01 10:00:00,000 [INFO] ",
        "[INFO|trainer.py:2] 2026-01-01 10:00:00,000 >> ",
        "2026-01-01 10:00:00.000 | INFO     | test:main:7 - ",
        "INFO:root:",
        " [2026-01-01 10:00:00] ",
    ],
)
def test_a_format_sees_only_the_message(prefix):
    assert message_of(f"{prefix}done") == "done"


@needs_shared
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("folder-named-test/logs", ("ended well", 20, "loss-nan")),
        ("other-formats/aux", ("ended well", 300, "loss-nan")),
        ("other-formats/hf", ("ended well", 30, "loss-nan")),
        ("other-formats/mindcv", ("ended well", 300, "loss-nan")),
        ("other-formats/zero", ("ended well", 300, "loss-zero")),
        ("other-formats/diverge", ("ended well", 2000, "loss-climbs")),
        ("other-formats/commas", ("ended well", 3000, None)),
        *((f"other-formats/{name}", ("ended well", 300, None)) for name in ("epoch0", "evalsuffix", "old")),
        ("other-formats/donemid2", ("stopped", 0, "no-error")),
        ("other-formats/appended", ("stopped", 300, "no-error")),
        ("saves-failed", ("ended well", 40, "save-failed")),
        ("worse-than-guessing", ("ended well", 100, "worse-than-guessing")),
        ("loss-on-first-stage", ("ended well", 40, None)),
        ("critical-line", ("failed", 0, "exception")),
        ("device-queue", ("failed", 0, "driver-failed")),
        ("hosts-in-two-time-zones/logs", ("failed", 100, "out-of-memory")),
        ("diagnose-two-starts/first diagnose-two-starts/second", ("failed", 400, "out-of-memory")),
        ("diagnose-two-starts/mended diagnose-two-starts/failed", ("ended well", 300, None)),
        ("../../runs/yolo-killed", ("stopped", 140_324, "killed")),
        ("../../runs/llama3-lora-batch32", ("ended well", 2674, None)),
    ],
)
def test_open_faults(names, expected, monkeypatch):
    later = time.time() + 30 * 86400  # whenever these files were copied, it is long ago
    monkeypatch.setattr(time, "time", lambda: later)
    assert verdict(*(FAULTS / name for name in names.split())) == expected


ENDINGS = {
    "well": (60, "{prefix}.........Training Over!.............\n", ("ended well", 60, None)),
    "nan": (60, "{prefix}.........Training Over!.............\n", ("ended well", 60, "loss-nan")),
    "short": (40, "", ("stopped", 40, "no-error")),
    "killed": (40, "Killed\n", ("stopped", 40, "killed")),
    "error": (40, OUT_OF_MEMORY, ("failed", 40, "out-of-memory")),
}


@settings(max_examples=60)
@given(
    ending=st.sampled_from(list(ENDINGS)),
    name=st.sampled_from(["job", "qwen3-test", "done", "eval", "step 3 loss nan", "error", "Training Over!", "验证"]),
    zones=st.lists(st.integers(-24, 28), min_size=2, max_size=2),
    tag=st.sampled_from(["", "[rank{}]: ", "[pod/job-{}/main] "]),
    cut=st.integers(0, 60),
    compress=st.sampled_from([("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress)]),
)
def test_nothing_but_the_evidence_changes_the_verdict(tmp_path_factory, ending, name, zones, tag, cut, compress):
    steps, last_lines, expected = ENDINGS[ending]
    folder = tmp_path_factory.mktemp("logs") / name
    ended = time.time() - 9000
    for rank, zone in enumerate(zones):
        lines = []
        for step in range(1, steps + 1):
            stamp = time.strftime("%F %T", time.localtime(ended + 1800 * zone + step - steps))
            prefix = f"{stamp},000 - mindformers/data/{name}/log[a.py:1] - INFO - "
            loss = "nan" if ending == "nan" and step > 30 else 2
            lines.append(f"{prefix}{{ Epoch:[  1/  1], step:[{step:5}/   60], loss: {loss}, per_step_time: 1000ms\n")
        lines = [tag.format(rank) + line for line in lines + last_lines.format(prefix=prefix).splitlines(True)]
        host = folder / f"host{rank}"
        host.mkdir(parents=True)
        for rotation, part in ((".1", lines[:cut]), ("", lines[cut:])):
            path = host / f"worker_{rank}.log{rotation}{compress[0]}"
            path.write_bytes(compress[1]("".join(part).encode()))
            os.utime(path, (ended, ended))
    assert verdict(folder) == expected


@pytest.mark.parametrize("hours", [5, -8])
def test_a_clock_that_the_file_contradicts_gives_no_verdict(tmp_path, hours):
    stamp = time.strftime("%F %T", time.localtime(time.time() + 3600 * hours))
    (tmp_path / "worker_0.log").write_text(f"{stamp} step 1/300 loss 2.0\n")
    assert verdict(tmp_path) == ("cannot tell", 1, "cannot-tell")


def test_steps_may_count_across_epochs(tmp_path):
    lines = (f"epoch {(step + 9) // 10}/3 step {step}/30 loss 2\n" for step in range(1, 31))
    (tmp_path / "train.log").write_text("".join(lines) + "done\n")
    assert verdict(tmp_path) == ("ended well", 30, None)


def test_two_ranks_in_one_file_are_no_restarts(tmp_path):
    lines = (f"step {step}/3000 loss 2.0\n" for last in range(2, 3001) for step in (last, last - 1))
    (tmp_path / "nohup.out").write_text("".join(lines))
    result = api.report(tmp_path)
    assert (result.step, result.series.restarts) == (3000, [])


def test_each_submission_may_have_a_file_of_its_own(tmp_path):
    killed = write_log(tmp_path / "slurm-7.out", range(1, 151))
    (tmp_path / "slurm-7.err").write_text(OUT_OF_MEMORY)
    write_log(tmp_path / "slurm-8.out", range(151, 201), start=killed + 30)
    assert verdict(tmp_path) == ("stopped", 200, "no-error")


def test_an_error_whose_beginning_was_cut_out_is_read(tmp_path):
    (tmp_path / "worker_0.log").write_text('step 1 loss 2\n[cut]\n  File "a.py", line 1, in f\nKeyError: 3\n')
    assert verdict(tmp_path) == ("failed", 1, "exception")


def test_a_compressed_log_is_never_unpacked_whole(tmp_path):
    (tmp_path / "worker_0.log.gz").write_bytes(
        gzip.compress((b"[WARNING]" + b" retrying the connection" * 14 + b"\n") * 10_000) * 15
    )
    tracemalloc.start()
    api.diagnose(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20  # of 51 MB


def test_a_file_that_was_not_read_is_named(tmp_path):
    write_log(tmp_path / "worker_0.log")
    (tmp_path / "worker_1.log.zip").write_text("")
    assert "worker_1.log.zip" in msctx("diagnose", tmp_path).stdout


@pytest.mark.parametrize(("shift", "found"), [(0, []), (0.3, ["resume-differs"])])
def test_repeated_steps_must_give_the_same_losses(tmp_path, shift, found):
    (tmp_path / "restart_1").mkdir()
    (tmp_path / "worker_0.log").write_text("".join(f"step {n} loss {2 + n % 3 / 9}\n" for n in range(1, 30)))
    again = (f"step {n} loss {2 + n % 3 / 9 + shift}\n" for n in range(21, 40))
    (tmp_path / "restart_1/worker_0.log").write_text("".join(again))
    assert [each.code for each in api.report(tmp_path).findings] == found


def test_a_finding_gets_its_likely_cause_from_the_config(tmp_path):
    write_log(tmp_path / "worker_0.log", loss=lambda step: 7 - step / 100)
    config = write_yaml(tmp_path / "job.yaml", small_job("dense", {"run_mode": "finetune"}))
    (finding,) = api.report(tmp_path / "worker_0.log", config=config).findings
    assert (finding.code, finding.likely_cause) == (
        "starts-untrained",
        "fine-tuning loads no weights (nothing-to-finetune)",
    )


def test_a_config_of_another_job_gives_no_mfu(tmp_path):
    write_log(tmp_path / "worker_0.log", seconds=lambda _: 0.001)
    config = write_yaml(tmp_path / "job.yaml", small_job("dense", {f"{MODEL}.num_hidden_layers": 64}))
    result = api.report(tmp_path / "worker_0.log", config=config)
    assert (result.mfu, "is not this job's" in result.assumptions[0]) == (None, True)


def test_the_record_leads_to_every_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_yaml(tmp_path / "job.yaml", small_job("dense", {"output_dir": "output"}))
    (tmp_path / "output/launch").mkdir(parents=True)
    starts = []
    for index, (steps, ending) in enumerate([(range(1, 40), 1), (range(1, 151), 143), (range(151, 201), 0)]):
        logs = tmp_path / f"output/launch/2026010{index}-100000"
        write_log(logs / "worker_0.log", steps, start=1000 * index)
        ended = {"time": 0, "status": ending, "summary": "", "is_complete": not ending}
        starts.append({"step": steps[0] - 1, "logs": f"/elsewhere/launch/{logs.name}", "ending": ended})
    (tmp_path / "output/msctx_run.json").write_text(json.dumps({"version": 1, "starts": starts}))
    for path in (config, tmp_path / "output"):
        result = api.report(path)
        assert (verdict(path), result.series.restarts) == (("ended well", 200, None), [151])
        assert result.evidence[0] == "the run's record"


def test_launch_gives_each_finding_once_as_it_happens():
    live = LiveFindings(None, [0])
    given = {}
    for step in range(1, 40):
        failed = ["2026-01-01 10:00:00,000 - a - ERROR - Error saving checkpoint: no"] * (step % 10 == 0)
        live.read(0, [f"step {step} loss {0 if step > 20 else 2}", *failed])
        for finding in live.new():
            given[step] = finding.code
    assert (list(given.values()), min(given), max(given) < 30) == (["save-failed", "loss-zero"], 10, True)
