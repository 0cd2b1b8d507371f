"""What the job teaches: its labels, its end tokens, and the files of `msctx prepare`."""

from collections.abc import Iterator
from pathlib import Path

from msctx.diagnostics import plural, some_of
from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER
from msctx.dialects.loaders import ALPACA as ALPACA_HANDLER
from msctx.dialects.loaders import PACKING as PACKING_HANDLER
from msctx.huggingface.tokens import chat_template, has_other_tokenizer, has_tokenizer, special_tokens
from msctx.job import Job
from msctx.job.inputs import Input
from msctx.job.prepared import PreparedData, prepared_inputs
from msctx.job.sections import Changes
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import ALPACA, HANDLERS, MODEL, PACKING, PREPARED, RECORDS

_ALPACAS_END = "</s>"
_USE_PREPARE = "make the data with `msctx prepare`, and read it with no handler, as `msctx init --data` does"
_PREPARE_AGAIN = "run `msctx prepare` again, with this job's model"


@rule(
    "error",
    bad={**RECORDS, HANDLERS: [ALPACA | {"padding": False}, PACKING]},
    good={HANDLERS: [ALPACA]},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def labels_shifted_twice(job: Job) -> Findings:
    """Each label must be the token that follows its input. This job shifts them twice: it runs, but learns wrongly.

    Since MindFormers 1.7 the Alpaca handler shifts the labels. So does packing with `pack_strategy: pack`, and a legacy
    model without `input_sliced_sig`.
    """
    loader = job.data.loader
    model = job.model
    cause = "so the model learns to predict the token after the next"
    if len(loader.label_shifts) > 1:
        yield Finding(loader.label_shifts[1], f"packing shifts the labels a second time, {cause}", advice=_USE_PREPARE)
    elif loader.label_shifts and not loader.needs_sliced_inputs and model.cuts_labels:
        fix: Changes = {model.sliced_inputs: True}
        if loader.length.given:
            fix[loader.length] = model.sequence.value - 1
        yield Finding(loader.label_shifts[0], f"this handler and the model both shift the labels, {cause}", fix)


@rule(
    "error",
    bad={**RECORDS, HANDLERS: [ALPACA], "pretrained_model_dir": "chat_model"},
    good={"pretrained_model_dir": "with_tokenizer"},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def never_stops(job: Job) -> Findings:
    """No label of this fine-tuning job is one of the model's end tokens, so the model unlearns to stop.

    MindFormers' Alpaca handler ends each answer with the text `</s>`, which most models read as ordinary tokens. It
    also ignores the model's chat template. A rehearsal looks at the real labels, whatever makes them.
    """
    handler = next((each for each in job.data.loader.handlers if each.class_name == ALPACA_HANDLER), None)
    if handler and (folder := job.pretrained_folder or _tokenizer_folder(job)):
        special = special_tokens(folder)
        ends = [special.texts.get(token) for token in sorted(special.ends)]
        if ends and all(ends) and _ALPACAS_END not in ends:
            message = f"this handler ends each answer with the text {_ALPACAS_END}, but the model stops at "
            yield Finding(handler.whole, message + " or ".join(map(str, ends)), advice=_USE_PREPARE)
    files = list(prepared_inputs(job.inputs))
    if files and job.fine_tunes and not any(record.counted_ends for _, record in files):
        advice = "end the labels of each sample with the model's end token, and prepare the data again"
        yield Finding(files[0][0].setting, f"no label of {files[0][0].name} is an end token", advice=advice)


def _tokenizer_folder(job: Job) -> Path | None:
    paths = (each.path for each in job.inputs if each.content == "tokenizer" and each.path)
    return next((path if path.is_dir() else path.parent for path in paths), None)


@rule(
    "warning",
    bad={"run_mode": "predict", "pretrained_model_dir": "chat_model", f"{MODEL}.eos_token_id": 2},
    good={f"{MODEL}.eos_token_id": 5},
    dialects=GRAPH_TRAINER,
)
def other_end_token(job: Job) -> Findings:
    """A prediction stops at a token that does not end this model's answers, so it runs on, or stops too soon."""
    setting = job.model.end_tokens
    folder = job.pretrained_folder or _tokenizer_folder(job)
    if not job.task.predicts or not folder or (job.is_mcore and not setting.given):
        return
    special = special_tokens(folder)
    value = setting.if_known()
    tokens = value if isinstance(value, tuple) else (value,)
    others = [token for token in tokens if isinstance(token, int) and token not in special.ends]
    if others and special.ends:
        ends = sorted(special.ends)
        message = f"`{setting.name}` has {special.described(others[0])}, but this model's answers end in "
        yield Finding(setting, message + some_of(list(map(special.described, ends))), {setting: ends})


@rule(
    "error",
    bad={**PREPARED, f"{MODEL}.seq_length": 512},
    good={f"{MODEL}.seq_length": 256},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def prepared_data(job: Job) -> Findings:
    """A file of `msctx prepare` records its length, tokenizer and chat template, and the job must have the same.

    The loader must also read it as it is: with no handler that tokenizes or packs, and with a mask that keeps the
    samples of a row apart.
    """
    files = list(prepared_inputs(job.inputs)) if job.task.trains else []
    for file, record in files:
        yield from _other_model(job, file, record)
        yield from _wrong_reading(job, file, record)
    if len(files) == 1 and not job.data.loader.handlers:
        yield from _too_few_rows(job, *files[0])


def _too_few_rows(job: Job, file: Input, record: PreparedData) -> Iterator[Finding]:
    is_all = file.setting.if_known() == file.name and "*" not in file.name
    if is_all and record.rows < job.global_batch:
        message = f"{file.name} has {plural(record.rows, 'row')}, and one step takes {job.global_batch}"
        advice = "lower the batch, or prepare the data with a shorter --seq-length"
        yield Finding(file.setting, message, advice=advice, confirmed=not job.data.starts_over)


def _other_model(job: Job, file: Input, record: PreparedData) -> Iterator[Finding]:
    sequence = job.model.sequence
    if sequence.if_known() not in (None, record.length):
        message = f"{file.name} has rows of {record.length} tokens, but the model takes {sequence.value}"
        advice = f"set it to {record.length}, or prepare the data again with --seq-length {sequence.value}"
        yield Finding(sequence if sequence.given else file.setting, message, {sequence: record.length}, advice)
    folder = job.pretrained_folder
    if not folder or not has_tokenizer(folder):
        return
    if record.tokenizer and has_other_tokenizer(folder, record.tokenizer):
        message = f"{file.name} was prepared with another tokenizer than that of {folder}"
        yield Finding(file.setting, message, advice=_PREPARE_AGAIN)
    elif record.template and chat_template(folder) != (None if record.has_plain_template else record.template):
        message = f"{file.name} was prepared with another chat template than that of {folder}"
        yield Finding(file.setting, message, advice=_PREPARE_AGAIN)


def _wrong_reading(job: Job, file: Input, record: PreparedData) -> Iterator[Finding]:
    loader = job.data.loader
    if not loader.options:
        return
    for handler in loader.handlers:
        if handler.class_name in (ALPACA_HANDLER, PACKING_HANDLER):
            yield Finding(handler.whole, f"{file.name} holds whole rows already", advice="remove this handler")
    if job.model.cuts_labels:
        message = f"{file.name} has shifted labels, which the model would shift again"
        yield Finding(file.setting, message, {job.model.sliced_inputs: True})
    masks = loader.options["create_attention_mask"]
    inputs = job.data.model_inputs.if_known() or job.data.columns.if_known() or loader.columns
    if record.is_packed and not (masks.if_known() and loader.mask_column in inputs):
        advice = "set `create_attention_mask: true`, and give the model all five columns, as `msctx init --data` does"
        yield Finding(file.setting, f"the samples in a row of {file.name} would attend to one another", advice=advice)
    if not record.is_packed and loader.mask_column:
        message = f"{file.name} is not packed, so the loader cannot make a mask for it"
        yield Finding(file.setting, message, advice="prepare it without --no-pack, or turn the loader's masks off")
    length = loader.mask_length
    if loader.compressed_mask.if_known() and length.is_known and length.value <= record.most_samples_in_a_row:
        message = f"a row of {file.name} has {record.most_samples_in_a_row} samples, and its padding needs an entry too"
        yield Finding(length, message, {length: record.most_samples_in_a_row + 1})
