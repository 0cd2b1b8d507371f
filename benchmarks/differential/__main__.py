"""`python -m benchmarks.differential SEED`: draw cases until enough have failed, and print where `check` disagrees."""

import argparse
from collections import Counter
from itertools import count
from pathlib import Path

import msctx
from benchmarks.differential import mutations, oracle

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seed")
parser.add_argument("--failing", type=int, default=100, help="stop when the trainer has failed on so many")
parser.add_argument("--folder", type=Path, default=Path("output/differential"), help="where the verdicts are kept")
options = parser.parse_args()

totals = Counter()
drawn = set()
with oracle.trainer(options.folder.absolute()) as judge:
    for number in count():
        description, tree, world_size, rank = mutations.case(options.seed, number)
        if description in drawn and not description.endswith("a mix"):
            continue
        if not tree.get("train_dataset"):  # the driver would make one up, which the real trainer does not
            continue
        drawn.add(description)
        case, answer = judge(f"{options.seed}-{number:03}", tree, world_size, rank)
        if (
            answer["verdict"] == "passes"
            and description.endswith("a mix")
            and tree["parallel_config"]["pipeline_stage"] > 1
        ):
            case, answer = judge(f"{case.name}-other-stage", tree, world_size, world_size - 1 - rank)
        report = msctx.check(case / "job.yaml", world_size=world_size, mindformers="1.9")
        # On the job's own host, as here, a missing path is an error.
        misses_path = any(each.code == "missing-path" for each in report.diagnostics)
        ours = "error" if report.errors or misses_path else "warning" if report.diagnostics else "nothing"
        totals[answer["verdict"]] += 1
        totals[answer["verdict"], ours] += 1
        if answer["verdict"] == "fails" and ours != "error":
            print(f"missed {case.name} ({ours}): {description}: {answer['error'][:150]}", flush=True)
        if answer["verdict"] == "passes" and ours == "error":
            print(f"refused {case.name}: {description}: {report.diagnostics[0].message}", flush=True)
        if totals["fails"] >= options.failing:
            break
print(f"caught {totals['fails', 'error']} of the {totals['fails']} that the trainer fails on")
print(f"refused {totals['passes', 'error']} of the {totals['passes']} that it runs; {totals['unknown']} timed out")
