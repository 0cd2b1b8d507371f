"""Keys and values of the sections that only MindFormers' trainer reads."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from msctx.config.schema.kinds import BOOLEAN, EXACT_NUMBER, FLAG, RECOMPUTE, Kind, either
from msctx.config.schema.options import OPTIONS, Option
from msctx.config.schema.source import Signature
from msctx.config.schema.values import EXPECTED_VALUES, PYTHON_TYPES, REQUIRED_VALUES, SUPPLIED, is_weight
from msctx.config.tree import thaw
from msctx.diagnostics import nearest, to_yaml
from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER
from msctx.dialects.keys.sections import Section
from msctx.dialects.keys.unread import meaning_of
from msctx.job import Job
from msctx.job.sections import Changes, Component, Setting
from msctx.rules.rule import Finding, Findings, renaming, rule
from msctx.rules.topics.examples import CORPUS, DP

_NEEDS_DECIMAL_POINT = "YAML reads a number with an exponent as text unless it has a decimal point"


@rule(
    "error",
    bad={"runner_config.epoch": 2},
    good={"runner_config.epoch": None, "runner_config.epochs": 2},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def unknown_setting(job: Job) -> Findings:
    """MindFormers refuses unknown keys in some sections, such as `runner_config`."""
    release = job.registry.release
    for part in job.components:
        known = release.closed_sections.get(part.role)
        if known is None or part.role == "parallel_config":  # whose keys are checked as they are read
            continue
        for name in part.settings:
            if name not in known:
                yield _unknown_in_section(job, part, name, [other for other in known if other not in part.settings])
    sections = {part.role: part for part in job.components}
    code = job.model.code
    if "model" not in sections:
        return
    model = sections["model"]
    for part in (code.config, code.architecture):
        name = part.key.rpartition(".")[2]
        if not part.whole.given and (near := nearest(name, model.settings, cutoff=0.75)):
            yield renaming(model[near], name, f"`model` has no `{name}`", among=[name])
            return


def _unknown_in_section(job: Job, part: Component, name: str, unused: list[str]) -> Finding:
    setting = part[name]
    message = f"MindFormers {job.registry.release.name} has no `{name}` in `{part.key}`"
    # The releases before 1.6 took any key there, and a guess at the release may be wrong.
    confirmed = job.registry.suited is None or job.data.section.given
    if near := nearest(name, unused, cutoff=0.75):
        return renaming(setting, near, message, among=unused, confirmed=confirmed)
    meaning = meaning_of(job, setting, Section(part, frozenset(unused)))
    advice = meaning and (meaning.advice or (meaning.key and f"set `{meaning.key}` instead"))
    return Finding(setting, message, {} if advice else {setting: None}, advice or "remove it", confirmed=confirmed)


@rule("warning", bad={"run_mode": None}, good={"run_mode": "train"}, dialects=GRAPH_TRAINER)
def no_run_mode(job: Job) -> Findings:
    """Without `run_mode`, MindFormers fills in no section's defaults, and run_mindformer.py does not train.

    It is a warning, since the script's `--run_mode` may give it.
    """
    trainer = job.task.trainer
    run_mode = job.task.run_mode
    if trainer.given and run_mode.state == "default":
        yield Finding(trainer, "the config has a `trainer`, but no `run_mode`", {run_mode: "train"})


@rule(
    "error",
    bad={"lr_schedule.learning_rate": "1e-5"},
    good={"lr_schedule.learning_rate": 1.0e-5},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def wrong_value(job: Job) -> Findings:
    """The trainer takes values as YAML reads them: `1e-5` is text, and `0` is not `0.0`.

    It is a warning where the trainer starts and goes wrong later, as with `'false'`, which it takes for true.
    """
    refused = {each.key for each in job.problems if each.severity == "error"}
    for part in job.components:
        if part.is_typed:
            continue
        signature = job.registry.signature(part) or Signature()
        for name, setting in part.arguments.items():
            if setting.key in OPTIONS or setting.key in refused or (setting.value == "" and not part.key):
                continue
            broken = (
                (kind, sure) for kind, sure in _demands(job, part, signature, name) if not _takes(kind, setting.value)
            )
            for kind, confirmed in broken:
                yield _wrong(setting, kind, confirmed)
                break


def _demands(job: Job, part: Component, signature: Signature, name: str) -> Iterator[tuple[Kind[Any], bool]]:
    """Yields each kind that the value must be of, and whether the trainer has been seen to fail otherwise."""
    is_own = bool(part.class_key) and not job.registry.is_built_in(part) and part.role != "mcore_config"
    of_its_class = [f"{part.role} {part.class_name}"] if job.model.code.is_compiled else []
    scopes = [] if is_own else [part.role, *of_its_class]
    is_tested = job.registry.release.is_tested and job.task.trains
    yield from ((REQUIRED_VALUES[each][name], is_tested) for each in scopes if name in REQUIRED_VALUES.get(each, ()))
    if not any(name in SUPPLIED.get(scope, ()) for scope in scopes):
        yield from _of_signature(part, signature, name, is_tested)
    yield from ((EXPECTED_VALUES[each][name], False) for each in scopes if name in EXPECTED_VALUES.get(each, ()))
    defaults = job.registry.release.top_level_keys if not part.key else signature.defaults
    default = job.registry.release.closed_sections.get(part.role, defaults).get(name)
    if _spells_a_flag(part[name].value, default):
        yield BOOLEAN, False


def _of_signature(
    part: Component, signature: Signature, name: str, is_tested: bool
) -> Iterator[tuple[Kind[Any], bool]]:
    value = part[name].value
    enforced = signature.enforced.get(name, ())
    if types := [PYTHON_TYPES[each] for each in enforced if each in PYTHON_TYPES]:
        if "dict" not in enforced and not isinstance(value, Mapping):
            yield either(*types), True
    elif name in signature.numbers and isinstance(value, str) and value != "None":
        yield EXACT_NUMBER, is_tested and not part.role.endswith("config")  # a model leaves many of its keys unread


def _spells_a_flag(value: object, default: object) -> bool:
    is_flag = isinstance(default, bool) or default is None
    return is_flag and isinstance(value, str) and nearest(value, ("true", "false"), cutoff=0.75) is not None


def _takes(kind: Kind[Any], value: object) -> bool:
    try:
        kind.convert(value)
    except ValueError:
        return False
    return True


def _wrong(setting: Setting[Any], kind: Kind[Any], confirmed: bool) -> Finding:
    value = setting.value
    message = f"`{setting.name}` cannot be {to_yaml(thaw(value))[:60]}: expected {kind.expects}"
    label = _NEEDS_DECIMAL_POINT if re.fullmatch(r"[-+]?\d+[eE][-+]?\d+", str(value)) and isinstance(value, str) else ""
    for meaning in _meanings(value, kind):
        if _takes(kind, meaning):
            return Finding(setting, message, {setting: thaw(meaning)}, label=label, confirmed=confirmed, safe=True)
    spellings = FLAG.spellings if _takes(kind, True) else kind.spellings
    if isinstance(value, str) and (near := nearest(value, map(str, spellings))):
        fix = {setting: FLAG.parse(near) if near in FLAG.spellings else near}
        return Finding(setting, message, fix, f"did you mean {near}?", confirmed=confirmed)
    return Finding(setting, message, advice=f"write {kind.expects}", label=label, confirmed=confirmed)


def _meanings(value: object, kind: Kind[Any]) -> Iterator[Any]:
    """Other ways to write the same value."""
    if isinstance(value, tuple):
        yield from (tuple(map(read, value)) for read in (_as_float, _as_whole))
        if len(value) % 2 == 0 and all(map(is_weight, value[1::2])):  # each weight after its path
            yield tuple(item for pair in zip(value[1::2], value[::2], strict=True) for item in pair)
        return
    if isinstance(value, str):
        plain = value.lower().rpartition(".")[2]  # as in torch.float32
        yield from (name for name in kind.spellings if name.lower() == plain)
        if plain in ("true", "false"):
            yield FLAG.parse(plain)
    yield from (_as_whole(value), _as_float(value), str(value) if type(value) is int else value)


def _as_float(value: Any) -> Any:
    with suppress(ValueError, TypeError, OverflowError):
        return value if isinstance(value, bool) else float(str(value).rstrip(","))
    return value


def _as_whole(value: Any) -> Any:
    number = _as_float(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


@rule("error", bad={**CORPUS, DP: "8"}, good={DP: 8}, dialects=GRAPH_TRAINER, after_setup=True)
def needs_msctx_builder(job: Job) -> Findings:
    """msctx's `build_context` understands this spelling, but MindFormers' own refuses it or takes it for another.

    `check` cannot know which of the two will start a whole MindFormers job, so there a refusal is an error.
    """
    for option, setting in job.given_options:
        written = job.written(setting)
        normal = thaw(setting.value)
        if not setting.key.startswith("msctx") and _is_respelt(option, written, normal):
            message = f"only msctx reads {to_yaml(written)[:60]} as {to_yaml(normal)}"
            yield Finding(setting, message, {setting: normal}, safe=True, confirmed=_is_refused(job, option, written))


def _is_refused(job: Job, option: Option, written: Any) -> bool:
    """Whether the value reaches code that tests its type."""
    if not job.task.trainer.given or not job.registry.release.is_tested or not job.task.trains:
        return False
    if type(written) is int:
        return job.model.code.is_tested
    section = option.key.partition(".")[0]
    if section == "context":
        return bool(option.via) and not option.via.startswith("set_device")
    is_degree = any(option.key == each.key for each in (*job.parallelism.degrees.values(), job.batch.micro_batches))
    return job.compiler_shards and (is_degree or (section == "parallel" and bool(option.via)))


def _is_respelt(option: Option, written: Any, normal: Any) -> bool:
    if isinstance(written, Mapping | tuple) or normal is None or written in option.kind.spellings:
        return False
    if isinstance(written, str) and isinstance(normal, str):
        is_mindspores = written.upper() == normal and "_PARALLEL" in normal  # its own names for the modes
        return written != normal and not is_mindspores and not re.fullmatch(r"[\d.]+GB", written)
    if option.kind is RECOMPUTE and type(written) is int:  # MindFormers takes no number for a flag here
        return True
    return isinstance(written, str | float) and type(written) is not type(normal)


@rule(
    "error",
    bad={"optimizer.amsgrad": True},
    good={"optimizer.use_fused": True},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def fused_optimizer(job: Job) -> Findings:
    """Only the fused AdamW has `amsgrad` and `maximize`."""
    optimizer = job.optimizer
    if job.task.trains and optimizer.name.if_known() == "AdamW" and not optimizer.fused.if_known():
        for option in optimizer.fused_only:
            if not option.given:
                continue
            fix: Changes = {optimizer.fused: True} if option.value else {option: None}
            yield Finding(option, f"`{option.name}` needs `use_fused`", fix, confirmed=job.registry.release.is_tested)


@rule(
    "warning",
    bad={"use_skip_data_by_global_norm": True, "monitor_config": {"monitor_on": True, "check_for_global_norm": True}},
    good={"monitor_config.check_for_global_norm": False},
    dialects=GRAPH_TRAINER,
)
def norm_spikes(job: Job) -> Findings:
    """At a spike of the gradients' norm the monitor skips the step or stops the job. With both on, it raises."""
    skips = job.task.skips_spikes
    stops = job.task.stops_at_spikes
    if job.task.trains and skips.if_known() and stops.if_known():
        yield Finding(stops, f"`{stops.name}` and `{skips.name}` cannot both be on", {stops: False})


