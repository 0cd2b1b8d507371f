"""The keys that nothing reads, each with what its writer plainly meant, if that can be told."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from msctx.config.schema.options import OPTIONS
from msctx.config.schema.releases import RELEASES, MindFormers
from msctx.config.tree import join
from msctx.diagnostics import nearest, only_slip_of
from msctx.dialects.keys.other_names import OTHER_NAMES, OtherName
from msctx.dialects.keys.sections import Section, sections_of
from msctx.job import Job
from msctx.job.setting import Setting, fixed

NO_VALUE = object()
_CORPUS_DEFAULTS = {"seed": 1234, "eod": -1, "pad": -1}
# MindFormers' own configs carry these, and users copy them from there. None changes what a job would learn.
_LEFTOVERS = {
    "top_level": "aicc_config auto_tune autotune_per_step filepath_prefix kernel_launch_group use_wrapper",
    "dataset_config": "column_order ignore_pad_token_for_loss num_parallel_workers python_multiprocessing tokenizer",
    "callback": "mtp_depth num_layers",
    "config": "bias_dropout_fusion compute_in_2d initializer_range max_position_embeddings rotary_emb_base rotary_pct",
    "mcore_config": "moe_token_drop_policy",
}


@dataclass(frozen=True)
class Meaning:
    key: str = ""  # the one that does it; empty if there is none
    value: Any = NO_VALUE  # that it would take there
    advice: str = ""
    is_misspelt: bool = False
    releases: tuple[MindFormers, ...] = ()  # the other ones, which read it where it stands


@dataclass(frozen=True)
class UnreadKey:
    setting: Setting[Any]
    section: Section
    meaning: Meaning | None
    is_leftover: bool = False


@lru_cache(maxsize=2)  # several rules ask
def unread_keys(job: Job) -> tuple[UnreadKey, ...]:
    return tuple(_unread_keys(job))


@lru_cache(maxsize=2)
def _own_sections(job: Job) -> tuple[Section, ...]:
    return tuple(sections_of(job, job.registry.release))


def _unread_keys(job: Job) -> Iterator[UnreadKey]:
    for section in _own_sections(job):
        if section.refuses_others:
            continue
        for name, setting in section.part.arguments.items():
            if name in section.read or _is_an_anchor(setting) or job.registry.is_mentioned(name):
                continue
            if name in _LEFTOVERS.get(section.part.role, "").split():
                yield UnreadKey(setting, section, None, is_leftover=True)
            elif not section.passes_on:
                meaning = meaning_of(job, setting, section)
                yield UnreadKey(setting, section, meaning, not meaning and _is_of_hugging_face(job, setting))
            elif meaning := _misspelling(setting, section):
                yield UnreadKey(setting, section, meaning)


def _is_of_hugging_face(job: Job, setting: Setting[Any]) -> bool:
    """A model's class accepts these keys of config.json, and deletes them."""
    code = job.model.code
    dropped = code.conversion.dropped if code.conversion else ()
    return setting.key == join(code.config.key, setting.name) and setting.name in dropped


def _is_an_anchor(setting: Setting[Any]) -> bool:
    """Its aliases carry its value to keys that are read."""
    return setting.origin.source_line.partition(":")[2].lstrip().startswith("&")


def meaning_of(job: Job, setting: Setting[Any], section: Section) -> Meaning | None:
    """The surer readings come first."""
    return (
        _other_name(job, setting, section)
        or _of_another_family(job, setting, section)
        or _of_another_section(job, setting)
        or _of_another_release(job, setting, section)
        or _only_declared(job, setting, section)
        or _misspelling(setting, section)
    )


def _only_declared(job: Job, setting: Setting[Any], section: Section) -> Meaning | None:
    """TransformerConfig has some of Megatron's fields, which no code uses."""
    conversion = job.model.code.conversion
    is_declared = conversion and section.part.role == "mcore_config" and setting.name in conversion.defaults
    return Meaning() if is_declared else None


def _other_name(job: Job, setting: Setting[Any], section: Section) -> Meaning | None:
    rows = (row for row in OTHER_NAMES if row.within in (None, section.part.role))
    row: OtherName | None = next((row for row in rows if setting.name in row.names.split()), None)
    if row is None or row.key_in(job) == setting.key:
        return None
    key = row.key_in(job)
    if key.rpartition(".")[0] == job.model.code.config.key and not _model_reads(job, key.rpartition(".")[2]):
        return None
    value = row.convert(setting.value) if row.convert and key else NO_VALUE
    return Meaning(key, value, "" if job.config.is_pynative_file else row.advice)


