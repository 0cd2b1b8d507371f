"""What the loader yields, and where that must agree with the model and the batch."""

import re

from msctx.config.schema.values import (
    HUGGING_FACE_FORMATS,
    HUGGING_FACE_METHODS,
    HUGGING_FACE_READERS,
    PACK_STRATEGIES,
)
from msctx.diagnostics import nearest, to_yaml
from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER
from msctx.dialects.loaders import PATHS_OF_SPLITS
from msctx.job import Job
from msctx.job.data import COMPRESSED_MASK_LENGTH
from msctx.job.sections import Component
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.rules.topics.examples import ALPACA, CORPUS, HANDLERS, LOADER, MODEL, PACKING, RECORDS, STREAMING

_PHASES = ("train", "valid", "test")
_KEYS_OF_OWN_HANDLERS = ("seq_length", "tokenizer", "padding", "pack_strategy")


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.split": None},
    good={f"{LOADER}.config.split": "1, 0, 0"},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def dataset_incomplete(job: Job) -> Findings:
    """A loader lacks a key that it needs, or `do_eval` has no dataset to evaluate on."""
    for section, names in job.data.loader.unmet_needs():
        message = f"`{section.key}` needs {' or '.join(f'`{name}`' for name in names)}"
        if near := nearest(names[0], section.settings, cutoff=0.8):
            yield renaming(section[near], names[0], message, among=names)
        else:
            yield Finding(section.whole, message, advice="add it")
    if job.data.loader.is_megatron and job.task.trains_explicitly and job.task.trainer.given:
        yield from _lacking_sections(job)
    if job.task.trains and job.task.evaluates.if_known():
        yield from _lacking_for_evaluation(job)
    if corpus := job.data.loader.corpus:
        yield from _two_kinds_of_paths(corpus)


def _lacking_for_evaluation(job: Job) -> Findings:
    evaluates = job.task.evaluates
    task = job.field(f"{job.data.evaluation.key}_task", "type")
    if not job.data.evaluation.given:
        yield Finding(evaluates, "`do_eval` needs an `eval_dataset`", {evaluates: False})
    elif job.data.task_class.given and not task.given and job.registry.release.is_tested:
        yield Finding(evaluates, f"`do_eval` needs `{task.key}`", {task: job.data.task_class.value})


def _two_kinds_of_paths(corpus: Component) -> Findings:
    own = next((corpus[name] for name in PATHS_OF_SPLITS if corpus[name].if_known()), None)
    for setting in (corpus["data_path"], corpus["split"]):
        if own and setting.given:
            yield Finding(setting, f"`{setting.name}` cannot stand beside `{own.name}`", {setting: None}, "remove it")


