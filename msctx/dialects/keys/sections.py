"""The sections of a job, each with the keys that its release reads there."""

from collections.abc import Iterator
from dataclasses import dataclass

from msctx.config.schema.options import MINDFORMERS_CONTEXT_KEYS, OPTIONS
from msctx.config.schema.pynative import field_at, fields_of, section_in
from msctx.config.schema.reads import PASSES_ON, keys_read
from msctx.config.schema.releases import MindFormers
from msctx.config.schema.values import HUGGING_FACE_OPTIONS
from msctx.job import Job
from msctx.job.component import Component

_MEGATRON_CONFIG = "dataset_loader BlendedMegatronDatasetDataLoader.config"
_OF_MSCTX = ("msctx", "base_config", "output_dir")
_OF_RUN_MINDFORMER = ("adapter_id", "input_data", "predict_batch_size", "predict_length", "run_mode")
_CONTEXT_OPTIONS = frozenset(key.partition(".")[2] for key in OPTIONS if key.startswith("context."))
_IN_THE_CONTEXT_TOO = frozenset(key.partition(".")[2] for key in MINDFORMERS_CONTEXT_KEYS)
# The key under which the trainer itself reads a section that also builds a class.
_KEY_OF_ROLE = {"callback": "callbacks", "lr": "lr_schedule", "megatron_config": "train_dataset.data_loader.config"}
_PLAIN_SECTIONS = ("checkpoint", "grouped_lr_schedule", "tensorboard")


@dataclass(frozen=True)
class Section:
    part: Component
    read: frozenset[str]
    refuses_others: bool = False  # the job then fails, which other rules say
    passes_on: bool = False  # it gives its other keys to code that was not read


def sections_of(job: Job, release: MindFormers) -> Iterator[Section]:
    """Leaves out those that build a class which is not MindFormers' own."""
    found = _pynative_sections(job, release) if job.config.is_pynative_file else _graph_sections(job, release)
    return (section for section in found if section.read)


def _graph_sections(job: Job, release: MindFormers) -> Iterator[Section]:
    for part in (*job.components, *job.data.loader.handlers):
        if part.role in _PLAIN_SECTIONS:
            continue
        if part.role == "top_level":
            yield Section(part, _top_level_keys(release))
        elif part.role in ("config", "mcore_config"):
            model = _model(job, part, release)
            yield model
            if job.is_mcore:
                yield Section(job.model.experts.section, model.read)
        elif part.role in release.closed_sections:
            yield Section(part, frozenset(release.closed_sections[part.role]), refuses_others=True)
        else:
            yield _open_section(job, part, release)
    for name in _PLAIN_SECTIONS:
        yield Section(Component(name, name, job.config), keys_read(release, name))


def _top_level_keys(release: MindFormers) -> frozenset[str]:
    read = keys_read(release, "") - _CONTEXT_OPTIONS | _IN_THE_CONTEXT_TOO & set(release.top_level_keys)
    templates = release.closed_sections
    return read.union(templates, _OF_MSCTX, _OF_RUN_MINDFORMER)


def _open_section(job: Job, part: Component, release: MindFormers) -> Section:
    by_trainer = keys_read(release, _KEY_OF_ROLE.get(part.role, part.key)) - {PASSES_ON}
    if part.role == "model":
        return Section(part, by_trainer)
    if part.role == "dataset":  # its class takes everything from `dataset_config`
        return Section(part, by_trainer | {"dataset_config"} if job.registry.is_built_in(part) else frozenset())
    by_class = keys_read(release, _scope_of_class(job, part))
    if not by_class or job.registry.own_signature(part) or part.own_source.given:
        return Section(part, frozenset())
    if part.role == "dataset_loader" and job.data.loader.options:
        by_class |= set(HUGGING_FACE_OPTIONS)
    has_signature = part.class_key and part.role not in ("dataset_loader", "data_handler")
    is_closed = bool(has_signature) and not release.signature(part.role, part.class_name).takes_more
    if part in job.schedule.groups:
        by_trainer |= {"params"}
    return Section(part, by_class | by_trainer, is_closed, PASSES_ON in by_class)


def _scope_of_class(job: Job, part: Component) -> str:
    if part.role == "dataset_config":
        task = next((each for each in job.components if each.key == f"{part.key}_task"), None)
        return f"dataset {task.class_name}.dataset_config" if task and job.registry.is_built_in(task) else "unknown"
    return {"lora": "lora", "megatron_config": _MEGATRON_CONFIG}.get(part.role, f"{part.role} {part.class_name}")


def _model(job: Job, part: Component, release: MindFormers) -> Section:
    code = job.model.code
    name = part.class_name or job.model.family.name
    is_own = job.registry.own_signature(part) or part.own_source.given or not code.is_built_in
    if is_own or not release.has(part.role, name):
        return Section(part, frozenset())
    scopes = (f"{part.role} {name}", "any model", "model.model_config")
    read = {key for scope in scopes for key in keys_read(release, scope)}
    declared = set(release.signature(part.role, name).defaults)
    if part.role == "config":
        return Section(part, frozenset(read | declared | keys_read(release, "legacy model")))
    conversion = release.conversion(name)
    used = keys_read(release, "transformer_config")
    read |= {key for key, field in conversion.fields.items() if field in used}
    read |= used.intersection(conversion.fields.values())
    if not set(conversion.fields.values()).isdisjoint(release.latent_fields.keys() - release.conversion("").defaults):
        read |= used.intersection(release.latent_fields)
    read |= {key for key in declared if key in used}
    read |= {key for key, field in release.model_keys.items() if not field and key in used}
    return Section(part, frozenset(read - set(conversion.dropped)))


def _pynative_sections(job: Job, release: MindFormers) -> Iterator[Section]:
    def fields(key: str) -> frozenset[str]:
        schema = field_at(release.name, key) if key else fields_of(release.name)
        return frozenset(section_in(schema).get("properties", ()))

    def part(role: str, key: str, class_key: str | None = None) -> Component:
        return Component(role, key, job.config, class_key)

    top_level = fields("") | {"msctx", "output_dir"}
    if job.task.predicts or job.checkpoints.load.if_known():
        top_level |= {"pretrained_model_dir"}  # for the tokenizer
    yield Section(part("top_level", ""), top_level)
    yield _model(job, job.model.code.config, release)
    optimizer = part("pynative_optimizer", "optimizer", "type")
    loader = part("dataset_loader", "train_dataset.dataloader", "type")
    for each in (optimizer, loader, part("lr", "lr_scheduler", "type"), *job.data.loader.handlers):
        section = _open_section(job, each, release)
        is_closed = section.refuses_others and each is not optimizer
        yield Section(each, section.read and section.read | fields(each.key), is_closed, section.passes_on)
    if job.data.loader.is_megatron:
        yield _open_section(job, part("megatron_config", f"{loader.key}.config"), release)
    for key in ("checkpoint", "training", "parallelism", "train_dataset", "lora_config", "recompute"):
        yield Section(part("lora" if key == "lora_config" else key, key), fields(key), refuses_others=True)
