"""The resolved job: what every rule, estimate and plan reads."""

from msctx.job.job import Job, communicates, make_job

__all__ = ["Job", "communicates", "make_job"]
