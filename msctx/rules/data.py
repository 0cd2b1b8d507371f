"""The dataset's sections, and where they must agree with the model and the batch."""

from typing import Any

from msctx.config.paths import MEGATRON_LOADER
from msctx.diagnostics import nearest
from msctx.dialects import GRAPH_TRAINER
from msctx.layout.job import Job
from msctx.rules.examples import CORPUS, LOADER, MODEL
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.sections import Setting
from msctx.sections.part import Part

Groups = list[tuple[str, ...]]

_MEGATRON_COLUMNS = ("input_ids", "labels", "loss_mask", "position_ids")
# For each loader, groups of keys. It needs one of each group.
_LOADER_NEEDS: dict[str, Groups] = {
    MEGATRON_LOADER: [("datasets_type",), ("sizes",), ("config",)],
    "MindDataset": [("dataset_dir", "dataset_files")],
    "HFDataLoader": [("path", "dataset_path")],
}
_MEGATRON_NEEDS: Groups = [("seq_length",), ("split",), ("data_path",)]


def _reads_corpus(job: Job) -> bool:
    return job.parts.megatron in job.parts.used and job.registry.is_built_in(job.parts.loader)


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.split": None},
    good={f"{LOADER}.config.split": "1, 0, 0"},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def dataset_incomplete(job: Job) -> Findings:
    """A loader lacks a key that it needs, or `do_eval` has no dataset to evaluate on."""
    parts = job.parts
    if parts.loader in parts.used and job.registry.is_built_in(parts.loader):
        yield from _lacking(parts.loader, _LOADER_NEEDS.get(parts.loader.class_name, []))
    if _reads_corpus(job):
        yield from _lacking(parts.megatron, _MEGATRON_NEEDS)
    if parts.dataset in parts.used and parts.dataset_task in parts.used:
        yield from _lacking(parts.dataset, [("data_loader",)])
    if _reads_corpus(job) and _batches_by_its_keys(job):
        yield from _lacking(parts.dataset, [("drop_remainder",)])
    if parts.dataset in parts.used and job.task.trains_explicitly and parts.top_level["trainer"].given:
        yield from _lacking_sections(job)
    evaluates = parts.top_level["do_eval"]
    if job.task.trains and evaluates.otherwise(None) is True and not parts.evaluation.whole.given:
        yield Finding(evaluates, "`do_eval` needs an `eval_dataset`", {evaluates: False})


def _batches_by_its_keys(job: Job) -> bool:
    """In 1.9 this task passes `drop_remainder` on without a default. Its own copy of the dataset may hold it."""
    task = job.parts.dataset_task
    is_causal = task.class_name == "CausalLanguageModelDataset" and job.registry.release.name == "1.9"
    return is_causal and not task.section("dataset_config")["drop_remainder"].given


def _lacking_sections(job: Job) -> Findings:
    parts, is_tested = job.parts, job.registry.release.is_tested
    if not parts.dataset_task.whole.given and parts.loader.class_name == MEGATRON_LOADER:
        fix = {parts.dataset_task["type"]: "CausalLanguageModelDataset"}
        yield Finding(parts.dataset.whole, "`train_dataset` needs a `train_dataset_task`", fix, confirmed=is_tested)
    absent = [part for part in (parts.model, parts.architecture) if not part.whole.given]
    if absent and not parts.top_level.get("pretrained_model_dir") and parts.loader.class_name == MEGATRON_LOADER:
        advice = "add it, or set `pretrained_model_dir`"
        yield Finding(
            parts.top_level["trainer"], f"the config has no `{absent[0].key}`", advice=advice, confirmed=is_tested
        )


