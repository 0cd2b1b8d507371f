"""The classes that sections name, and their arguments."""

import re
from dataclasses import replace
from itertools import chain
from typing import Any

from msctx.config.schema.releases import NO_LONGER_NEEDED, SUCCESSORS, releases_with, span
from msctx.config.schema.source import Signature
from msctx.config.schema.values import CLASSES_BY_OTHER_NAMES, ONLY_MORE, SUPPLIED, USUAL_CLASSES
from msctx.config.tree import thaw
from msctx.diagnostics import Fix, nearest, to_yaml
from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER
from msctx.dialects.keys.sections import Section
from msctx.dialects.keys.unread import meaning_of
from msctx.job import Job
from msctx.job.families import family_called
from msctx.job.registry import could_read
from msctx.job.sections import Component, Setting
from msctx.rules.rule import Finding, Findings, renaming, rule

_BETAS = ("beta1", "beta2")
_OTHER_DIALECT = {"config": "mcore_config", "mcore_config": "config"}


@rule(
    "error",
    bad={"optimizer": ["AdamW"]},
    good={"optimizer": {"type": "AdamW"}},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def section_form(job: Job) -> Findings:
    """A section holds keys and values, and one that builds an object names its class under `type`."""
    for part in job.components:
        if not part.is_section:
            if part.class_key != "architectures":
                message = f"`{part.key}` is {to_yaml(part.whole.value)[:60]}, not a section"
                yield Finding(part.whole, message, advice="write `key: value` lines under it, with no dash before them")
        elif part.key == "callbacks":
            fix = Fix({part.key: [thaw(part.whole.value)]}, safe=True) if part.class_name else Fix()
            yield Finding(part.whole, "`callbacks` must be a list", fix, "write a dash before the `type` of each")
        elif part.class_key and not part.class_name and (part.settings or part.role == "callback"):
            yield from _without_class(job, part)


def _without_class(job: Job, part: Component) -> Findings:
    is_model = part.role in _OTHER_DIALECT or part.class_key == "architectures"
    if is_model and job.checkpoints.model_folder.if_known() and job.model.code.conversion:
        return  # its config.json names the class
    if part.role in _OTHER_DIALECT and part["model_type" if part.role == "config" else "type"].given:
        use_legacy = job.task.use_legacy
        is_legacy = part.role == "mcore_config"
        message = (
            f"this is {'a legacy' if is_legacy else 'an mcore'} model, so `use_legacy` must be {to_yaml(is_legacy)}"
        )
        yield Finding(use_legacy if use_legacy.given else part.whole, message, {use_legacy: is_legacy}, safe=True)
    elif near := nearest(str(part.class_key), part.settings, cutoff=0.7):
        name = str(part.class_key)
        yield renaming(part[near], name, f"`{part.key}` has no `{name}`", among=[name])
    elif part.key in USUAL_CLASSES:
        yield Finding(part.whole, f"`{part.key}` names no class", {part.class_setting: USUAL_CLASSES[part.key]})
    else:
        names = ", ".join(job.registry.names(part.role)[:4])
        advice = f"add `{part.class_key}`" + (f", such as one of {names}" if names else "")
        # A script that builds the model itself needs no class for it.
        confirmed = not is_model or (job.data.section.given and job.model.layers.given)
        yield Finding(part.whole, f"`{part.key}` names no class", advice=advice, confirmed=confirmed)


@rule(
    "error", bad={"optimizer.type": "adamw"}, good={"optimizer.type": "AdamW"}, dialects=ANY_TRAINER, after_setup=True
)
def unknown_class(job: Job) -> Findings:
    """MindFormers' registry has no class of this name.

    A misspelt name, or a class that this release removed, is an error. Any other name is a warning,
    since your own code may register it: `--register-path` lets msctx read that code.
    """
    for part in job.components:
        if part.class_name and job.registry.signature(part) is None:
            yield _unknown(job, part)


def _unknown(job: Job, part: Component) -> Finding:
    release = job.registry.release
    setting = part.class_setting
    name = part.class_name
    message = f"MindFormers {release.name} has no {part.role.removeprefix('mcore_')} class called {to_yaml(name)}"
    if reference := part.own_source.if_known():
        advice = "name the folder that holds it, with `--register-path`"
        return Finding(setting, f"the source of {to_yaml(reference)} was not found", advice=advice, confirmed=False)
    if (meant := CLASSES_BY_OTHER_NAMES.get((part.role, name.lower()))) and release.has(part.role, meant):
        return Finding(setting, message, {setting: meant}, f"did you mean {meant}?", confirmed=release.is_strict)
    others = releases_with(part.role, name)
    if others and (any(could_read(each, job.components) for each in others) or not _respellings(job, part)):
        return _of_other_releases(job, part, f"{message}; it is in {span(others)}")
    if near := _near_miss(name, job.registry.names(part.role)):
        is_same = [near] == _respellings(job, part)  # a name that differs by more may be the user's own class
        advice = f"did you mean {near}?"
        return Finding(setting, message, {setting: near}, advice, confirmed=release.is_strict, safe=is_same)
    if part.role == "mcore_config" and job.registry.is_built_in(job.model.code.architecture):
        return Finding(setting, message, advice=f"write the `model_type` of {job.model.code.architecture.class_name}")
    if part.role == "mcore_config" and family_called(name).is_known:
        return Finding(setting, message, advice="this family has no mcore model; use its legacy config")
    headed = name.removesuffix("Model") + "ForCausalLM"
    if part.class_key == "architectures" and release.has(part.role, headed):
        return Finding(setting, message, {setting: headed}, f"did you mean {headed}?", confirmed=release.is_strict)
    advice = "if it is your own, name the folder that registers it with `--register-path`"
    return Finding(setting, message, advice=advice, confirmed=False)


def _respellings(job: Job, part: Component) -> list[str]:
    return [name for name in job.registry.names(part.role) if name.lower() == part.class_name.lower()]


def _of_other_releases(job: Job, part: Component, message: str) -> Finding:
    setting = part.class_setting
    name = part.class_name
    release = job.registry.release
    # Where the release is only a guess, the user's own copy of a dropped class is as likely.
    confirmed = job.registry.suited is None or not any(
        could_read(each, job.components) for each in releases_with(part.role, name)
    )
    successor = SUCCESSORS.get(name)
    if successor and release.has(part.role, successor):
        return Finding(setting, message, {setting: successor}, confirmed=confirmed)
    if name in NO_LONGER_NEEDED:
        return Finding(setting, message, Fix({part.key: None}), "remove it", confirmed=confirmed)
    advice = (
        "use that release and say so with `--mindformers`, or register the class yourself and give `--register-path`"
    )
    return Finding(setting, message, advice=advice, confirmed=confirmed)


def _near_miss(name: str, known: list[str]) -> str | None:
    """A slip of the fingers. Another version number, or a word more, makes another class."""
    candidates = [other for other in known if re.findall(r"\d+", other) == re.findall(r"\d+", name)]
    candidates = [
        other for other in candidates if len(name) < len(other) + 3 and not name[1:].lower().endswith(other.lower())
    ]
    begun = (other for other in candidates if len(name) > 12 and other.startswith(name))
    shortened = (other for other in known if _leaves_words_out(name, other))
    return nearest(name, candidates, cutoff=0.88 if len(name) > 9 else 0.75) or next(chain(begun, shortened), None)


def _leaves_words_out(name: str, known: str) -> bool:
    """MegatronDataLoader leaves words of BlendedMegatronDatasetDataLoader out. A user's class adds a word."""
    words = re.findall(r"[A-Z]+[a-z0-9]*", name)
    known_words = re.findall(r"[A-Z]+[a-z0-9]*", known)
    remaining = iter(known_words)
    is_inside = "".join(words) == name and all(word in remaining for word in words)
    return is_inside and words[-1:] == known_words[-1:]


@rule("error", bad={"optimizer.beta1": 0.9}, good={"optimizer.beta1": None}, dialects=ANY_TRAINER, after_setup=True)
def unknown_argument(job: Job) -> Findings:
    """The class takes no such argument, and raises. One that it would pass over is an `unread-key`."""
    for part in job.components:
        signature = job.registry.signature(part)
        if signature is None or part.role in ("dataset_loader", "mcore_config", "config"):
            continue
        more = ONLY_MORE.get(f"{part.role} {part.class_name}") if job.registry.is_built_in(part) else None
        if more is not None:
            signature = replace(signature, defaults={**signature.defaults, **dict.fromkeys(more)}, takes_more=False)
        if signature.takes_more and job.registry.is_built_in(part):
            continue
        by_trainer = ("warmup_epochs", "params") if part in job.schedule.groups else ("warmup_epochs",)
        for name, setting in part.arguments.items():
            if name not in signature.defaults and name not in by_trainer:
                yield from _unknown_argument(job, part, setting, signature)


def _unknown_argument(job: Job, part: Component, setting: Setting[Any], signature: Signature) -> Findings:
    unused = [name for name in signature.defaults if name not in part.settings and name not in _supplied(part)]
    message = f"{part.class_name} takes no `{setting.name}`"
    confirmed = _is_certain(job, part)
    if near := nearest(setting.name, _of_its_form(setting.value, unused, signature), cutoff=0.8):
        yield renaming(setting, near, message, among=unused, confirmed=not signature.takes_more)
    elif setting.name in _BETAS and "betas" in unused:
        yield _as_betas(part, setting, message, signature, confirmed=confirmed)
    elif signature.takes_more:
        return
    elif (meaning := meaning_of(job, setting, Section(part, frozenset()))) and meaning.key:
        yield Finding(setting, message, advice=f"set `{meaning.key}` instead", confirmed=confirmed)
    else:
        advice = f"remove it; the others are {', '.join(unused)}" if unused else "remove it"
        yield Finding(setting, message, {setting: None}, advice, confirmed=confirmed)


@rule(
    "error",
    bad={"lr_schedule.learning_rate": None},
    good={"lr_schedule.learning_rate": 0.0001},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def missing_argument(job: Job) -> Findings:
    """The class needs an argument that neither the config nor the trainer gives it."""
    for part in job.components:
        signature = job.registry.signature(part)
        missing = [name for name in (signature.required if signature else ()) if name not in part.settings]
        for name in missing:
            if name in _supplied(part):
                continue
            assert signature
            strangers = [other for other in part.arguments if other not in signature.defaults]
            initials = "".join(word[0] for word in name.split("_") if word)
            near = nearest(name, strangers, cutoff=0.7) or (initials if initials in strangers else None)
            message = f"{part.class_name} needs `{name}`"
            yield (
                renaming(part[near], name, message, among=signature.defaults)
                if near
                else Finding(part.whole, message, advice="add it")
            )


def _as_betas(
    part: Component, setting: Setting[Any], message: str, signature: Signature, *, confirmed: bool
) -> Finding:
    defaults = signature.defaults["betas"] or (0.9, 0.999)
    betas = [part[name].otherwise(default) for name, default in zip(_BETAS, defaults, strict=True)]
    fix = {part[name]: None for name in _BETAS if part[name].given} | {part["betas"]: betas}
    return Finding(setting, message, fix, f"write `betas: {to_yaml(betas)}` instead", confirmed=confirmed)


def _is_certain(job: Job, part: Component) -> bool:
    """A legacy config whose release is a guess may be for 1.5, whose arguments are not known."""
    return (
        bool(job.model.code.conversion) or job.registry.suited is None or job.registry.own_signature(part) is not None
    )


def _of_its_form(value: object, names: list[str], signature: Signature) -> list[str]:
    """`beta1: 0.9` is no misspelt `betas`, which takes a list."""
    return [name for name in names if isinstance(value, tuple) or not isinstance(signature.defaults[name], list)]


def _supplied(part: Component) -> tuple[str, ...]:
    return SUPPLIED.get(part.role, ()) + SUPPLIED.get(f"{part.role} {part.class_name}", ())
