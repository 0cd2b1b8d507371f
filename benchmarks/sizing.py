"""The estimate against MindSpore's dry run, and against MindFormers' published runs."""

import json
import tempfile
from collections import Counter
from statistics import mean, median

from msctx.search.ranking import rank
from msctx.search.space import Space
from msctx.sizing.estimate import estimate
from msctx.sizing.shape import NotUnderstood
from tests.sizing.references import PEAKS, error_of, measured_peaks, published_runs
from tests.support import REFERENCES, rehearse


def memory():
    for set_aside, name in ((False, "studied"), (True, "set aside")):
        errors = [abs(error_of(row)) for row in measured_peaks() if row["set_aside"] == set_aside]
        print(f"{len(errors)} peaks {name}: mean error {mean(errors):.1%}, worst {max(errors):.1%}")
    fragments = [row["reserved_mib"] / row["peak_mib"] - 1 for row in measured_peaks()]
    print(f"fragments add {min(fragments):.0%} to {max(fragments):.0%}, median {median(fragments):.0%}")


def published():
    errors, verdicts, places, slower = [], Counter(), [], []
    for row, job in published_runs():
        try:
            result = estimate(job)
        except NotUnderstood:
            verdicts["not modelled"] += 1
            continue
        verdicts[result.verdict] += 1
        tokens = job.global_batch * result.shape.sequence / job.world_size
        errors.append(abs(result.time.total / (tokens / float(row["tokens_per_s_per_device"])) - 1))
        ranked = rank(Space.of(job, job.global_batch), job.world_size, top=10**4).candidates
        meshes = list(dict.fromkeys(candidate.layout.mesh for candidate in ranked))
        places.append(meshes.index(job.mesh) + 1 if job.mesh in meshes else None)
        slower += [result.time.total / ranked[0].estimate.time.total - 1] if ranked else []
    print(dict(verdicts))
    print(f"step time: median error {median(errors):.0%}, mean {mean(errors):.0%}, worst {max(errors):.0%}")
    print(f"place of the published degrees among ours: {sorted(places, key=lambda place: place or 10**4)}")
    print(f"the published layout is a median of {median(slower):.0%} slower than our first, by our own model")


def remake_references():
    """About an hour and a half on one core."""
    rows = measured_peaks()
    for row in rows:
        flags = [word for key, value in row["set"].items() for word in ("--set", f"{key}={json.dumps(value)}")]
        with tempfile.TemporaryDirectory() as folder:
            (result,) = rehearse(folder, REFERENCES / f"{row['base']}.yaml", "--memory", "--rank", row["rank"], *flags)
        print(row["name"], row["peak_mib"], "->", result["peak_mib"], flush=True)
        assert result["passed"], result
        row.update(peak_mib=result["peak_mib"], reserved_mib=result["reserved_mib"])
    PEAKS.write_text("".join(json.dumps(row) + "\n" for row in rows))
