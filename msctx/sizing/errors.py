"""The error for a job that cannot be sized."""

from msctx.diagnostics import MsctxError
from msctx.job import Job


class NotUnderstood(MsctxError):
    """No number is better than a wrong one."""

    @classmethod
    def because(cls, obstacle: str, job: Job) -> "NotUnderstood":
        # A dry run cannot plan memory for the dynamic shapes of inference.
        advice = "; `msctx rehearse --memory` measures it" if job.task.trains and job.task.trainer.given else ""
        return cls(f"no estimate: {obstacle}{advice}")
