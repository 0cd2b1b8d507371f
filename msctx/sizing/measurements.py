"""Files of measurements: the rates from `measure`, and the runs from `report --save`."""

import json
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msctx.config import read_config
from msctx.diagnostics import MsctxError, SetupError
from msctx.dialects import make_job
from msctx.job import Job
from msctx.sizing.calibration import MeasuredRun, Measurement
from msctx.sizing.cluster import device_name
from msctx.sizing.estimate import estimate
from msctx.system.files import as_json, json_text, write_json
from msctx.system.outputs import OutputFile

VERSION = 1


def save_run(output: OutputFile, job: Job, step_seconds: float, peak_mib: int | None, rank: int) -> None:
    """The file includes the model's config.json, so that it is of use on another machine."""
    run = {"config": job.config.to_dict(), "model": job.model.config_json}
    figures = {"world_size": job.world_size, "step_seconds": step_seconds, "peak_mib": peak_mib, "rank": rank}
    device = job.hardware.device.value if job.device.target.value == "Ascend" else job.device.target.value
    stored = {"version": VERSION, "device": device, "run": run | figures}
    output.write_text(json_text(as_json(stored)), copy_of=job.config.files)


def read_measurement(path: str) -> Measurement:
    try:
        stored = json.loads(Path(path).read_bytes())
        if stored["version"] != VERSION:
            raise SetupError(f"{path} has version {stored['version']!r}, and this msctx reads {VERSION}; upgrade it")
        chip = str(stored.get("device") or "")
        device = device_name(chip) or chip or None
        if "run" in stored:
            return Measurement(path, device, run=None if device == "CPU" else _run(path, stored["run"]))
        sums = [each for each in stored["collectives"] if each["name"] == "all-reduce" and each["correct"]]
        return Measurement(
            path,
            device,
            tflops=[_positive(each["tflops"]) for each in stored["ranks"]],
            free_mib=[_positive(each["free_mib"]) for each in stored["ranks"] if each.get("free_mib")],
            all_reduces={each["place"]: (len(each["ranks"]), _positive(each["gigabytes_per_second"])) for each in sums},
        )
    except OSError as error:
        raise SetupError(f"--measured {path} cannot be read: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        advice = "give a file that `msctx measure` or `msctx report --save` wrote"
        raise SetupError(
            f"--measured {path} is not a measurement ({type(error).__name__}: {error}); {advice}"
        ) from error


def _run(path: str, stored: dict[str, Any]) -> MeasuredRun:
    with TemporaryDirectory(prefix="msctx-") as folder:
        job = make_job(read_config(stored["config"]), int(stored["world_size"]))
        # Its shape and its memory are the same on any chip, even on one that has no figures.
        values: dict[str, Any] = {each.key: None for each in (job.hardware.device, *job.hardware.factors)}
        if stored["model"]:
            write_json(Path(folder, "config.json"), stored["model"])
            values[job.checkpoints.model_folder.key] = folder
        job = job.with_values(values)
        try:
            sized = estimate(job)
        except MsctxError as error:
            raise SetupError(f"--measured {path} is a run that msctx cannot size: {error}") from error
    peak = stored["peak_mib"] and _positive(stored["peak_mib"])
    return MeasuredRun(
        job.layout, sized, _positive(stored["step_seconds"]), peak, job.mesh.index("pp", int(stored["rank"]))
    )


def _positive(number: float) -> float:
    if not 0 < number < inf:
        raise ValueError(f"{number} is not a positive number")
    return number
