"""Values that are read and still do nothing: they need a switch that is off, or another value overrides them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msctx.config.config import OVERRIDE
from msctx.config.schema.values import KINDS_OF_TUNING
from msctx.config.tree import join, leaves, thaw
from msctx.diagnostics import to_yaml
from msctx.dialects.keys.unread import default_of, value_in_use
from msctx.job import Job
from msctx.job.setting import Setting


@dataclass(frozen=True)
class LostValue:
    setting: Setting[Any]
    reason: str
    fix: Mapping[str, Any] = field(default_factory=dict)
    is_plain: bool = False  # nothing in the file suggests that its writer knows
    advice: str = ""


@dataclass(frozen=True)
class Switch:
    """The keys are in the section of this role, or under this key. A key with a dot before it is at the top level."""

    section: str
    names: str
    switch: str
    otherwise: str  # what the job does while it is off
    changes_training: bool = True


_SWITCHES = (
    Switch("wrapper", "max_grad_norm", "use_clip_grad", "no gradient is clipped"),
    Switch("swap_config", "layer_swap op_swap", "swap", "nothing is swapped"),
    Switch("top_level", "lr_scale_factor", "lr_scale", "the learning rate is not scaled"),
    Switch("top_level", "layer_decay", "layer_scale", "all layers have one learning rate"),
    Switch("top_level", "eval_step_interval eval_epoch_interval", "do_eval", "the job never evaluates", False),
    Switch("top_level", "src_strategy_path_or_dir", "auto_trans_ckpt", "the weights are not resharded", False),
    Switch("top_level", "profile_start_step profile_stop_step profile_output", "profile", "nothing is profiled", False),
    Switch(
        "monitor_config",
        "local_loss_format local_norm_format device_local_norm_format device_local_loss_format "
        "optimizer_state_format weight_state_format check_for_global_norm throughput_baseline",
        "monitor_on",
        "nothing is monitored",
        False,
    ),
    Switch(
        "tensorboard",
        "log_loss_scale_to_tensorboard log_timers_to_tensorboard tensorboard_queue_size",
        "tensorboard_dir",
        "nothing is written for TensorBoard",
        False,
    ),
    Switch(
        "parallel",
        "parallel_optimizer_config optimizer_weight_shard_size",
        "enable_parallel_optimizer",
        "the optimizer's state is not sharded",
        False,
    ),
    Switch("swap", "layer_swap op_swap", "enable", "nothing is swapped"),
    Switch("mcore_config", "moe_router_bias_update_rate", "moe_router_enable_expert_bias", "the router has no bias"),
    Switch("mcore_config", "mtp_loss_scaling_factor", "mtp_num_layers", "the model has no MTP layer", False),
    Switch("mcore_config", "moe_shared_expert_intermediate_size", "shared_expert_num", "no expert is shared"),
)
# Setting one of these to true would not be enough.
_NEED_MORE = ("tensorboard_dir", "mtp_num_layers", "shared_expert_num", "layer_scale", "do_eval")
# Of two such arguments of a schedule, the second counts whenever it is given, also as 0.
_STEPS_AND_RATIOS = (("warmup_steps", "warmup_ratio"), ("decay_start_steps", "decay_start_ratio"))
# The older key of a CheckpointMonitor or of the top level, and the key of `checkpoint` that beats it.
_OF_THE_SAVER = {
    "save_checkpoint_steps": "save_interleaved_steps",
    "keep_checkpoint_max": "save_max",
    "directory": "save_path",
    "prefix": "prefix",
    "async_save": "async_save",
}


def lost_values(job: Job) -> Iterator[LostValue]:
    if not job.task.trains:
        return
    yield from _switched_off(job)
    yield from _of_schedules(job)
    yield from _of_corpus(job)
    if not job.config.is_pynative_file:
        yield from _of_optimizer(job)
        yield from _of_tuning(job)
        yield from _of_batch(job)
        yield from _of_savers(job)
        yield from _of_dataset_copy(job)
        yield from _of_data_skip(job)


def _switched_off(job: Job) -> Iterator[LostValue]:
    for row in _SWITCHES if job.registry.release.is_strict else ():
        section = next((each.key for each in job.components if each.role == row.section), row.section)
        settings = [
            each for name in row.names.split() if _asks_for_something(job, each := job.field(join(section, name)))
        ]
        if not settings:
            continue
        switch = value_in_use(job, join(section, row.switch))
        is_quiet = switch.given and not (row.changes_training and row.section == "wrapper")
        if switch.if_known() or is_quiet or (row.section == "mcore_config" and not switch.is_known):
            continue
        is_enough = row.switch not in _NEED_MORE
        fix = {switch.key: True} if is_enough else {}
        advice = "" if is_enough else f"set `{switch.key}`, or remove this key"
        reason = f"without `{switch.name}`, {row.otherwise}"
        yield LostValue(settings[0], reason, fix, row.changes_training and not switch.given, advice)


def _asks_for_something(job: Job, setting: Setting[Any]) -> bool:
    default = default_of(job, setting.key)
    return bool(setting.given and setting.value and (default.given or setting.value != default.if_known()))


def _of_schedules(job: Job) -> Iterator[LostValue]:
    schedules = [each for each in job.components if each.role == "lr" and job.registry.is_built_in(each)]
    for schedule in schedules if job.registry.release.since("1.6") else ():
        for steps, ratio in ((schedule[one], schedule[other]) for one, other in _STEPS_AND_RATIOS):
            if steps.if_known() and ratio.given:
                reason = f"`{ratio.name}: {to_yaml(ratio.value)}` counts instead"
                yield LostValue(steps, reason, {ratio.key: None}, not ratio.value, f"remove `{ratio.name}`")
    plain = job.field("lr_schedule")
    default = job.field("grouped_lr_schedule.default")
    if plain.given and job.schedule.groups:
        reason = "`grouped_lr_schedule.default` is the schedule of the other weights"
        if default.given and thaw(plain.value) != thaw(default.value):
            yield LostValue(plain, reason, {plain.key: None}, advice="remove it")


def _of_optimizer(job: Job) -> Iterator[LostValue]:
    rate = job.field("optimizer.learning_rate")
    if not rate.given or not job.task.trains_explicitly or job.field("grouped_lr_schedule").given:
        return
    if not job.field("lr_schedule").given and job.registry.release.since("1.6"):
        schedule = {"type": "ConstantWarmUpLR", "learning_rate": rate.value, "warmup_steps": 0}
        reason = "without an `lr_schedule`, the job trains with a cosine from 5e-5"
        yield LostValue(rate, reason, {rate.key: None, "lr_schedule": schedule}, True, "write it in an `lr_schedule`")
    elif (used := job.field("lr_schedule.learning_rate")).given and used.value != rate.value:
        reason = f"the job trains with `{used.key}`, which is {to_yaml(used.value)}"
        yield LostValue(rate, reason, {rate.key: None}, advice="remove it, and set the rate there")


def _of_tuning(job: Job) -> Iterator[LostValue]:
    section = job.model.tuning.section
    kind = job.field(section.key, "pet_type")
    if isinstance(section.if_known(), Mapping) and section.value and kind.if_known() not in KINDS_OF_TUNING:
        reason = f"`pet_type` is {to_yaml(kind.if_known())}, so the job builds no adapter and trains every weight"
        yield LostValue(section, reason, {kind.key: "lora"}, True, f"write one of {', '.join(KINDS_OF_TUNING)}")


def _of_batch(job: Job) -> Iterator[LostValue]:
    batch = job.batch
    if job.parallelism.dp_is != "fixed" or not job.parallelism.enabled.value:
        return
    outcome = f"so the global batch is {job.global_batch}"
    if batch.accumulation.value > 1 and job.mesh.pp > 1:
        fix = {batch.accumulation.key: 1, batch.micro_batches.key: batch.micro_batches.value * batch.accumulation.value}
        yield LostValue(batch.accumulation, f"a pipeline accumulates only over `micro_batch_num`, {outcome}", fix)
    elif batch.accumulation.value > 1 and not job.compiler_shards:
        reason = f"only semi-auto and auto mode accumulate, {outcome}"
        yield LostValue(batch.accumulation, reason, {batch.accumulation.key: 1})
    if batch.micro_batches.value > 1 and job.degrees.pp == 1:
        advice = f"set it to 1; `{batch.accumulation.key}` accumulates without a pipeline"
        reason = f"there is no pipeline, {outcome}"
        yield LostValue(batch.micro_batches, reason, {batch.micro_batches.key: 1}, advice=advice)
    of_dataset = job.field("train_dataset.batch_size")
    if of_dataset.given and not batch.size.given and of_dataset.value != batch.size.value:
        yield LostValue(of_dataset, f"`{batch.size.key}` counts instead, {outcome}", {batch.size.key: of_dataset.value})
    stop = job.field("runner_config.stop_step")
    if stop.if_known() and job.registry.release.since("1.6"):
        advice = "add a TrainCallBack with this `stop_step` to `callbacks`"
        yield LostValue(stop, "the trainer builds no callback for it, so the job runs all its epochs", advice=advice)


def _of_savers(job: Job) -> Iterator[LostValue]:
    savers = [each for each in job.components if each.class_name == "CheckpointMonitor"]
    for dropped in savers[:-1]:
        yield LostValue(dropped.whole, "the trainer keeps only one CheckpointMonitor", advice="keep one of them")
    for saver in savers[-1:]:
        seconds = saver["save_checkpoint_seconds"]
        steps = saver.whole.value.get("save_checkpoint_steps", 1)
        if seconds.if_known() and steps:
            advice = "write `save_checkpoint_steps: 0` beside it"
            yield LostValue(seconds, f"`save_checkpoint_steps`, which is {steps}, counts instead", advice=advice)
    has_section = job.field("checkpoint").given and not job.checkpoints.saving.in_rank_folders
    if not has_section:
        return
    if not savers and not job.checkpoints.saving.saves:
        for name in ("save_interleaved_steps", "save_path"):
            if (setting := job.field("checkpoint", name)).given:
                advice = "add `- type: CheckpointMonitor` to `callbacks`"
                yield LostValue(setting, "no callback is a CheckpointMonitor, so the job never saves", {}, True, advice)
                break
    pairs = [(saver[old], new) for saver in savers[-1:] for old, new in _OF_THE_SAVER.items()]
    for older, name in (*pairs, (job.field("load_checkpoint"), "load_path")):
        newer = job.field("checkpoint", name)
        if older.if_known() and newer.given and older.value != newer.value:
            reason = f"`{newer.key}`, which is {to_yaml(newer.value)}, counts instead"
            yield LostValue(older, reason, {older.key: None}, advice="remove one of the two")


def _of_dataset_copy(job: Job) -> Iterator[LostValue]:
    """`--set` and a base config change only one of the two, and rightly."""
    copy = job.field("train_dataset_task.dataset_config")
    if not isinstance(copy.if_known(), Mapping) or not job.data.section.given or job.base_files:
        return
    for key, value in leaves(copy.value):
        used = job.field("train_dataset", key)
        is_changed_later = any(
            origin is OVERRIDE and f"{used.key}.".startswith(f"{changed}.")
            for changed, origin in job.config.origins.items()
        )
        if value is not None and thaw(used.if_known()) != thaw(value) and job.config.path and not is_changed_later:
            reason = "the trainer replaces `dataset_config` with `train_dataset`"
            yield LostValue(job.field(copy.key, key), reason, advice=f"write it as `{used.key}`")
            return


def _of_corpus(job: Job) -> Iterator[LostValue]:
    corpus = job.data.loader.corpus
    if corpus is None:
        return
    at_ends = [corpus[name] for name in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")]
    asked = next((each for each in (*at_ends, corpus["create_compressed_eod_mask"]) if each.if_known()), None)
    if asked and not corpus["eod"].given:
        advice = "set `eod` to the id of the token that ends each document"
        yield LostValue(asked, "without `eod`, the loader sees no document end", is_plain=True, advice=advice)
    resets = corpus["reset_attention_mask"]
    if resets.if_known() and not job.data.loader.mask_column:
        advice = "set `create_attention_mask: true` and add its column, or remove this key"
        yield LostValue(resets, "the loader makes no mask, so documents attend to one another", advice=advice)


def _of_data_skip(job: Job) -> Iterator[LostValue]:
    steps = job.field("data_skip_steps")
    if steps.if_known() and job.field("ignore_data_skip").if_known():
        yield LostValue(steps, "`ignore_data_skip` is on, so no data is skipped", advice="remove one of the two")
