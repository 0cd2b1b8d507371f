"""Remake the manual's figures: `python -m benchmarks [NAME]...`. They need MindFormers and ../shared."""

import compileall
import sys

from benchmarks import binding, export, numbers, prepare, rates, script, settings, sizing, slips, speed, training
from tests.support import ROOT

BENCHMARKS = {
    "slips": slips.found,
    "check": speed.check,
    "prepare": prepare.speed,
    "export": export.speed,
    "launch": speed.launch,
    "restart": speed.restart,
    "diagnose": speed.diagnose,
    "report": speed.report,
    "search": speed.search,
    "script": script.predictions,
    "binding": binding.score,
    "memory": sizing.memory,
    "published": sizing.published,
    "fit": rates.fit,
    "measured": sizing.measured,
    "state": training.files,
    "zero": training.zero,
    "step": training.step,
    "checks": training.checks,
    "build": speed.build,
    "numbers": numbers.margins,
    "numbers-cost": numbers.cost,
    "rehearse": speed.rehearse,
}
ON_REQUEST = {"references": sizing.remake_references, "settings": settings.hunt_all}

every = BENCHMARKS | ON_REQUEST
if unknown := set(sys.argv[1:]) - set(every):
    sys.exit(f"no benchmark {unknown.pop()}; there are {', '.join(every)}")
compileall.compile_dir(ROOT / "msctx", quiet=1)  # as pip has done for the peers, whatever the environment says
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    every[name]()
