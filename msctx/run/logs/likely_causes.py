"""What a job's config says of its findings."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from msctx.config import UnknownValue
from msctx.diagnostics import to_yaml
from msctx.job import Job
from msctx.rules import check_job
from msctx.run.logs.findings import LogFinding, ModelFacts

_OF_THE_MODEL = (
    "token-hidden",
    "weights-scrambled",
    "model-differs",
    "setting-lost",
    "frozen-weights-not-loaded",
    "nothing-to-finetune",
    "weight-shapes",
    "labels-shifted-twice",
    "prepared-data",
    "token-ids",
)
_OF_THE_UPDATE = ("lost-value", "unread-key", "schedule-length")
# For each finding, the rules whose diagnostics can explain it.
_RULES = {
    "worse-than-guessing": (*_OF_THE_MODEL, *_OF_THE_UPDATE),
    "starts-untrained": (*_OF_THE_MODEL, "unread-key"),
    "weights-not-loaded": _OF_THE_MODEL,
    "loss-zero": ("prepared-data", "token-ids", "data-columns"),
    "loss-climbs": _OF_THE_UPDATE,
    "loss-spike": _OF_THE_UPDATE,
    "loss-nan": ("token-ids", *_OF_THE_UPDATE),
    "resume-differs": ("nothing-to-resume", "unread-key"),
}
_OF_INSTABILITY = ("loss-nan", "loss-climbs", "loss-spike", "worse-than-guessing", "overflow")
_HIGH_RATE = 1e-3  # for all weights of a language model
_ONE_HOST = 8


def facts_of(job: Job | None, ranks: Iterable[int]) -> ModelFacts:
    """`ranks` are those whose logs are read."""
    if job is None or not job.task.is_whole:
        return ModelFacts()
    with suppress(UnknownValue):
        stages = {job.mesh.index("pp", rank) for rank in ranks if rank < job.mesh.size}
        return ModelFacts(job.model.vocab.if_known(), job.fine_tunes, len(stages) < job.mesh.pp)
    return ModelFacts()


def with_likely_cause(finding: LogFinding, job: Job | None) -> LogFinding:
    if job is None or not job.task.is_whole:
        return finding
    unchecked = replace(job.with_values({job.own.ignore.key: None}), uses_every_section=True)
    found = {each.code: each.message for each in reversed(check_job(unchecked).diagnostics)}
    of_rules = (f"{found[code]} ({code})" for code in _RULES.get(finding.code, ()) if code in found)
    with suppress(UnknownValue):
        return replace(finding, likely_cause=next(of_rules, None) or next(_of_settings(finding.code, job), None))
    return finding


def _of_settings(code: str, job: Job) -> Iterator[str]:
    skips = [each for each in job.checkpoints.saving.data_skips if each.if_known()]
    if code == "resume-differs" and skips:
        yield f"`{skips[0].key}` is {to_yaml(skips[0].value)}, so the data goes on from another place"
    if code == "save-failed" and job.world_size > _ONE_HOST:
        yield "with more than 8 ranks, MindFormers saves only in a folder that it knows to be shared"
    if code in _OF_INSTABILITY:
        yield from _of_instability(job)


def _of_instability(job: Job) -> Iterator[str]:
    dtype = job.model.compute_dtype
    schedule = next((each for each in job.components if each.role == "lr"), None)
    rate = schedule["learning_rate"] if schedule else None
    if dtype.if_known() in ("float16", "fp16"):
        yield f"`{dtype.key}` is float16, which overflows easily"
    if (
        rate
        and isinstance(rate.if_known(), float)
        and rate.value >= _HIGH_RATE * (10 if job.model.tuning.is_lora else 1)
    ):
        yield f"`{rate.key}` is {rate.value:g}, which is high"
    if schedule and not job.schedule.warmup_steps.if_known() and not job.schedule.warmup_ratio.if_known():
        yield "the learning rate has no warm-up"
