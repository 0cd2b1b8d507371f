"""From measurements to a factor for each part of the estimate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean, median
from typing import Any

from msctx.config.schema.options import MEASURED_PARTS
from msctx.job.layout import Layout
from msctx.sizing.cluster import Cluster
from msctx.sizing.estimate import Estimate
from msctx.sizing.links import link_share
from msctx.sizing.memory import MIB, MemoryModel
from msctx.sizing.rates import EFFICIENCY
from msctx.sizing.speed import TimeModel

WITHIN = "within a host"
BETWEEN = "between hosts"
_PARTS = ("compute", "node", "network", "overhead")
_NOISE = 0.02  # of a run's step time
_SPREAD = 0.5
_SPREAD_IF_MEASURED = 0.15  # how far a part may be from what is expected of it
_LEAST_SHARE = 0.03  # a part that is less of every run is not shown by them
_LEAST_FACTOR = 0.05


@dataclass(frozen=True)
class MeasuredRun:
    layout: Layout
    estimate: Estimate  # by the data sheet
    step_seconds: float
    peak_mib: float | None = None  # with fragmentation
    stage: int = 0  # whose peak that is


@dataclass(frozen=True)
class Measurement:
    path: str
    device: str | None  # None: a run whose config names no chip
    run: MeasuredRun | None = None
    tflops: list[float] = field(default_factory=list)  # of each rank
    free_mib: list[float] = field(default_factory=list)
    all_reduces: dict[str, tuple[int, float]] = field(default_factory=dict)  # by place: the ranks, and GB/s


@dataclass(frozen=True)
class Calibration:
    settings: dict[str, Any]  # for `msctx.cluster`
    notes: tuple[str, ...] = ()  # what was measured, and what is still assumed


def calibrate(cluster: Cluster, measurements: Sequence[Measurement]) -> Calibration:
    runs = [each.run for each in measurements if each.run]
    measured = dict(_factors_of_rates(cluster, measurements))
    fitted = _fitted(cluster, runs, measured) if runs else {}
    if factors := [_memory_factor(run) for run in runs if run.peak_mib]:
        fitted["memory"] = max(factors)
    found = measured | fitted
    settings: dict[str, Any] = {f"{part}_factor": float(f"{factor:.3g}") for part, factor in found.items()}
    notes = [f"measured: {MEASURED_PARTS[part]} is {factor:.2f} times the model's" for part, factor in found.items()]
    if free := min((size for each in measurements for size in each.free_mib), default=None):
        settings["memory"] = f"{cluster.memory_with_free(free):.0f}MB"
        notes.append(f"measured: {free / 1024:.1f} GiB are free on a device")
    if assumed := [what for part, what in MEASURED_PARTS.items() if part not in found]:
        notes.append(f"still assumed: {'; '.join(assumed)}")
    return Calibration(settings, tuple(notes))


def _factors_of_rates(cluster: Cluster, measurements: Sequence[Measurement]) -> Iterator[tuple[str, float]]:
    """A measured rate takes the place of the data sheet's, times the share of it that the model expects."""
    if tflops := [rate for each in measurements for rate in each.tflops]:
        yield "compute", cluster.tflops * cluster.rates.matrix / median(tflops)
    if within := [each.all_reduces[WITHIN] for each in measurements if WITHIN in each.all_reduces]:
        yield "node", median(link_share(cluster, ranks) * cluster.rates.node_links / rate for ranks, rate in within)
    if between := [each.all_reduces[BETWEEN][1] for each in measurements if BETWEEN in each.all_reduces]:
        yield "network", cluster.network_bandwidth * EFFICIENCY / median(between)


def _fitted(cluster: Cluster, runs: Sequence[MeasuredRun], measured: dict[str, float]) -> dict[str, float]:
    """Least squares. The parts move together, except as far as the runs tell them apart."""
    expected = dict.fromkeys(_PARTS, 1.0) | measured
    shown = [part for part in _PARTS if any(_is_shown(cluster, run, expected, part) for run in runs)]
    factors = dict(expected)
    for _ in range(3):  # another stage may become the slowest
        shares = [_shares(cluster, run, factors) for run in runs]
        common = 1 / geometric_mean(sum(expected[part] * share[part] for part in _PARTS) for share in shares)
        for _ in range(2000):
            for part in shown:
                weight = (
                    _NOISE / (_SPREAD_IF_MEASURED if part in measured else _SPREAD) / expected[part] / common
                ) ** 2
                rests = [
                    1 - sum(factors[other] * share[other] for other in _PARTS if other != part) for share in shares
                ]
                pull = sum(share[part] * rest for share, rest in zip(shares, rests, strict=True))
                stiffness = sum(share[part] ** 2 for share in shares)
                factors[part] = max((pull + weight * common * expected[part]) / (stiffness + weight), _LEAST_FACTOR)
    return {part: factors[part] for part in shown}


def _is_shown(cluster: Cluster, run: MeasuredRun, factors: dict[str, float], part: str) -> bool:
    shares = _shares(cluster, run, factors)
    return shares[part] > _LEAST_SHARE * sum(shares.values())


def _shares(cluster: Cluster, run: MeasuredRun, factors: dict[str, float]) -> dict[str, float]:
    """Returns each part's time at a factor of 1, over the run's time."""
    model = MemoryModel(run.estimate.shape, run.layout)

    def seconds(changed: dict[str, float]) -> float:
        fields: dict[str, Any] = {f"{part}_factor": factor for part, factor in (factors | changed).items()}
        return TimeModel(model, replace(cluster, **fields)).step(run.estimate.stages).total

    return {part: (seconds({part: factors[part] + 0.01}) - seconds({})) / 0.01 / run.step_seconds for part in _PARTS}


def _memory_factor(run: MeasuredRun) -> float:
    memory = run.estimate.memories[run.stage]
    return max(((run.peak_mib or 0) * MIB - memory.static) / (memory.needed - memory.static), 0.5)
