"""The config of the job whose logs are read."""

from typing import TYPE_CHECKING

from msctx.diagnostics import MsctxError
from msctx.run.logs.places import Places
from msctx.system.files import Pathlike

if TYPE_CHECKING:
    from msctx.job import Job


class JobOfLogs:
    """Call it with the number of ranks that the logs show."""

    def __init__(self, places: Places, given: Pathlike | None, device: str | None = None) -> None:
        self._given = given
        self._path = given or next(iter(places.configs), None)
        self._device = device
        self.remarks: tuple[str, ...] = () if self._path else ("MFU needs the job's config; give it with --config",)

    def __call__(self, ranks: int) -> "Job | None":
        """A config that was only found beside the logs may be unusable: that gives a remark instead."""
        if self._path is None:
            return None
        from msctx.config.loading import load_config, with_own_settings
        from msctx.dialects import make_job

        try:
            job = make_job(with_own_settings(load_config(self._path), device=self._device))
            return make_job(job.config, ranks) if ranks > job.world_size else job
        except (MsctxError, LookupError) as error:
            if self._given:
                raise
            self.remarks = (f"{self._path} is not used: {error}",)
            return None
