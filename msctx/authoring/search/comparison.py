"""Why the first layout of a search is better than the config's own."""

from dataclasses import asdict

from msctx.authoring.search.ranking import Candidate
from msctx.config import UnknownValue
from msctx.job import Job
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.estimate import estimate

_REASONS = {"compute": "computing", "communication": "communication", "bubble": "pipeline bubble"}


def compared_with_own(own: Job, best: Candidate) -> str | None:
    """Returns None where the config's own layout is for another cluster or batch, or cannot be estimated."""
    try:
        if (own.world_size, own.global_batch) != (best.job.world_size, best.job.global_batch) or not own.task.trains:
            return None
        result = estimate(own)
    except (NotUnderstood, UnknownValue):
        return None
    ours = best.estimate.time
    theirs = result.time
    sentence = f"the config's own layout ({own.mesh}) takes {theirs.total:.2f} s"
    if theirs.total > 1.02 * ours.total:
        extra = {name: seconds - getattr(ours, name) for name, seconds in asdict(theirs).items()}
        cause = max(extra, key=extra.__getitem__)
        sentence += (
            f", {theirs.total / ours.total - 1:.0%} longer, mainly for {extra[cause]:.2f} s more of {_REASONS[cause]}"
        )
        counts = [sum(stage.recomputed for stage in each.stages) for each in (result, best.estimate)]
        if counts[0] > counts[1]:
            sentence += f"; recomputed layers: {counts[0]} in this layout, {counts[1]} in the best"
    if result.most_mib > result.cap_mib:
        sentence += f"; it may need {result.most_mib / 1024:.1f} of {result.cap_mib / 1024:.4g} GiB"
    return sentence
