"""An earlier home of Job, from which rules outside msctx import it."""

from msctx.job import Job as Job
