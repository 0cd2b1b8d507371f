"""One job, written in another dialect. Each key of the old config is either carried over or listed."""

from msctx.authoring.migration.from_legacy import from_legacy
from msctx.authoring.migration.from_pynative import from_pynative
from msctx.authoring.migration.move import Move
from msctx.authoring.migration.to_pynative import to_pynative
from msctx.config.tree import Tree
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.job.layout import Layout
from msctx.job.mesh import Mesh

TARGETS = ("mcore", "pynative")
_ROUTES = {
    ("legacy", "mcore"): (from_legacy,),
    ("legacy", "pynative"): (from_legacy, to_pynative),
    ("mcore", "pynative"): (to_pynative,),
    ("pynative", "mcore"): (from_pynative,),
}


def migrated(job: Job, target: str, world_size: int) -> tuple[Job, list[Move]]:
    """Raises MsctxError for a job that the target cannot train."""
    if job.dialect.name == target:
        raise MsctxError(f"this is a {target} config already")
    if (job.dialect.name, target) not in _ROUTES:
        raise MsctxError("this config describes no model of MindFormers, so there is nothing to migrate")
    if not job.task.trains:
        raise MsctxError("only training can be migrated; for a prediction, use `msctx init --task predict`")
    moves = []
    for step in _ROUTES[job.dialect.name, target]:
        moves.append(Move(job, world_size))
        job = step(moves[-1])
    return job, moves


def new_pynative_file(job: Job, global_batch: int) -> Tree:
    """Migrates a new mcore config that has no layout yet, as if one rank took the whole batch."""
    on_one_rank = job.changed(job.changes_for(Layout(Mesh(), micro_batches=global_batch, optimizer_level=1)))
    return migrated(on_one_rank, "pynative", 1)[0].config.to_dict()