def _model_reads(job: Job, name: str) -> bool:
    sections = _own_sections(job)
    return any(name in each.read for each in sections if each.part.key == job.model.code.config.key)


def _of_another_family(job: Job, setting: Setting[Any], section: Section) -> Meaning | None:
    if section.part.key not in (job.model.code.config.key, job.model.experts.section.key):
        return None
    release = job.registry.release
    fields = (release.conversion(family).fields.get(setting.name) for family in ("", *release.names("mcore_config")))
    own = (job.model.field(field) for field in fields if field)
    return next((Meaning(each.key, setting.value) for each in own if each.name in section.read), None)


def _of_another_section(job: Job, setting: Setting[Any]) -> Meaning | None:
    """Where several read this name, one that has the same value wins, and then the first."""
    name = setting.name
    sections = _own_sections(job)
    keys = [join(each.part.key, name) for each in sections if name in each.read and name != "type"]
    keys += [key for key in OPTIONS if key.endswith(f".{name}") and _is_of_this_mode(job, key)]
    keys.sort(key=lambda key: (job.field(key).if_known() != setting.value, not job.field(key).given))
    return Meaning(keys[0], setting.value) if keys else None


def _is_of_this_mode(job: Job, key: str) -> bool:
    return key.startswith(("parallelism.", "training.")) == job.config.is_pynative_file


def _of_another_release(job: Job, setting: Setting[Any], section: Section) -> Meaning | None:
    def reads_it(release: MindFormers) -> bool:
        return any(
            each.part.key == section.part.key and setting.name in each.read for each in sections_of(job, release)
        )

    others = (each for each in RELEASES.values() if each.is_exact and each != job.registry.release)
    able = (each for each in others if each.since("2.0") or not job.config.is_pynative_file)
    releases = tuple(filter(reads_it, able))
    return Meaning(releases=releases) if releases else None


def _misspelling(setting: Setting[Any], section: Section) -> Meaning | None:
    name = setting.name
    unused = sorted(section.read - set(section.part.settings))
    if (meant := only_slip_of(name, section.read)) in section.part.settings:
        return Meaning(join(section.part.key, str(meant)), setting.value)
    near = nearest(name, unused, cutoff=0.85 if len(name) > 6 and not section.passes_on else 0.78)
    if isinstance(setting.value, Mapping) and f"{name}_config" in unused:
        near = f"{name}_config"
    return Meaning(join(section.part.key, near), setting.value, is_misspelt=True) if near else None


def value_in_use(job: Job, key: str) -> Setting[Any]:
    """The value that the job has for a key: the config's, or else its default."""
    stated = job.field(key)
    return stated if stated.if_known() is not None else default_of(job, key)


def default_of(job: Job, key: str) -> Setting[Any]:
    parent, _, name = key.rpartition(".")
    if parent == job.model.code.config.key:
        conversion = job.model.code.conversion
        return job.model.field(conversion.fields.get(name, name) if conversion else name)
    if key == "runner_wrapper.use_clip_grad" and _has_micro_batches(job):
        return fixed(True, key)
    if key == "checkpoint.save_interleaved_steps":
        return replace(job.checkpoints.saving.interval, key=key)
    release = job.registry.release
    if key == job.model.tuning.rank.key and job.model.tuning.is_lora:
        return job.model.tuning.rank
    part = next((each for each in job.components if each.key == parent and each.class_key), None)
    signature = part and job.registry.signature(part)
    if parent.endswith("data_loader.config") and name in _CORPUS_DEFAULTS:
        return fixed(_CORPUS_DEFAULTS[name], key)
    of_section = release.closed_sections.get(parent, {}) if parent else release.top_level_keys
    default = (signature.defaults if signature else of_section).get(name)
    return Setting(key, "absent" if default is None else "default", default)


def _has_micro_batches(job: Job) -> bool:
    """The trainer then takes another wrapper, which clips by default."""
    return job.compiler_shards and (job.mesh.pp > 1 or job.micro_batches > 1)
