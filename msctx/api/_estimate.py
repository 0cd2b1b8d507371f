from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from msctx.api._cluster import calibrated, cluster_settings, naming_missing_values, sized
from msctx.api._common import Overrides, as_json, rule_names
from msctx.config import Source, read_config
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.rules import BESIDE_THE_LAYOUT
from msctx.rules.target import Target, checked_job, read_target
from msctx.sizing import estimate as sizing
from msctx.sizing.memory import MIB, Memory
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress

# A limit above the card's is reported by `check`; here the smaller of the two is the cap.
_NOT_FOR_ESTIMATES = ("will-not-fit", "memory-limit", "missing-file", "missing-path")


@dataclass(frozen=True)
class Estimated:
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
        facts: dict[str, object] = {"fits": self.fits, "verdict": result.verdict, "step_seconds": result.time.total}
        facts |= {f"{name}_seconds": seconds for name, seconds in asdict(result.time).items()}
        facts |= {
            "device": result.cluster.device,
            "cap_mib": result.cap_mib,
            "parameters": result.shape.parameters,
            "least_mib": round(result.least_mib),
            "most_mib": round(result.most_mib),
            "compared_with_dry_run": result.is_compared,
            "assumptions": result.assumptions,
            "measured": self.measured,
        }
        return as_json(facts | {"serving": result.serving and asdict(result.serving), "stages": self.stages})


@naming_missing_values()
def estimate(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    overrides: Overrides = None,
    world_size: int | None = None,
    global_batch: int | None = None,
    ignore: Iterable[str] = (),
    task: str | None = None,
    seq_length: int | None = None,
    device: str | None = None,
    nodes: int | None = None,
    devices_per_node: int | None = None,
    memory_cap: str | None = None,
    detect: bool = False,
    measured: Pathlike | Iterable[Pathlike] = (),
    progress: Progress = None,
) -> Estimated:
    """Estimate each stage's memory, and the time of a step. `file` is a config, or the folder of a model."""
    messenger = Messenger(progress)
    source = read_target(file, script, {}, messenger).config if script or file is None else file
    values = cluster_settings(device, nodes, devices_per_node, detect=detect) | dict(overrides or {})
    values, notes = calibrated(measured, source, values, messenger)
    given = sized(source, values, world_size, global_batch, ignore, task, seq_length, memory_cap)
    of_starter = BESIDE_THE_LAYOUT if given.is_folder else ()
    target = Target(read_config(given.config, given.overrides))
    job = checked_job(target, given.world_size, [*rule_names(ignore), *_NOT_FOR_ESTIMATES, *of_starter], messenger)
    if global_batch not in (None, job.global_batch):
        advice = "`msctx search --global-batch` finds a layout for another"
        raise MsctxError(f"this job has a global batch of {job.global_batch}, not {global_batch}; {advice}")
    return Estimated(job, sizing.estimate(job), notes)


def _figures(memory: Memory) -> dict[str, int]:
    sizes = {
        "static": memory.static,
        "peak": memory.peak,
        "needed": memory.needed,
        "weights": memory.weights,
        "gradients": memory.accumulator,
        "optimizer": memory.moments,
        "cache": memory.cache,
    }
    return {f"{name}_mib": round(size / MIB) for name, size in (sizes | {"activations": memory.passes}).items()}
