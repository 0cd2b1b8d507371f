"""`search FILE -- SCRIPT`: its predictions against the dry run, on layouts that it did not rehearse."""

import random

from msctx.authoring.sized_job import ClusterOptions, SizingOptions, sized_job
from msctx.rehearsal.script_estimate import script_job, weigh
from msctx.rehearsal.script_search import Searcher
from msctx.system.messages import Messenger
from tests.support import ROOT

SCRIPT = [str(ROOT / "examples/vision_language.py"), "--large"]


def predictions(cases=6):
    messenger = Messenger(None)
    options = SizingOptions({}, world_size=64)
    given = sized_job(ROOT / "configs/cpu_vision_language.yaml", options, ClusterOptions(), messenger)
    searcher = Searcher(script_job(given, SCRIPT, options, messenger), SCRIPT, messenger)
    candidates = searcher.predicted()
    print(f"{len(candidates)} layouts from {searcher.rehearsals} rehearsals")
    for each in [candidates[0], *random.Random(1).sample(candidates, cases - 1)]:
        real = weigh(searcher.job.with_values(each.settings), SCRIPT, messenger).peak_mib
        predicted = each.layout.peak / 2**20
        layout = {name: tuple(vars(choice).values()) for name, choice in each.networks.items()}
        print(f"{predicted:.0f} MiB, and {real} in the dry run: {predicted / real - 1:+.1%}  {layout}", flush=True)
