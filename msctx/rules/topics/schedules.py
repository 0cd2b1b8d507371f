"""Schedules of the learning rate."""

from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER
from msctx.job import Job
from msctx.job.sections import Component
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import CORPUS, RATE


@rule(
    "error",
    bad={"lr_schedule.warmup_ratio": None},
    good={"lr_schedule.warmup_steps": 10},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def warmup(job: Job) -> Findings:
    """A schedule with a warm-up needs `warmup_steps` or `warmup_ratio`, and `warmup_epochs` needs the ratio too."""
    schedule = job.schedule
    if not job.registry.release.is_tested:
        return
    steps = schedule.warmup_steps
    ratio = schedule.warmup_ratio
    epochs = schedule.warmup_epochs
    if len(schedule.decay_starts) > 1 and not any(each.given for each in schedule.decay_starts):
        names = " or ".join(f"`{each.name}`" for each in schedule.decay_starts)
        yield Finding(schedule.section, f"{schedule.name} needs {names}", advice="add one")
    if epochs.if_known() and not ratio.if_known():
        yield Finding(epochs, "`warmup_epochs` needs a `warmup_ratio` above 0", advice="use `warmup_steps`")
    elif schedule.needs_warmup and not ratio.given:
        if not steps.given:
            yield Finding(schedule.section, f"{schedule.name} needs `warmup_steps` or `warmup_ratio`", {steps: 0})
        elif isinstance(steps.value, int) and steps.value < 0:
            yield Finding(steps, "`warmup_steps` cannot be negative", {steps: 0})


@rule(
    "error",
    bad={"grouped_lr_schedule": {"default": RATE}},
    good={"grouped_lr_schedule": None},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def unusable_schedule(job: Job) -> Findings:
    """`grouped_lr_schedule` needs both of its parts, and every schedule must take `total_steps`.

    The trainer passes that to each, and MindSpore's own schedules refuse it.
    """
    if not job.registry.release.is_tested:
        return
    for part in job.components:
        if part.role == "grouped_lr_schedule" and part.is_section:
            for name in (name for name in ("default", "grouped") if name not in part.whole.value):
                yield Finding(part.whole, f"`{part.key}` needs `{name}`", advice="add it")
        signature = job.registry.signature(part) if part.role == "lr" else None
        if signature and not signature.takes_more and "total_steps" not in signature.defaults:
            message = f"the trainer gives each schedule `total_steps`, which {part.class_name} does not take"
            yield Finding(part.class_setting, message, advice="use one of MindFormers', such as CosineWithWarmUpLR")


@rule(
    "warning",
    bad={**CORPUS, "lr_schedule": RATE | {"warmup_steps": 2000}},
    good={"lr_schedule.warmup_steps": 2},
    dialects=ANY_TRAINER,
)
def schedule_length(job: Job) -> Findings:
    """The schedule does not suit the job: the warm-up outlasts it, or the rate rises, or it stops changing early.

    `total_steps` only shapes the schedule. It does not end the job, and -1 means the job's own steps.
    """
    schedules = (each for each in job.components if each.role == "lr" and job.registry.is_built_in(each))
    for schedule in schedules:
        rate, end = _number(schedule, "learning_rate"), _number(schedule, "lr_end")
        if (
            rate
            and end
            and end > rate
            and "lr_end" in job.registry.release.signature("lr", schedule.class_name).defaults
        ):
            yield Finding(schedule["lr_end"], f"the rate rises from {rate:g} to {end:g}", advice="lower `lr_end`")
        yield from _of_steps(job, schedule)


def _of_steps(job: Job, schedule: Component) -> Findings:
    steps = job.most_steps
    total = _number(schedule, "total_steps")
    warmup = None if schedule["warmup_ratio"].given else _number(schedule, "warmup_steps")
    decays = not schedule.class_name.startswith("Constant") and not job.config.is_pynative_file
    if decays and total is not None and 0 <= total < (steps or 1):
        of_job = f", and the job goes on for {steps:,}" if steps else ""
        message = f"the schedule ends after {total:,g} steps{of_job}"
        yield Finding(schedule["total_steps"], message, {schedule["total_steps"]: -1})
    elif steps and warmup and warmup > steps:
        message = f"the warm-up takes {warmup:,g} steps, and the job has only {steps:,}"
        yield Finding(schedule["warmup_steps"], message, advice="shorten it, or use `warmup_ratio`")


def _number(schedule: Component, name: str) -> float | None:
    value = schedule[name].if_known()
    return value if isinstance(value, int | float) else None
