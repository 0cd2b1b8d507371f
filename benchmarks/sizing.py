"""The estimate against MindSpore's dry run, and against MindFormers' published runs."""

import json
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import permutations
from statistics import mean, median

from msctx.authoring.search.ranking import rank
from msctx.authoring.search.space import Space
from msctx.config import read_config
from msctx.config.loading import cluster_values
from msctx.diagnostics import MsctxError
from msctx.dialects import make_job
from msctx.sizing.calibration import MeasuredRun, Measurement, calibrate
from msctx.sizing.cluster import cluster_of
from msctx.sizing.estimate import estimate
from tests.sizing.references import PEAKS, error_of, measured_peaks, real_runs
from tests.support import REFERENCES, SHARED, rehearse


def memory():
    for set_aside, name in ((False, "studied"), (True, "set aside")):
        errors = [abs(error_of(row)) for row in measured_peaks() if row["set_aside"] == set_aside]
        print(f"{len(errors)} peaks {name}: mean error {mean(errors):.1%}, worst {max(errors):.1%}")
    fragmentation = [row["reserved_mib"] / row["peak_mib"] - 1 for row in measured_peaks()]
    print(
        f"fragmentation adds {min(fragmentation):.0%} to {max(fragmentation):.0%}, median {median(fragmentation):.0%}"
    )


def _shipped():
    """The training configs that MindFormers ships with a limit on memory."""
    for path in sorted(SHARED.glob("mindformers-configs/r1.[59].0/**/*.yaml")):
        with suppress(MsctxError, LookupError):
            job = make_job(read_config(path))
            if job.task.trains and job.world_size > 1 and job.device.max_memory.given and job.model.layers.given:
                yield estimate(job)


def published():
    sized = [(job, estimate(job)) for _, server, job, _ in real_runs() if server]
    for name, results in (("published runs", [result for _, result in sized]), ("shipped configs", list(_shipped()))):
        within = mean(each.needed_mib <= 1.15 * each.cap_mib for each in results)
        spread = median(each.most_mib / each.least_mib for each in results)
        print(f"{len(results)} {name}: {dict(Counter(each.verdict for each in results))}")
        print(f"  {within:.0%} need at most 1.15 times their cap; highest over lowest: a median of {spread:.2f}")
    as_published = []
    tuned = []
    listed = Counter()
    for job, result in sized:
        degrees = {each.key: each.value for each in job.parallelism.degrees.values()}
        space = Space.of(job, job.global_batch)
        first = rank(space, job.world_size, top=1).candidates
        own = rank(Space.of(job, job.global_batch, degrees), job.world_size, top=1)
        as_published += [result.time.total / each.estimate.time.total - 1 for each in first]
        if job.mesh not in space.meshes(job.world_size):
            listed["not searched"] += 1
        elif own.candidates:
            listed["fits"] += 1
            tuned.append(own.candidates[0].estimate.time.total / first[0].estimate.time.total - 1)
        else:
            listed["tight" if own.tight else "not listed"] += 1
    print(f"published degrees in a search that keeps them: {dict(listed)}")
    for name, slower in (("layouts as published", as_published), ("degrees, with our other choices", tuned)):
        print(
            f"{name}: {sum(each <= 0.05 for each in slower)} of {len(slower)} within 5% of our first, median "
            f"{median(slower):+.0%}"
        )


def measured():
    """Each run in turn is the measurement for the others of its family, on the same kind of server."""
    families = defaultdict(list)
    errors = []
    for family, server, job, seconds in real_runs():
        families[family, server].append((job, MeasuredRun(job.layout, estimate(job), seconds)))
    for runs in families.values():
        for (job, run), (other, truth) in permutations(runs, 2):
            settings = calibrate(cluster_of(job), [Measurement("", None, run)]).settings
            errors.append(
                abs(estimate(other.with_values(cluster_values(settings))).time.total / truth.step_seconds - 1)
            )
    print(f"{len(errors)} pairs: median error {median(errors):.1%}")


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
