"""The work of `msctx report`."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from msctx.diagnostics import MsctxError, SetupError, printable
from msctx.run.diagnose import configs_in
from msctx.run.logs.findings import LogFinding
from msctx.run.logs.folders import log_files
from msctx.run.logs.run import LoggedRun, NoSteps, read_run
from msctx.run.logs.series import Series
from msctx.run.logs.state import duration
from msctx.system.files import Pathlike, as_json
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile

if TYPE_CHECKING:
    from msctx.job import Job

_FOLLOW_SECONDS = 3
_TREND_LINES = 100


@dataclass(frozen=True)
class ReportResult:
    """How far a job has come, how fast it goes, and what is wrong with it."""

    step: int
    total_steps: int | None
    state: str  # ended well, still running, stopped or failed
    summary: str
    findings: tuple[LogFinding, ...]
    series: Series = field(repr=False)
    seconds_left: float | None = None
    loss: float | None = None  # the mean of the last lines
    earlier_loss: float | None = None  # the mean of as many lines before those
    step_seconds: float | None = None
    tokens_per_second_per_device: float | None = None
    time_spent: Mapping[str, float] | None = None
    mfu: float | None = None
    device: str | None = None
    estimated_step_seconds: float | None = None
    assumptions: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return self.state == "ended well"

    @property
    def goodput(self) -> float | None:
        return self.time_spent["steps"] / sum(self.time_spent.values()) if self.time_spent else None

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "series"}
        fields |= {"finished": self.finished, "goodput": self.goodput, "restarts": self.series.restarts}
        return as_json(fields | {"findings": list(map(vars, self.findings))})

    def lines(self) -> Iterator[str]:
        left = f"; about {duration(self.seconds_left)} of steps are left" if self.seconds_left else ""
        yield self.summary + left
        if self.loss is not None:
            yield f"loss: {self.loss:.4g}" + ("" if self.earlier_loss is None else f", after {self.earlier_loss:.4g}")
        if self.step_seconds is not None:
            estimate = self.estimated_step_seconds
            yield f"step time: {self.step_seconds:.4g} s" + (f"; `estimate` gives {estimate:.3g} s" if estimate else "")
        if self.tokens_per_second_per_device:
            mfu = f"; MFU {self.mfu:.1%} of a {self.device}" if self.mfu else ""
            yield f"speed: {self.tokens_per_second_per_device:,.0f} tokens a second on each device{mfu}"
        if self.time_spent:
            parts = (f"{name} {duration(seconds)}" for name, seconds in self.time_spent.items() if seconds >= 0.5)
            yield f"goodput: {self.goodput:.1%} ({', '.join(parts)})"
        yield from (f"note: {each}" for each in self.assumptions)
        yield from (f"finding[{each.code}]: {each.message}" for each in self.findings)


@dataclass(frozen=True)
class ReportOptions:
    config: Pathlike | None = None
    device: str | None = None
    plot: Pathlike | None = None
    save: Pathlike | None = None
    force: bool = False
    follow: bool = False


def report_on_logs(places: tuple[Path, ...], options: ReportOptions, messenger: Messenger) -> ReportResult:
    inputs = _inputs(places, options.config) if options.plot or options.save else []
    plot_file = OutputFile(options.plot, "report --plot", options.force, inputs) if options.plot else None
    run_file = OutputFile(options.save, "report --save", options.force, inputs) if options.save else None
    for run in _runs(places, messenger, follow=options.follow):
        job, remark = _job_of(options.config, places, options.device, run)
        result = _from_logs(run)
        result = _with_config(result, job) if job else replace(result, assumptions=remark)
        if plot_file:
            from msctx.run.logs.page import page

            plot_file.write_text(page(run.series, map(printable, result.lines())))
        if options.follow and result.state == "still running":
            messenger.note("\n".join(result.lines()) + "\n")
    if run_file:
        from msctx.sizing.measurements import save_run

        if not (job and result.step_seconds):
            raise SetupError("--save needs a step time in the logs, and the job's config; give that with --config")
        save_run(run_file, job, result.step_seconds, run.series.peak_mib, run.rank)
    return result


def _inputs(places: tuple[Path, ...], config: Pathlike | None) -> list[Pathlike]:
    from msctx.config import read_config
    from msctx.config.paths import input_files

    files: list[Pathlike] = [*log_files(places), *configs_in(places)]
    return [*files, *input_files(read_config(config))] if config else files


def _runs(places: tuple[Path, ...], messenger: Messenger, *, follow: bool) -> Iterator[LoggedRun]:
    """Yields the run whenever it has changed. Reading takes at most a tenth of the time."""
    messenger.status("reading the logs")
    shown = None
    while True:
        started = time.monotonic()
        try:
            run = read_run(places)
        except NoSteps as error:
            if not (follow and error.is_running):
                raise
            messenger.status("waiting for the first step")
        else:
            messenger.status("")
            has_ended = run.diagnosis.state.name != "still running"
            if has_ended or run.series.number != shown:
                yield run
            shown = run.series.number
            if has_ended or not follow:
                return
        time.sleep(max(_FOLLOW_SECONDS, 9 * (time.monotonic() - started)))


def _from_logs(run: LoggedRun) -> ReportResult:
    series = run.series
    state = run.diagnosis.state
    cause = run.diagnosis.cause
    total = series.last and series.last.total
    seconds = series.seconds.median()
    losses = series.loss.values
    lines = min(max(len(losses) // 10, 1), _TREND_LINES)
    recent = losses[-lines:]
    earlier = [each for each in losses[-2 * lines : -lines] if isfinite(each)]
    now = series.seconds.median(last=_TREND_LINES)
    is_unfinished = total and now and state.name != "ended well"
    rate = series.samples_per_second.median()
    batch = series.facts.get("global_batch")
    length = series.facts.get("sequence")
    rate = rate or (batch / run.ranks / seconds if batch and seconds else None)
    return ReportResult(
        step=series.number,
        total_steps=total or None,
        state=state.name,
        summary=f"{state.message}: {cause.message}" if cause else state.message,
        findings=run.findings,
        series=series,
        seconds_left=max((total or 0) - series.number, 0) * (now or 0) if is_unfinished else None,
        loss=sum(recent) / len(recent) if recent else None,
        earlier_loss=fmean(earlier) if earlier else None,
        step_seconds=seconds,
        tokens_per_second_per_device=rate * length if rate and length else None,
        time_spent=series.time_spent(),
    )


def _job_of(
    given: Pathlike | None, places: tuple[Path, ...], device: str | None, run: LoggedRun
) -> tuple["Job | None", tuple[str, ...]]:
    """A config that was only found beside the logs may be unusable: that gives a remark instead."""
    path = given or next(iter(configs_in(places)), None)
    if path is None:
        return None, ("MFU needs the job's config; give it with --config",)
    from msctx.config.loading import load_config, with_own_settings
    from msctx.dialects import make_job

    try:
        job = make_job(with_own_settings(load_config(path), device=device))
        return make_job(job.config, run.ranks) if run.ranks > job.world_size else job, ()
    except MsctxError as error:
        if given:
            raise
        return None, (f"{path} is not used: {error}",)


def _with_config(result: ReportResult, job: "Job") -> ReportResult:
    from msctx.config import UnknownValue
    from msctx.sizing.cluster import cluster_of
    from msctx.sizing.estimate import estimate
    from msctx.sizing.speed import operations_per_token

    if not (result.step_seconds and job.task.is_whole):
        return result
    cluster = cluster_of(job)
    notes = []
    if not (job.hardware.device.given or job.hardware.tflops.given):
        notes.append(f"the chip is taken to be a {cluster.device}; name yours with --device")
    try:
        samples = job.global_batch / job.world_size / result.step_seconds
        printed = result.series.samples_per_second.median()
        if printed and abs(printed / samples - 1) > 0.05:
            notes.append(
                f"the config gives {samples:.3g} samples a second on each device, and the log's {printed:.3g} counts"
            )
        tokens = (printed or samples) * job.model.sequence.value
        result = replace(result, tokens_per_second_per_device=tokens)
        sized = estimate(job)
    except (MsctxError, UnknownValue) as error:
        reason = f"`{error}` has no usable value" if isinstance(error, UnknownValue) else str(error)
        return replace(result, assumptions=(f"there is no MFU: {reason}",))
    mfu = tokens * operations_per_token(sized.shape) / (cluster.tflops * 1e12)
    return replace(
        result, mfu=mfu, device=cluster.device, estimated_step_seconds=sized.time.total, assumptions=tuple(notes)
    )
