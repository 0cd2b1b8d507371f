"""Layouts as the rows of a table, and why a search has found none."""

from collections.abc import Sequence

from msctx.authoring.search.ranking import Candidate, Ranking
from msctx.job.mesh import AXES
from msctx.system.tables import format_table


def table_of(candidates: Sequence[Candidate]) -> tuple[list[str], list[list[object]]]:
    rows = [_row(candidate) for candidate in candidates]
    return [f">{header}" for header in rows[0]], [list(row.values()) for row in rows]


def _row(candidate: Candidate) -> dict[str, object]:
    layout = candidate.layout
    mesh = candidate.layout.mesh
    result = candidate.estimate
    memory = {"GiB": f"{result.needed_mib / 1024:.1f}"}
    if serving := result.serving:
        degrees = {axis: mesh.degree(axis) for axis in ("dp", "mp", "ep")}
        return {
            "token ms": f"{result.time.total * 1000:.1f}",
            **memory,
            **degrees,
            "requests": serving.requests_that_fit,
        }
    recomputed = sum(stage.recomputed for stage in result.stages)
    return {
        "step s": f"{result.time.total:.2f}",
        **memory,
        **{axis: mesh.degree(axis) for axis in AXES},
        "vpp": layout.interleave,
        "micro batches": f"{layout.micro_batches} x {layout.micro_batch_size}",
        "optimizer": f"level{layout.optimizer_level}" if layout.optimizer_level else "-",
        "recomputed": f"{recomputed}/{result.shape.layers}" if recomputed else "-",
    }


def failure_text(ranking: Ranking, smallest: Candidate | None, world_size: int, global_batch: int) -> str:
    if ranking.refusal:
        return f"no layout can be used:\n\n{ranking.refusal}"
    if not (miss := ranking.nearest_miss):
        advice = "change one of them, or give `search` fewer --pin and --set"
        return f"no layout has {world_size} devices and a batch of {global_batch}: {advice}"
    needed = miss.estimate.most_mib / 1024
    cap = miss.estimate.cap_mib / 1024
    nothing = "nothing is sure to fit" if ranking.tight else "nothing fits"
    parts = [f"{nothing} on {world_size} devices. The closest layout needs up to {needed:.1f} of {cap:.4g} GiB:"]
    parts.append(format_table(*table_of([miss]), 1000))
    if smallest:
        parts.append(f"the smallest cluster that fits has {smallest.job.world_size} devices:")
        parts.append(format_table(*table_of([smallest]), 1000))
    else:
        parts.append(f"no larger cluster fits either, with a batch of {global_batch}")
    return "\n\n".join(parts)


def tight_lines(ranking: Ranking) -> list[str]:
    """Says which layouts only a rehearsal can settle."""
    lines = []
    if ranking.candidates and (keys := ranking.candidates[0].estimate.unmodelled):
        uncounted = ", ".join(f"`{key}`" for key in keys)
        lines += ["", f"each of these is tight, since the memory leaves out {uncounted}; rehearse with --memory"]
    if ranking.tight:
        which = "these are faster, but tight" if ranking.candidates else "these are tight"
        advice = "--format json gives their settings, to rehearse with --memory"
        table = format_table(*table_of(ranking.tight), 1000)
        lines += ["", f"{which}: they may fit. {advice}", "", *table.splitlines()]
    return lines
