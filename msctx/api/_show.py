import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msctx.api._common import Overrides, as_json, require_counts, rule_names
from msctx.config import Source
from msctx.config.tree import leaves
from msctx.diagnostics import Diagnostic
from msctx.host.process import forecast_process
from msctx.job import Job
from msctx.job.mesh import AXES
from msctx.rules import check_job
from msctx.rules.target import checked, job_of, read_target, require_ranks
from msctx.run.resume.preview import as_if_resumed
from msctx.runtime.plan import Plan, make_plan
from msctx.system.messages import Messenger, Progress


@dataclass(frozen=True)
class Shown:
    plan: Plan
    values: Mapping[str, object]  # the final ones, by dotted key
    origins: Mapping[str, str]
    groups: Mapping[str, list[int]]
    notes: tuple[Diagnostic, ...]

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        values = {"context": plan.context, "auto_parallel": plan.auto_parallel, "origins": self.origins}
        steps = {"steps": [step.to_json() for step in plan.steps], "notes": [note.to_json() for note in self.notes]}
        return as_json(
            {"rank": plan.process.rank, "world_size": plan.job.world_size, **values, "groups": self.groups, **steps}
        )


def show(
    file: Source | None = None,
    *,
    script: Sequence[str] = (),
    rank: int = 0,
    overrides: Overrides = None,
    world_size: int | None = None,
    ignore: Iterable[str] = (),
    resume: bool = False,
    progress: Progress = None,
) -> Shown:
    """What `build_context` will do on one rank."""
    require_counts(world_size=world_size)
    require_counts(0, rank=rank)
    messenger = Messenger(progress)
    job = job_of(read_target(file, script, overrides, messenger), world_size, rule_names(ignore))
    with as_if_resumed(job, messenger, resume=resume) as job:
        return _shown(checked(job, messenger), rank)


def _shown(job: Job, rank: int) -> Shown:
    require_ranks(job, [rank])
    process = forecast_process(os.environ, rank, job.world_size, launched=job.parallelism.enabled.value)
    plan = make_plan(job, process, os.environ)
    values = dict(leaves({"context": plan.context, "parallel": plan.auto_parallel}))
    origins = {
        key: str(job.config.origin(key)) if job.config[key] == value else "derived" for key, value in values.items()
    }
    notes = (*(each for each in check_job(job).diagnostics if each.severity == "note"), *plan.notes)
    return Shown(plan, values, origins, {axis: job.mesh.group(axis, plan.rank) for axis in AXES}, notes)
