"""The typed job and what follows from it. Every rule, estimate and plan reads this, and no dialect's keys."""

from msctx.job.job import Job

__all__ = ["Job"]