def _lacking(part: Part, groups: Groups) -> Findings:
    for names in groups:
        if part.is_section and not any(name in part.whole.value for name in names):
            message = f"`{part.key}` needs {' or '.join(f'`{name}`' for name in names)}"
            near = nearest(names[0], part.settings, cutoff=0.8)
            yield (
                renaming(part[near], names[0], message, safe=True)
                if near
                else Finding(part.whole, message, advice="add it")
            )


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.seq_length": 128},
    good={f"{LOADER}.config.seq_length": 256},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def sequence_lengths(job: Job) -> Findings:
    """The Megatron loader cuts samples to its own `seq_length`, which must be the model's.

    A sequence longer than `max_position_embeddings` is a warning.
    """
    part, sequence = job.parts.model, job.model.sequence
    loaders, positions = job.parts.megatron["seq_length"], part["max_position_embeddings"]
    are_fixed = _reads_corpus(job) and part["seq_length"].given and loaders.given and not part.get("is_dynamic")
    if are_fixed and job.data.sequence.value != sequence.value:
        message = f"the loader gives {loaders.value} tokens, but the model takes {sequence.value}"
        yield Finding(loaders, message, {loaders: sequence.value}, confirmed=job.is_tested)
    is_extended = part.get("position_embedding_type", "rope") != "rope" or part.get("rope_scaling")
    has_limit = job.is_mcore and job.task.trains and type(positions.otherwise(None)) is int and not is_extended
    if has_limit and 0 < positions.value < sequence.value:
        message = f"a sequence of {sequence.value} is longer than the model's {positions.value} positions"
        yield Finding(positions, message, advice="shorten `seq_length`, or extend the positions", confirmed=False)


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.create_attention_mask": True},
    good={f"{LOADER}.config.create_attention_mask": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def data_columns(job: Job) -> Findings:
    """The Megatron loader gives four columns, and a fifth for a mask, which it makes unless told not to.

    `input_columns` names each, and `construct_args_key` names the model's input that each goes to.
    """
    if job.parts.dataset in job.parts.used:
        miscounted = list(_miscounted(job)) if _reads_corpus(job) else []
        yield from miscounted or _unknown_inputs(job)


def _miscounted(job: Job) -> Findings:
    config, given = job.parts.megatron, list(_MEGATRON_COLUMNS)
    if config.get("create_compressed_eod_mask"):
        given.append("actual_seq_len")
    elif config.get("create_attention_mask", True):
        given.append("attention_mask")
    columns, inputs = job.parts.dataset["input_columns"], job.parts.dataset["construct_args_key"]
    if _items(columns) and len(columns.value) != len(given):
        message = f"the loader gives {len(given)} columns, but `input_columns` names {len(columns.value)}"
        fix = {each: given for each in (columns, inputs) if each.given}
        yield Finding(columns, message, fix, confirmed=job.registry.release.is_tested)


def _unknown_inputs(job: Job) -> Findings:
    model, inputs = job.parts.architecture, job.parts.dataset["construct_args_key"]
    accepted = job.registry.release.model_inputs(job.dialect.name, model.class_name)
    if accepted and job.registry.is_built_in(model) and (strangers := [n for n in _items(inputs) if n not in accepted]):
        fix = [nearest(str(name), accepted, cutoff=0.4) for name in inputs.value]
        message = f"{model.class_name} has no input called {strangers[0]}"
        if all(fix):
            yield Finding(inputs, message, {inputs: fix})
        else:
            yield Finding(inputs, message, advice=f"choose from {', '.join(accepted)}")


def _items(setting: Setting[Any]) -> tuple[Any, ...]:
    return setting.value if isinstance(setting.otherwise(None), tuple) else ()


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.sizes": [4, 0, 0]},
    good={f"{LOADER}.sizes": [8, 0, 0]},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def too_few_samples(job: Job) -> Findings:
    """The first of the Megatron loader's `sizes` counts the samples for training: at least one global batch.

    In sink mode they must last for `sink_size` steps.
    """
    sizes = job.parts.loader["sizes"]
    samples, *others = _items(sizes) or [None]
    if _reads_corpus(job) and type(samples) is int and samples < job.global_batch:
        message = f"{samples} samples do not fill one global batch of {job.global_batch}"
        yield Finding(sizes, message, {sizes: [job.global_batch, *others]})
    elif _reads_corpus(job) and type(samples) is int and job.batch.sink_mode.value:
        epochs, sink_size = job.parts.top_level.section("runner_config").get("epochs", 1), job.batch.sink_size
        if type(epochs) is int and 0 < (steps := epochs * (samples // job.global_batch)) < sink_size.value:
            yield Finding(sink_size, f"the job has only {steps} steps, fewer than `sink_size`", {sink_size: 1})


@rule(
    "error",
    bad={f"{MODEL}.use_attn_mask_compression": True},
    good={f"{MODEL}.use_attn_mask_compression": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def compressed_mask(job: Job) -> Findings:
    """A compressed attention mask is 2048 x 2048, so the sequence must be at least as long."""
    _, *masks = job.model.compressed_masks
    masks.append(job.parts.megatron["create_compressed_eod_mask"])
    for mask in masks if job.is_tested and job.task.trains else ():
        if mask.otherwise(None) is True and job.model.sequence.value < 2048:
            yield Finding(
                mask, f"`{mask.name}` needs a sequence of 2048 or more, not {job.model.sequence.value}", {mask: False}
            )