@rule(
    "error",
    bad={"swap_config": {"swap": True, "layer_swap": [{"layers": [0]}]}},
    good={"swap_config.layer_swap": [{"layers": [0], "backward_prefetch": 1}]},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def swap_entries(job: Job) -> Findings:
    """Each entry of `layer_swap` has `layers` and `backward_prefetch`; one of `op_swap` has `op_name` too.

    A layer that the model lacks is a warning: nothing is swapped for it.
    """
    for setting, needed in ((job.recompute.swapped_layers, ()), (job.recompute.swapped_operators, ("op_name",))):
        name = setting.name
        keys = (*needed, "layers", "backward_prefetch")
        if not job.task.trains or not setting.given:
            continue
        entries = setting.value if isinstance(setting.value, tuple) else (setting.value,)
        if not all(isinstance(entry, Mapping) and all(key in entry for key in keys) for entry in entries):
            yield Finding(setting, f"each entry of `{name}` needs {', '.join(keys)}", advice="add what is missing")
            continue
        numbers = [
            n for entry in entries if isinstance(entry["layers"], tuple) for n in entry["layers"] if type(n) is int
        ]
        if numbers and max(numbers) >= job.model.layers.value:
            layers = job.model.layers.value
            message = f"`{name}` names layer {max(numbers)}, but the model has {layers}"
            yield Finding(setting, message, advice=f"count the layers from 0 to {layers - 1}", confirmed=False)
