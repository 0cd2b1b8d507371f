"""The work of `msctx estimate`."""

from dataclasses import asdict, dataclass
from typing import Any

from msctx.authoring.sized_job import ClusterOptions, SizingOptions, sized_job
from msctx.config import Source, read_config
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.rules import BESIDE_THE_LAYOUT
from msctx.rules.target import Target, checked_job
from msctx.sizing import estimate as sizing
from msctx.sizing.memory import MIB, Memory
from msctx.system.files import as_json
from msctx.system.messages import Messenger

# A limit above the card's is reported by `check`; here the smaller of the two is the cap.
_NOT_FOR_ESTIMATES = ("will-not-fit", "memory-limit", "missing-file", "missing-path")


@dataclass(frozen=True)
class EstimateResult:
    """The memory of each stage, the time of a step, and whether the job fits."""

    job: Job
    estimate: sizing.Estimate
    measured: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.estimate.verdict != "too large"

    @property
    def stages(self) -> list[dict[str, int]]:
        pairs = zip(self.estimate.stages, self.estimate.memories, strict=True)
        return [
            {"stage": stage.index, "layers": stage.layers, "recomputed": stage.recomputed, **_figures(memory)}
            for stage, memory in pairs
        ]

    def to_dict(self) -> dict[str, Any]:
        result = self.estimate
        return as_json(
            {
                "fits": self.fits,
                "verdict": result.verdict,
                "step_seconds": result.time.total,
                **{f"{name}_seconds": seconds for name, seconds in asdict(result.time).items()},
                "device": result.cluster.device,
                "cap_mib": result.cap_mib,
                "parameters": result.shape.parameters,
                "least_mib": round(result.least_mib),
                "most_mib": round(result.most_mib),
                "compared_with_dry_run": result.is_compared,
                "assumptions": result.assumptions,
                "measured": self.measured,
                "serving": result.serving and asdict(result.serving),
                "stages": self.stages,
            }
        )


def estimate_job(
    source: Source, options: SizingOptions, cluster: ClusterOptions, messenger: Messenger
) -> EstimateResult:
    given = sized_job(source, options, cluster, messenger)
    ignored = [*options.ignore, *_NOT_FOR_ESTIMATES]
    if given.is_folder:  # the user has written nothing that these rules judge
        ignored += BESIDE_THE_LAYOUT
    target = Target(read_config(given.config, given.overrides))
    job = checked_job(target, given.world_size, ignored, messenger)
    if options.global_batch not in (None, job.global_batch):
        advice = "`msctx search --global-batch` finds a layout for another"
        raise MsctxError(f"this job has a global batch of {job.global_batch}, not {options.global_batch}; {advice}")
    return EstimateResult(job, sizing.estimate(job), given.measured)


def _figures(memory: Memory) -> dict[str, int]:
    sizes = {
        "static": memory.static,
        "peak": memory.peak,
        "needed": memory.needed,
        "weights": memory.weights,
        "gradients": memory.accumulator,
        "optimizer": memory.moments,
        "cache": memory.cache,
        "activations": memory.passes,
    }
    return {f"{name}_mib": round(size / MIB) for name, size in sizes.items()}
