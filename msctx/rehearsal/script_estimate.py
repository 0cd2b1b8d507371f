"""The work of `msctx estimate FILE -- SCRIPT`: one rehearsal finds the peak, and one what a step does."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from msctx.authoring.sized_job import ClusterOptions, SizedJob, SizingOptions, sized_job
from msctx.config import Source
from msctx.diagnostics import MsctxError, UsageError
from msctx.host.versions import mindspore_release
from msctx.job import Job
from msctx.rehearsal.command import run_rehearsal
from msctx.rehearsal.options import RehearsalOptions
from msctx.rehearsal.result import RankResult
from msctx.rules.target import checked, job_of, read_target
from msctx.sizing.cluster import Cluster, cluster_of, memory_cap_mib
from msctx.sizing.memory import MIB
from msctx.sizing.script import StepProfile
from msctx.sizing.speed import StepTime
from msctx.system.files import as_json
from msctx.system.messages import Messenger

TIME_IS_UNCOMPARED = "the time leaves out the host's work for each operator, and has not been compared with a device"

_SIZES = ("weights", "gradients", "optimizer", "activations")
_MOST_CALLS = 64  # of one compiled function. A step that is compiled as a whole shows no optimizer that ends it


@dataclass(frozen=True)
class ScriptEstimateResult:
    """What each network of a script holds on rank 0, the time of a step, and whether the job fits."""

    job: Job
    cluster: Cluster
    profile: StepProfile
    peak_mib: int  # in the dry run, without fragmentation
    needed_mib: float  # with it
    cap_mib: float
    assumptions: tuple[str, ...] = ()
    measured: tuple[str, ...] = ()

    @property
    def verdict(self) -> Literal["fits", "tight", "too large"]:
        """Tight: only fragmentation takes it above the cap."""
        if self.needed_mib <= self.cap_mib:
            return "fits"
        return "tight" if self.peak_mib <= self.cap_mib else "too large"

    @property
    def fits(self) -> bool:
        return self.verdict != "too large"

    @property
    def time(self) -> StepTime:
        return self.profile.time_on(self.cluster)

    @property
    def networks(self) -> list[dict[str, Any]]:
        rows = []
        for network in map(asdict, self.profile.networks):
            sizes = {f"{name}_mib": round(network.pop(name) / MIB) for name in _SIZES}
            del network["detail"]
            rows.append(network | sizes)
        return rows

    def to_dict(self) -> dict[str, Any]:
        return as_json(
            {
                "fits": self.fits,
                "verdict": self.verdict,
                "step_seconds": self.time.total,
                **{f"{name}_seconds": seconds for name, seconds in asdict(self.time).items()},
                "device": self.cluster.device,
                "cap_mib": self.cap_mib,
                "parameters": sum(each.parameters for each in self.profile.networks),
                "peak_mib": self.peak_mib,
                "needed_mib": round(self.needed_mib),
                "assumptions": self.assumptions,
                "measured": self.measured,
                "networks": self.networks,
            }
        )


def estimate_script(
    source: Source, script: Sequence[str], options: SizingOptions, cluster: ClusterOptions, messenger: Messenger
) -> ScriptEstimateResult:
    given = sized_job(source, options, cluster, messenger)
    job = checked(script_job(given, script, options, messenger), messenger)
    profile = profile_of(job, script, messenger)
    weighed = weigh(job, script, messenger)
    assert weighed.peak_mib is not None and weighed.needed_mib is not None
    hardware = cluster_of(job)
    static = sum(each.weights + each.optimizer for each in profile.networks) / MIB
    needed = weighed.needed_mib + (weighed.needed_mib - static) * (hardware.memory_factor - 1)
    assumptions = [TIME_IS_UNCOMPARED]
    if not profile.memory.passes:
        assumptions.append("the script ran only one step, so its activations are too high and its peak may be too low")
    cap = memory_cap_mib(job)
    return ScriptEstimateResult(job, hardware, profile, weighed.peak_mib, needed, cap, (*assumptions,), given.measured)


def script_job(given: SizedJob, script: Sequence[str], options: SizingOptions, messenger: Messenger) -> Job:
    if options.global_batch:
        raise UsageError("a script chooses its own batch; leave --global-batch out")
    target = read_target(given.config, script, given.overrides, messenger, runs=True)
    ignored = [*options.ignore, "missing-path", "memory-limit"]
    return job_of(target, given.world_size, ignored, mindspore=mindspore_release())


def profile_of(job: Job, script: Sequence[str], messenger: Messenger) -> StepProfile:
    result = _rehearsed(job, script, "operations", messenger)
    report = json.loads(Path(str(result.log)).with_name("report.json").read_bytes())
    if not report.get("is_eager"):
        raise MsctxError(
            "no estimate: the script must call `msctx.build_context`, with `mode: PYNATIVE_MODE`; "
            "in graph mode, `msctx rehearse --memory` measures it"
        )
    if report["mesh"] != str(job.mesh):
        raise MsctxError(
            f"no estimate: the script has set up {report['mesh']}, not {job.mesh}; "
            "let it call `msctx.build_context()` with no argument"
        )
    return StepProfile.from_json(report["profile"])


def weigh(job: Job, script: Sequence[str], messenger: Messenger) -> RankResult:
    """Nothing is counted here, since counting would raise the peak."""
    return _rehearsed(job, script, "memory", messenger)


def _rehearsed(
    job: Job, script: Sequence[str], watches: Literal["memory", "operations"], messenger: Messenger
) -> RankResult:
    """A rank that has a peak has run, even if that peak is above the cap."""
    options = RehearsalOptions(script=script, ranks=[0], memory=True, steps=_MOST_CALLS, watches=watches)
    (result,) = run_rehearsal(job, options, messenger)
    if result.peak_mib is None:
        lines = ["no estimate: the script fails in a rehearsal:", result.error, result.source, f"log: {result.log}"]
        raise MsctxError("\n".join(filter(None, lines)))
    return result
