"""Keys and values that take no effect."""

from collections.abc import Mapping
from typing import Any

from msctx.config.schema.releases import releases_with, span
from msctx.config.tree import thaw
from msctx.diagnostics import Fix, some_of, to_yaml
from msctx.dialects import ANY_TRAINER, Custom
from msctx.dialects.keys.flat import flat_keys
from msctx.dialects.keys.lost_values import lost_values
from msctx.dialects.keys.unread import NO_VALUE, Meaning, UnreadKey, unread_keys, value_in_use
from msctx.huggingface.tokens import vocabulary_size
from msctx.job import Job
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.rules.topics.examples import CORPUS, LOADER

# Without these the trainer fails, so a near spelling can mean nothing else.
_INDISPENSABLE = (
    "run_mode",
    "use_legacy",
    "model",
    "trainer",
    "train_dataset",
    "train_dataset_task",
    "parallel_config",
)


@rule(
    "error",
    bad={"num_train_epochs": 3},
    good={"num_train_epochs": None},
    dialects=ANY_TRAINER,
    after_setup=True,
    is_last_resort=True,
)
def unread_key(job: Job) -> Findings:
    """Nothing reads this key, so the job runs without it. The keys that are read come from each release's source.

    It is an error where the key plainly means something that the job then does not do: a key of another section,
    family or release, a near spelling, or the name that Hugging Face's Trainer, peft, LLaMA-Factory or Megatron has.
    Otherwise it is a warning. A name that stands in the source of your script or of `--register-path` counts as read.
    """
    for unread in unread_keys(job):
        if _is_harmless(job, unread):
            continue
        if unread.meaning:
            yield _with_meaning(job, unread, unread.meaning)
        elif job.uses_every_section:  # a script may read keys of its own
            setting = unread.setting
            advice = "remove it; if your own code reads it, name that code with `--register-path`"
            yield Finding(setting, f"nothing reads `{setting.key}`", {setting: None}, advice, confirmed=False)
    if job.config.is_pynative_file and job.base_files:
        message = "MindFormers 2 does not read `base_config` in a PyNative file"
        yield Finding(job.field("base_config"), message, advice="copy the keys of the bases into this file")


@rule("note", bad={"use_wrapper": True}, good={"use_wrapper": None}, dialects=ANY_TRAINER)
def leftover_keys(job: Job) -> Findings:
    """Nothing reads these keys, and that does no harm.

    They are off, or say what the job does anyway, or come from MindFormers' own configs or from a config.json.
    """
    harmless = [unread.setting for unread in unread_keys(job) if _is_harmless(job, unread)]
    if harmless and job.uses_every_section:
        names = some_of([f"`{each.name}`" for each in harmless], 5)
        yield Finding(harmless[0], f"nothing reads {names}", dict.fromkeys(harmless), "this does no harm")


@rule(
    "error",
    bad={"model": None, "trainer": None, "mode": 1},
    good={"mode": None, "context.mode": 1},
    dialects=(Custom,),
)
def flat_option(job: Job) -> Findings:
    """This option belongs in a section. At the top level it does not reach MindSpore, and the job has another value.

    A script's flags often have such keys. Put them in their sections, or give `build_context` their `overrides`.
    """
    for flat in flat_keys(job):
        setting = flat.setting
        message = f"`{setting.key}` at the top level is not applied; the option is `{flat.home}`"
        yield Finding(setting, message, Fix({flat.home: thaw(setting.value)}))


def _is_harmless(job: Job, unread: UnreadKey) -> bool:
    meaning = unread.meaning
    if meaning and meaning.key and meaning.value is not NO_VALUE:
        used = value_in_use(job, meaning.key).if_known()
        is_off = not unread.setting.value and isinstance(meaning.value, str)  # such as `bf16: false`
        return is_off or not (used or meaning.value) or thaw(used) == thaw(meaning.value)
    is_a_guess = job.registry.suited is not None and bool(meaning and meaning.releases)
    is_unsure = is_a_guess or (not job.registry.release.is_strict and not (meaning and meaning.key))
    return unread.is_leftover or not unread.setting.value or is_unsure