@rule(
    "error",
    bad={"do_eval": True, "eval_dataset": {"seed": 1}, "metric": {"type": "PerplexityMetric"}},
    good={"do_eval": False},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def cannot_evaluate(job: Job) -> Findings:
    """The job would fail at its first evaluation, or as it builds that.

    An mcore model returns only its loss, and PerplexityMetric, the default, needs logits. Megatron's loader needs a
    share of `split` for the `phase` that it evaluates on.
    """
    evaluates = job.task.evaluates
    if not job.task.trains or not evaluates.if_known() or not job.data.evaluation.given:
        return
    yield from _empty_split(job.data.evaluation_loader)
    metrics = [each.class_name for each in job.components if each.role == "metric"] or ["PerplexityMetric"]
    if job.is_mcore and job.model.code.is_built_in and "PerplexityMetric" in metrics:
        message = "an mcore model returns only its loss, so PerplexityMetric fails at the first evaluation"
        advice = "set `do_eval: false`, and evaluate the saves after `msctx export`"
        yield Finding(evaluates, message, {evaluates: False}, advice, confirmed=job.registry.release.name == "1.9")


def _empty_split(loader: Component | None) -> Findings:
    if not loader or loader["phase"].if_known() not in _PHASES:
        return
    phase = loader["phase"].value
    split = Component("megatron_config", loader["config"].key, loader.config)["split"]
    shares = [float(each) for each in re.findall(r"\d+\.?\d*", str(split.if_known()))]
    if shares and not [*shares, 0, 0][_PHASES.index(phase)]:
        advice = 'give it a share, as in "98, 2, 0", here and in the training loader'
        yield Finding(split, f"`split` leaves no sample for the phase `{phase}`", advice=advice)


@rule(
    "error",
    bad={**RECORDS, HANDLERS: [ALPACA | {"type": "AdgenInstructDataHandler"}]},
    good={HANDLERS: [ALPACA]},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def data_handlers(job: Job) -> Findings:
    """Hugging Face's loader runs MindFormers' own handlers, or methods of `datasets` such as `take`.

    The samples must end up with one length, and a tokenizer must come from `pretrained_model_dir`. The loader makes
    a mask only for packed samples.
    """
    loader = job.data.loader
    for handler in loader.handlers:
        yield from _wrong_handler(job, handler)
    if mask := loader.unpacked_mask:
        advice = "add a PackingHandler, or turn this off and use the columns input_ids and labels"
        streams = loader.options["streaming"].if_known() if loader.options else False
        may_run = streams and job.data.columns.given  # a stream passes the flag over
        message = f"`{mask.name}` needs packed samples, and no handler packs them"
        yield Finding(mask, message, advice=advice, confirmed=job.registry.release.is_tested and not may_run)
    if loader.unpadded and not job.data.dynamic_batch.if_known():
        message = "without padding or packing, the samples have different lengths"
        yield Finding(loader.unpadded, message, {loader.unpadded: True})
    if loader.takes_models_tokenizer and not job.checkpoints.model_folder.if_known():
        advice = "set `pretrained_model_dir`, at the top level or under the handler's `tokenizer`"
        yield Finding(loader.handlers[0].whole, "nothing names the folder of this handler's tokenizer", advice=advice)
    if loader.options:
        yield from _wrong_options(loader.options)


def _wrong_handler(job: Job, handler: Component) -> Findings:
    release = job.registry.release
    name = handler.class_name
    known = HUGGING_FACE_METHODS if name.islower() else release.names("data_handler")
    if name not in known:
        near = nearest(name, known, cutoff=0.75 if name.islower() else 0.9)
        place, fix = (handler.class_setting, {handler.class_setting: near}) if near else (handler.whole, {})
        message = f"MindFormers {release.name} has no handler called {to_yaml(name)}"
        advice = f"did you mean {near}?" if near else f"choose from {', '.join(known)}"
        is_sure = bool(near) or not name.islower()  # a newer `datasets` may have more methods
        yield Finding(place, message, fix, advice, confirmed=is_sure)
    elif name.islower() and (unknown_keys := [handler[key] for key in _KEYS_OF_OWN_HANDLERS if handler[key].given]):
        message = f"`{name}` is a method of `datasets`, and takes no `{unknown_keys[0].name}`"
        yield Finding(unknown_keys[0], message, advice="give it to one of MindFormers' handlers")
    strategy = handler["pack_strategy"]
    if strategy.otherwise("pack") not in PACK_STRATEGIES and not job.data.loader.packs_stream:
        advice = f"choose from {', '.join(PACK_STRATEGIES)}"
        yield Finding(strategy, f"`pack_strategy` cannot be {to_yaml(strategy.value)}", advice=advice)


def _wrong_options(loader: Component) -> Findings:
    if loader["seq_length"].given and loader["data_files"].given:
        yield Finding(loader["seq_length"], "the loader takes no `seq_length`", advice="give it to the handlers")
    reader = loader["load_func"]
    path = loader["path"]
    if reader.is_known and reader.value not in HUGGING_FACE_READERS:
        advice = f"choose from {', '.join(HUGGING_FACE_READERS)}"
        yield Finding(reader, f"`datasets` cannot load data with {to_yaml(reader.value)}", advice=advice)
    if loader["data_files"].given and (name_of_format := HUGGING_FACE_FORMATS.get(str(path.otherwise("")))):
        yield Finding(path, f"`datasets` has no format called {to_yaml(path.value)}", {path: name_of_format})


@rule(
    "warning",
    bad={**RECORDS, HANDLERS: [ALPACA | {"padding": False}, PACKING], **STREAMING},
    good={HANDLERS: [ALPACA]},
    dialects=ANY_TRAINER,
)
def stream_loses_samples(job: Job) -> Findings:
    """When Hugging Face's loader packs a stream, it throws away the sample after each one that it packs.

    So the job trains on less than half of the data. It fails with `generator raised StopIteration` if a rank's samples
    end at one that it would throw away.
    """
    if (streaming := job.data.loader.packs_stream) and job.registry.release.since("1.8"):
        advice = "remove the packing handler and pad the samples, or pack the data before the job"
        yield Finding(streaming, "packing a stream skips every second sample, and can fail at its end", advice=advice)


def _lacking_sections(job: Job) -> Findings:
    data = job.data
    code = job.model.code
    is_tested = job.registry.release.is_tested
    if not any(each.role == "dataset" for each in job.components):
        fix = {data.task_class: "CausalLanguageModelDataset"}
        yield Finding(data.section, "`train_dataset` needs a `train_dataset_task`", fix, confirmed=is_tested)
    absent = [each for each in (code.config, code.architecture) if not each.whole.given]
    if absent and not job.checkpoints.model_folder.if_known():
        advice = "add it, or set `pretrained_model_dir`"
        yield Finding(job.task.trainer, f"the config has no `{absent[0].key}`", advice=advice, confirmed=is_tested)


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.seq_length": 128},
    good={f"{LOADER}.config.seq_length": 256},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def sequence_lengths(job: Job) -> Findings:
    """The loader, or its last handler, makes samples of its own `seq_length`, which must be the model's.

    An mcore model that states none takes 4096. A sequence longer than `max_position_embeddings` is a warning.
    """
    model = job.model
    loader = job.data.loader
    positions = job.model.rope.positions
    if loader.length.given and not model.dynamic_shapes.if_known() and not job.data.dynamic_batch.if_known():
        cuts_labels = model.cuts_labels and not loader.needs_sliced_inputs
        given = loader.length.value + loader.extra_tokens
        taken = model.sequence.value + cuts_labels
        if given != taken:
            message = f"the loader gives {given} tokens, but the model takes {taken}"
            is_meant = not model.sequence.given and given % (job.mesh.mp * job.mesh.cp) == 0
            fix = {model.sequence: given} if is_meant else {loader.length: taken - loader.extra_tokens}
            yield Finding(loader.length, message, fix, confirmed=model.code.is_tested)
    is_extended = model.rope.kind.if_known() != "rope" or model.rope.scaling.if_known()
    has_limit = model.code.conversion and job.task.trains and positions.given and not is_extended
    if has_limit and positions.value < model.sequence.value:
        message = f"a sequence of {model.sequence.value} is longer than the model's {positions.value} positions"
        yield Finding(positions, message, advice="shorten `seq_length`, or extend the positions", confirmed=False)


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.create_attention_mask": True},
    good={f"{LOADER}.config.create_attention_mask": False},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def data_columns(job: Job) -> Findings:
    """`input_columns` names the loader's columns, and `construct_args_key` the model's input that each goes to.

    The Megatron loader gives four, and a fifth for a mask, which it makes unless told not to. From the other loaders
    a job may take fewer than they give.
    """
    if job.task.trains:
        yield from list(_other_columns(job)) or _unknown_inputs(job)


def _other_columns(job: Job) -> Findings:
    loader = job.data.loader
    columns = job.data.columns
    is_tested = job.registry.release.is_tested
    named = columns.if_known() or ()
    fix = {each: loader.columns for each in (columns, job.data.model_inputs) if each.given}
    if loader.is_megatron:  # which names its columns as it is told
        if named and len(named) != len(loader.columns):
            message = f"the loader gives {len(loader.columns)} columns, but `input_columns` names {len(named)}"
            yield Finding(columns, message, fix, confirmed=is_tested)
    elif loader.options and loader.columns and not loader.mask_column and columns.state == "absent":
        if job.data.task_class.if_known() == "CausalLanguageModelDataset":
            message = "without a mask, the trainer does not fill in `input_columns`"
            yield Finding(job.data.section, message, {columns: loader.columns}, confirmed=is_tested)
    elif loader.columns and (lacking := [name for name in named if name not in loader.columns]):
        message = f"the loader gives no `{lacking[0]}`, only {', '.join(loader.columns)}"
        yield Finding(columns, message, fix, confirmed=is_tested)


def _unknown_inputs(job: Job) -> Findings:
    code = job.model.code
    inputs = job.data.model_inputs
    if not code.inputs or not job.registry.is_built_in(code.architecture):
        return
    if unknown := [name for name in inputs.if_known() or () if name not in code.inputs]:
        fix = [nearest(name, code.inputs, cutoff=0.4) for name in inputs.value]
        message = f"{code.name} has no input called {unknown[0]}"
        if all(fix):
            yield Finding(inputs, message, {inputs: fix})
        else:
            yield Finding(inputs, message, advice=f"choose from {', '.join(code.inputs)}")


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.sizes": [4, 0, 0]},
    good={f"{LOADER}.sizes": [8, 0, 0]},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def too_few_samples(job: Job) -> Findings:
    """The first of the Megatron loader's `sizes` counts the samples for training: at least one global batch.

    In sink mode they must last for `sink_size` steps.
    """
    sizes = job.data.loader.sizes
    sink_size = job.batch.sink_size
    if not sizes.given:
        return
    samples, *others = sizes.value
    steps = (job.task.epochs.if_known() or 0) * (samples // job.global_batch)
    if samples < job.global_batch:
        message = f"{samples} samples do not fill one global batch of {job.global_batch}"
        yield Finding(sizes, message, {sizes: [job.global_batch, *others]}, confirmed=not job.data.starts_over)
    elif job.batch.sink_mode.value and 0 < steps < sink_size.value:
        yield Finding(sink_size, f"the job has only {steps} steps, fewer than `sink_size`", {sink_size: 1})


@rule(
    "error",
    bad={f"{MODEL}.use_attn_mask_compression": True},
    good={f"{MODEL}.use_attn_mask_compression": False},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def compressed_mask(job: Job) -> Findings:
    """A compressed attention mask is 2048 x 2048, so the sequence must be at least as long."""
    if not job.model.code.is_tested or not job.task.trains:
        return
    _, *masks = job.model.compressed_masks
    for mask in (*masks, job.data.loader.compressed_mask):
        if mask.if_known() and job.model.sequence.value < COMPRESSED_MASK_LENGTH:
            message = (
                f"`{mask.name}` needs a sequence of {COMPRESSED_MASK_LENGTH} or more, not {job.model.sequence.value}"
            )
            yield Finding(mask, message, {mask: False})
