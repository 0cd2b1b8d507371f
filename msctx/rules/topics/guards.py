"""What MindFormers' own constructors refuse, by the conditions in their source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msctx.config.schema.guards import Guard, Undecided, guards_of
from msctx.config.schema.values import SUPPLIED
from msctx.config.tree import thaw
from msctx.dialects import ANY_TRAINER
from msctx.job import Job
from msctx.job.sections import Component, Setting
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import MODEL

_SET_BY_THE_TRAINER = ("global_batch_size", "initial_epoch", "initial_step", "num_shards", "shard_id", "append_info")


@dataclass(frozen=True)
class _Subject:
    """What the config describes, and how to find its arguments."""

    name: str
    guards: list[Guard]
    setting: Callable[[str], Setting[Any]]
    value: Callable[..., Any]


@rule(
    "error",
    bad={f"{MODEL}.nope_layer_interval": 0},
    good={f"{MODEL}.nope_layer_interval": None},
    dialects=ANY_TRAINER,
    after_setup=True,
    is_last_resort=True,
)
def refused_value(job: Job) -> Findings:
    """A class of MindFormers' raises an exception for this value, alone or together with another.

    The conditions come from the source of each release since 1.6. The message names the function that raises.
    """
    for subject in _subjects(job):
        refused: set[str] = set()
        for guard in subject.guards:
            if not guard.fires(subject.value):
                continue
            given = [each for each in map(subject.setting, guard.names()) if each.given]
            if given and given[0].key not in refused:
                refused.add(given[0].key)
                yield _finding(job, subject, guard, given[0])


def _finding(job: Job, subject: _Subject, guard: Guard, setting: Setting[Any]) -> Finding:
    reason = guard.reason(subject.value, lambda name: subject.setting(name).name)
    label = f"MindFormers raises in {guard.place.rpartition(' ')[0]}"
    is_stored = setting.name in job.model.stored and setting.origin == job.model.stored[setting.name].origin
    advice = "give it another value in the config" if is_stored else "change it, or remove it"
    return Finding(setting, f"{subject.name} fails, because {reason}", advice=advice, label=label)


def _subjects(job: Job) -> Iterator[_Subject]:
    release = job.registry.release
    model = job.model
    if not job.task.trainer.given and not job.task.trains:
        return
    for part in job.components:
        if part.role == "monitor_config" and part["monitor_on"].otherwise(None) is True:
            yield _of_section(job, part, "the monitor", guards_of(release.name, part.role))
        elif part.class_name and job.registry.is_built_in(part):
            yield _of_section(job, part, part.class_name, guards_of(release.name, f"{part.role} {part.class_name}"))
    if model.code.conversion and model.code.is_built_in and model.code.is_tested:
        parts = ["model"]
        if job.task.trains and model.latent.enabled.if_known():
            parts.append("latent")
        if job.task.trains and model.family.has_experts and model.code.is_compiled:
            parts.append("experts")
        guards = [guard for part in parts for guard in guards_of(release.name, part)]
        yield _Subject(model.code.name or "the model", guards, model.field, lambda name: _field(job, name))


def _of_section(job: Job, part: Component, name: str, guards: list[Guard]) -> _Subject:
    supplied = (*SUPPLIED.get(part.role, ()), *SUPPLIED.get(f"{part.role} {part.class_name}", ()), *_SET_BY_THE_TRAINER)
    defaults = job.registry.release.closed_sections.get(part.role, {})
    written = part.whole.value if part.is_section else {}

    def value(argument: str, *default: Any) -> Any:
        is_object = isinstance(written.get(argument), Mapping) and "type" in written[argument]
        if argument in supplied or is_object or not (argument in written or argument in defaults or default):
            raise Undecided
        return thaw(written[argument]) if argument in written else defaults.get(argument, *default)

    return _Subject(name, guards, part.__getitem__, value)


def _field(job: Job, name: str) -> Any:
    setting = job.model.field(name)
    conversion = job.model.code.conversion
    assert conversion
    if setting.is_known:
        return thaw(setting.value)
    # Absent means None only where no folder on the cluster can give the value.
    if setting.state == "absent" and job.model.layers.is_known and conversion.defaults.get(name, 0) is None:
        return None
    raise Undecided