def _with_meaning(job: Job, unread: UnreadKey, meaning: Meaning) -> Finding:
    setting = unread.setting
    release = job.registry.release
    message = f"nothing reads `{setting.key}`"
    is_sure = release.is_strict and _is_read_by_this_release(job)
    if meaning.releases:
        message = f"MindFormers {release.name} does not read `{setting.key}`; it is in {span(list(meaning.releases))}"
        is_left_behind = unread.section.part.role == "config" and not meaning.releases[-1].since(release.name)
        advice = "use that release, or remove it"
        return Finding(setting, message, advice=advice, confirmed=is_sure and not is_left_behind)
    if not meaning.key:
        advice = meaning.advice or "remove it: this trainer has no such setting"
        return Finding(setting, message, advice=advice, confirmed=is_sure)
    used = value_in_use(job, meaning.key)
    message += f", so {_instead(used)}"
    if meaning.is_misspelt:
        is_needed = meaning.key in _INDISPENSABLE
        among = unread.section.read if is_needed else ()  # the fix is safe only where the job cannot run as it is
        return renaming(setting, used.name or meaning.key, message, among=among, confirmed=is_sure or is_needed)
    fix = _moved(job, setting, meaning)
    advice = meaning.advice or (f"write it as `{meaning.key}`" if fix else f"set `{meaning.key}` instead")
    # A file that also has the right key may mean either, unless that is only a path which is left empty.
    return Finding(setting, message, fix, advice, confirmed=is_sure and not _is_stated(used))


def _is_stated(used: Setting[Any]) -> bool:
    return used.given and used.value != ""


def _is_read_by_this_release(job: Job) -> bool:
    """A trainer that msctx has not seen gets the whole config. A class of other releases shows whose the file is."""
    unknown = (each for each in job.components if each.class_name and job.registry.signature(each) is None)
    return not any(each.role == "trainer" or releases_with(each.role, each.class_name) for each in unknown)


def _instead(used: Setting[Any]) -> str:
    value = used.if_known()
    if value in (None, ""):
        return f"the job has no `{used.key}`"
    if isinstance(value, Mapping):
        return f"the job goes by `{used.key}`"
    return f"`{used.key}` is {to_yaml(thaw(value))[:60]}" + ("" if used.given else ", its default")


def _moved(job: Job, setting: Setting[Any], meaning: Meaning) -> Fix:
    """A section that is not there may need more than this one key."""
    section = meaning.key.rpartition(".")[0]
    has_place = not section or job.field(section).given or section in job.registry.release.closed_sections
    if meaning.value is NO_VALUE or not has_place:
        return Fix()
    return Fix({setting.key: None, meaning.key: thaw(meaning.value)})


@rule(
    "error",
    bad={"runner_wrapper": {"type": "MFTrainOneStepCell", "max_grad_norm": 0.5}},
    good={"runner_wrapper.use_clip_grad": True},
    dialects=ANY_TRAINER,
    after_setup=True,
    is_last_resort=True,
)
def lost_value(job: Job) -> Findings:
    """The key is read, but its value does nothing: it needs a switch that is off, or another value overrides it.

    It is an error if the training changes, and nothing in the file suggests that this is meant.
    """
    for lost in lost_values(job):
        message = f"`{lost.setting.key}` has no effect: {lost.reason}"
        is_sure = lost.is_plain and _is_read_by_this_release(job)
        yield Finding(lost.setting, message, Fix(lost.fix), lost.advice, confirmed=is_sure)


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.eod": 2, f"{LOADER}.config.pad": 2},
    good={f"{LOADER}.config.pad": -1},
    dialects=ANY_TRAINER,
    after_setup=True,
    is_last_resort=True,
)
def token_ids(job: Job) -> Findings:
    """A token's id must be within the model's vocabulary, and Megatron's `pad` must be no real token.

    Its loader takes each `pad` out of the loss, and feeds 0 in its place.
    """
    vocabulary = job.model.vocab
    corpus = job.data.loader.corpus
    if corpus and corpus["eod"].given and corpus["eod"].value == corpus["pad"].if_known() not in (None, -1):
        message = "`pad` is also `eod`, so the model never sees or learns the end of a document"
        yield Finding(corpus["pad"], message, {corpus["pad"]: -1})
    if not job.task.trains or not vocabulary.is_known or not job.model.code.is_built_in:
        return
    of_corpus = [corpus["eod"]] if corpus else []
    of_data = [each["pad_token_id"] for each in job.data.loader.handlers]
    for setting in (*of_corpus, *of_data):
        if type(setting.if_known()) is int and setting.value >= vocabulary.value:
            message = f"`{setting.name}` is {setting.value}, past the model's vocabulary of {vocabulary.value}"
            yield Finding(setting, message, advice="use the id that this model's tokenizer has", confirmed=False)
    folder = job.pretrained_folder
    stored = job.model.stored.get(vocabulary.name)
    is_changed = not stored or stored.value != vocabulary.value  # reading a large tokenizer takes some time
    if folder and job.data.loader.takes_models_tokenizer and is_changed and vocabulary.value < vocabulary_size(folder):
        message = f"the tokenizer has {vocabulary_size(folder)} tokens, and the model only {vocabulary.value}"
        yield Finding(vocabulary, message, advice="give the model the vocabulary of its tokenizer")
