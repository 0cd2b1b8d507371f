"""Files of measurements."""

import os

from msctx.files import write_json
from msctx.job import Job

VERSION = 1


def save_run(path: str | os.PathLike[str], job: Job, step_seconds: float, peak_mib: int | None) -> None:
    run = {
        "config": job.config.to_dict(),
        "world_size": job.world_size,
        "step_seconds": step_seconds,
        "peak_mib": peak_mib,
    }
    write_json(path, {"version": VERSION, "device": job.hardware.device.value, "run": run})
