"""`check` on configs with one slip each, which were written without sight of its rules."""

import csv
import os
import tempfile
from collections import Counter
from pathlib import Path

from msctx.config import read_config
from msctx.dialects import make_job
from msctx.rules import check_job
from tests.support import SHARED, python

SETS = {
    "silent-slips": [("make_data.py",), ("make_model.py", "hf-weights"), ("make_old_checkpoint.py",)],
    "feature-slips": [("make_data.py",)],
    "slips": [("make_corpus.py", "data")],
    "pynative-slips": [("make_corpus.py", "data")],
}
TRUE_OF_THEIR_BASE = ["labels-shifted-twice"]  # it would give each case with packing an error, whatever its slip


def worst_finding(folder, case):
    config = read_config(folder / case.get("file", f"{case.get('name')}.yaml"))
    release = "2.1" if "file" in case else "1.9"
    ranks = int(case.get("world_size", 8))
    job = make_job(config, ranks, on_its_host=True, uses_every_section=True, mindformers=release)
    severities = {each.severity for each in check_job(job, TRUE_OF_THEIR_BASE).diagnostics}
    return next((each for each in ("error", "warning") if each in severities), "nothing")


def found():
    here = Path.cwd()
    for name, makers in SETS.items():
        with tempfile.TemporaryDirectory() as data, (SHARED / name / "expected.tsv").open() as table:
            for maker, *arguments in makers:
                python(SHARED / "tools" / maker, *arguments, cwd=data, check=True)
            os.chdir(data)
            cases = csv.DictReader(table, delimiter="\t")
            counts = Counter((case["verdict"], worst_finding(SHARED / name, case)) for case in cases)
            os.chdir(here)
        for (verdict, finding), count in sorted(counts.items()):
            print(f"{name}, {verdict}: {count} get {finding}")
