"""The work of `msctx report`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from msctx.diagnostics import MsctxError, SetupError, some_of
from msctx.run.logs.findings import LogFinding
from msctx.run.logs.folders import log_files
from msctx.run.logs.jobs import JobOfLogs
from msctx.run.logs.places import Places, places_of
from msctx.run.logs.progress import LOOKED_FOR
from msctx.run.logs.series import Series
from msctx.run.logs.state import duration
from msctx.run.logs.verdict import Verdict, judge
from msctx.system.files import Pathlike, as_json
from msctx.system.messages import Messenger
from msctx.system.outputs import OutputFile

if TYPE_CHECKING:
    from msctx.job import Job

_FOLLOW_SECONDS = 3
_TREND_LINES = 100
_HIGHEST_MFU = 0.85
_ANOTHER_JOB = "there is no MFU, since the config or the chip is not this job's"


@dataclass(frozen=True)
class ReportResult:
    """How far a job has come, how fast it goes, and what is wrong with it."""

    step: int
    total_steps: int | None
    state: str  # ended well, still running, stopped, failed or cannot tell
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
    loss_lines: int = 0  # of which `loss` is the mean
    evidence: tuple[str, ...] = ()  # that was used
    not_read: tuple[str, ...] = ()  # files beside the logs
    exit_status: int = 0

    @property
    def finished(self) -> bool:
        return self.state == "ended well"

    @property
    def goodput(self) -> float | None:
        return self.time_spent["steps"] / sum(self.time_spent.values()) if self.time_spent else None

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("series", "exit_status")}
        fields |= {"finished": self.finished, "goodput": self.goodput, "restarts": self.series.restarts}
        return as_json(fields | {"findings": list(map(vars, self.findings))})

    @property
    def headline(self) -> str:
        return self.summary + (f"; about {duration(self.seconds_left)} of steps are left" if self.seconds_left else "")

    def figures(self) -> Iterator[tuple[str, str, str]]:
        """Yields the name of each, its value, and what explains that."""
        if self.loss is not None:
            yield "loss", f"{self.loss:.4g}", self._trend()
        if self.step_seconds is not None:
            estimate = self.estimated_step_seconds
            yield (
                "step time",
                f"{self.step_seconds:.4g} s",
                f"against {estimate:.3g} s from `estimate`" if estimate else "",
            )
        if self.tokens_per_second_per_device:
            yield "speed", f"{self.tokens_per_second_per_device:,.0f} tokens/s", "on each device"
        if self.mfu:
            yield "MFU", f"{self.mfu:.1%}", f"of the peak of a {self.device}"
        if self.time_spent:
            parts = (f"{name} {duration(seconds)}" for name, seconds in self.time_spent.items() if seconds >= 0.5)
            yield "goodput", f"{self.goodput:.1%}", f"of the time went into steps that were kept: {', '.join(parts)}"

    def _trend(self) -> str:
        if self.earlier_loss is None:
            return ""
        if self.loss_lines == 1:
            return f"at the last logged step; {self.earlier_loss:.4g} at the one before"
        return f"on average in the last {self.loss_lines} logged steps; {self.earlier_loss:.4g} in those before them"

    def notes(self) -> Iterator[str]:
        yield from self.assumptions
        if self.not_read:
            yield f"not read: {some_of(self.not_read)}"
        yield f"this is from {', and '.join(self.evidence)}"

    def lines(self) -> Iterator[str]:
        yield self.headline
        yield from (f"{name}: {value} {explanation}".rstrip() for name, value, explanation in self.figures())
        yield from (f"note: {each}" for each in self.notes())
        yield from (f"finding[{each.code}]: {each}" for each in self.findings)


@dataclass(frozen=True)
class ReportOptions:
    config: Pathlike | None = None
    device: str | None = None
    plot: Pathlike | None = None
    save: Pathlike | None = None
    force: bool = False
    follow: bool = False


def report_on_logs(paths: tuple[Path, ...], options: ReportOptions, messenger: Messenger) -> ReportResult:
    inputs = _inputs(places_of(paths), options.config) if options.plot or options.save else []
    plot_file = OutputFile(options.plot, "report --plot", options.force, inputs) if options.plot else None
    run_file = OutputFile(options.save, "report --save", options.force, inputs) if options.save else None
    for verdict, remarks in _verdicts(paths, options, messenger):
        result = _from_logs(verdict)
        result = _with_config(result, verdict.job) if verdict.job else replace(result, assumptions=remarks)
        if verdict.series.last and verdict.series.last.in_epoch is None:
            result = replace(result, assumptions=(*result.assumptions, "these lines have no step, so they are counted"))
        if not verdict.series.last:
            result = replace(result, assumptions=(f"these logs have no step; msctx looks for {LOOKED_FOR}",))
        if plot_file:
            from msctx.run.logs.page import page

            plot_file.write_text(page(result))
        if options.follow and verdict.state.may_go_on:
            messenger.note("\n".join(result.lines()) + "\n")
    if run_file:
        from msctx.sizing.measurements import save_run

        if not (verdict.job and result.step_seconds):
            raise SetupError("--save needs a step time in the logs, and the job's config; give that with --config")
        if difference := next((each for each in result.assumptions if each.startswith(_ANOTHER_JOB)), None):
            raise SetupError(f"nothing is saved: {difference}")
        save_run(run_file, verdict.job, result.step_seconds, verdict.series.peak_mib, verdict.rank)
    return result


def _inputs(places: Places, config: Pathlike | None) -> list[Pathlike]:
    from msctx.config import read_config
    from msctx.config.paths import input_files

    files: list[Pathlike] = [*log_files(places.logs), *places.configs]
    named = config or places.config
    return [*files, *input_files(read_config(named))] if named else files


def _verdicts(
    paths: tuple[Path, ...], options: ReportOptions, messenger: Messenger
) -> Iterator[tuple[Verdict, tuple[str, ...]]]:
    """Yields the verdict whenever it has changed, with remarks on the config. Reading takes a tenth of the time."""
    messenger.status("reading the logs")
    shown = None
    while True:
        started = time.monotonic()
        places = places_of(paths)
        job_for = JobOfLogs(places, options.config, options.device)
        verdict = judge(places, job_for)
        waits = options.follow and verdict.state.may_go_on
        if verdict.series.last:
            messenger.status("")
            if not waits or verdict.series.number != shown:
                yield verdict, job_for.remarks
            shown = verdict.series.number
        elif waits:
            messenger.status("waiting for the first step")
        else:
            yield verdict, ()
        if not waits:
            return
        time.sleep(max(_FOLLOW_SECONDS, 9 * (time.monotonic() - started)))


def _from_logs(run: Verdict) -> ReportResult:
    series = run.series
    state = run.state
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
        loss_lines=lines,
        evidence=run.evidence,
        not_read=tuple(map(str, run.not_read)),
        exit_status=run.exit_status,
    )


def _why_of_another_job(result: ReportResult, job: "Job") -> str | None:
    facts = result.series.facts
    with suppress(LookupError):
        stated = {"sequence": job.model.sequence.if_known(), "vocabulary": job.model.vocab.if_known()}
        for name, value in stated.items():
            if value and facts.get(name, value) != value:
                return f"its {name} is {value:,}, and the log's {facts[name]:,}"
    if result.mfu and result.mfu > _HIGHEST_MFU:
        return f"it would give an MFU of {result.mfu:.0%} on a {result.device}"
    return None


def _with_config(result: ReportResult, job: "Job") -> ReportResult:
    from msctx.config import UnknownValue
    from msctx.sizing.cluster import cluster_of
    from msctx.sizing.estimate import estimate
    from msctx.sizing.speed import operations_per_token

    if not (result.step_seconds and job.task.is_whole):
        return result
    of_logs = result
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
    if not (cluster.is_specified or job.hardware.tflops.given):
        reason = f"the peak of a {cluster.device} is not known; set `msctx.cluster.tflops`"
        return replace(result, assumptions=(f"there is no MFU: {reason}",))
    mfu = tokens * operations_per_token(sized.shape) / (cluster.tflops * 1e12)
    sized_result = replace(result, mfu=mfu, device=cluster.device, estimated_step_seconds=sized.time.total)
    if difference := _why_of_another_job(sized_result, job):
        return replace(of_logs, assumptions=(f"{_ANOTHER_JOB}: {difference}",))
    return replace(sized_result, assumptions=tuple(notes))
