"""What must change so that a job still loads its weights in another layout."""

from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.job.sections import Changes
from msctx.rules.topics.checkpoints import is_wiped, strategy_beside


def changes_to_load(old: Job, new: Job) -> Changes:
    """Raises MsctxError where only the user can keep the strategy of the old layout from being deleted."""
    checkpoints = new.checkpoints
    if not new.weights or not checkpoints.in_rank_folders or not new.task.trains or _holds_the_same(old, new):
        return {}
    changes: Changes = {checkpoints.reshard: True}
    if new.model.tuning.section.if_known():
        changes[checkpoints.lists_only_trainable] = False
    if (beside := strategy_beside(new)) is None:  # whole weights
        return changes
    strategy = checkpoints.source_strategy.if_known() or beside
    if is_wiped(new, strategy):
        raise MsctxError(
            f"this job loads {new.weights.name}, which is split for its old layout. Resharding would first delete "
            f"{strategy}, which describes that layout: copy it out of {new.task.output_dir.value}, and add "
            f"`--set {checkpoints.source_strategy.key}=THE_COPY`"
        )
    return changes | {checkpoints.source_strategy: strategy}


def _holds_the_same(old: Job, new: Job) -> bool:
    """Whether each rank has the same slices of the same weights as before."""

    def slices(job: Job) -> tuple[object, ...]:
        layout = job.layout
        sharding = (bool(layout.optimizer_level), layout.shard_size, layout.whole_vocabulary)
        return layout.mesh, layout.interleave, job.pipeline.offset.value, sharding, job.parallelism.enabled.value

    return slices(old) == slices(new)
