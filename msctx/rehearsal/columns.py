"""The columns of a batch that a job's model takes, for a rehearsal that makes its own."""

from msctx.dialects.loaders import TOKEN_COLUMNS
from msctx.job import Job


def columns_of(job: Job) -> list[str]:
    if named := job.data.columns.if_known() or job.data.model_inputs.if_known():
        return list(named)
    if job.data.loader.mask_column:
        return [*TOKEN_COLUMNS, job.data.loader.mask_column]
    takes_masks = job.model.code.conversion or job.model.sliced_inputs.value
    return list(TOKEN_COLUMNS if takes_masks else TOKEN_COLUMNS[:2])
