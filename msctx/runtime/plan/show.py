"""The work of `msctx show`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msctx.config.tree import leaves
from msctx.diagnostics import Diagnostic
from msctx.host.process import forecast_process
from msctx.job import Job
from msctx.job.mesh import AXES
from msctx.rules import check_job
from msctx.rules.target import require_ranks
from msctx.runtime.plan import Plan, make_plan
from msctx.system.files import as_json


@dataclass(frozen=True)
class ShowResult:
    """One rank's plan, with the final value of each setting and where it came from."""

    plan: Plan
    values: Mapping[str, object]  # the final ones, by dotted key
    origins: Mapping[str, str]
    groups: Mapping[str, list[int]]
    notes: tuple[Diagnostic, ...]

    def to_dict(self) -> dict[str, Any]:
        return as_json(
            {
                "rank": self.plan.process.rank,
                "world_size": self.plan.job.world_size,
                "context": self.plan.context,
                "auto_parallel": self.plan.auto_parallel,
                "origins": self.origins,
                "groups": self.groups,
                "steps": [step.to_json() for step in self.plan.steps],
                "notes": [note.to_json() for note in self.notes],
            }
        )


def show_rank(job: Job, rank: int) -> ShowResult:
    require_ranks(job, [rank])
    process = forecast_process(os.environ, rank, job.world_size, launched=job.parallelism.enabled.value)
    plan = make_plan(job, process, os.environ)
    values = dict(leaves({"context": plan.context, "parallel": plan.auto_parallel}))
    origins = {
        key: str(job.config.origin(key)) if job.config[key] == value else "derived" for key, value in values.items()
    }
    notes = (*(each for each in check_job(job).diagnostics if each.severity == "note"), *plan.notes)
    return ShowResult(plan, values, origins, {axis: job.mesh.group(axis, plan.rank) for axis in AXES}, notes)
