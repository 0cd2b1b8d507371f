"""From an mcore config of graph mode to a PyNative file of MindFormers 2."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from msctx.authoring.migration.from_legacy import MODEL
from msctx.authoring.migration.move import Move
from msctx.authoring.starter.model import mcore_keys
from msctx.config.schema.pynative import CP_METHODS, DISPATCHERS, LIMITS
from msctx.config.schema.releases import MINDFORMERS_RELEASES, RELEASES
from msctx.diagnostics import MsctxError, to_yaml
from msctx.job import Job
from msctx.job.config_json import in_older_form
from msctx.job.families import BIAS_CALLBACK, FAMILIES
from msctx.job.sections import Setting
from msctx.job.stages import balanced_chunks

NO_CLIPPING = 1.0e9
# The same setting in graph mode, and in a PyNative file.
KEYS = {
    "train_precision_sync": "training.deterministic",
    "profile": "profiler.enable_profiling",
    "profile_start_step": "profiler.start_step",
    "profile_stop_step": "profiler.end_step",
    "profile_memory": "profiler.profile_memory",
    "profile_output": "profiler.output_path",
    **{key: key for key in ("context.device_target", "output_dir", "msctx")},
    **{
        f"train_dataset.{name}": f"train_dataset.{name}"
        for name in ("drop_remainder", "num_parallel_workers", "prefetch_size", "numa_enable")
    },
    "train_dataset.python_multiprocessing": "train_dataset.dataloader.python_multiprocessing",
}
SAVING = {
    "prefix": "prefix",
    "save_checkpoint_steps": "save_interleaved_steps",
    "keep_checkpoint_max": "save_max",
    "async_save": "async_save",
    "remove_redundancy": "remove_redundancy",
}
LORA = ("target_modules", "exclude_layers", "lora_rank", "lora_alpha", "lora_dropout")

_DEFAULT_STEPS = 1000
_DEVIATION = 0.01
_LOADER = "train_dataset.data_loader"
_NEW_LOADER = "train_dataset.dataloader"
_SPEED = "it steers the compiler; only the speed or the memory changes"
_NOT_IN_THE_MODEL = {
    "fp32_residual_connection": "the residual is kept in the compute type, so the loss differs a little",
    "attention_dropout": "attention has no dropout there",
    "moe_expert_capacity_factor": "experts have no capacity there, so no token is dropped",
    "moe_z_loss_coeff": "the router has no z-loss there",
    "input_sliced_sig": "that model never shifts the labels",
    "qkv_concat": "it only matters for loading Hugging Face's weights in graph mode",
}
_REASONS = {
    **dict.fromkeys(("parallel", "parallel_config", "context", "recompute_config"), _SPEED),
    **dict.fromkeys(
        ("trainer", "train_dataset_task", "runner_wrapper.type"), "there is only one such class, so it is not named"
    ),
    **dict.fromkeys(("runner_config.sink_mode", "runner_config.sink_size"), "there is no data sink; nothing changes"),
    **dict.fromkeys(
        ("auto_trans_ckpt", "src_strategy_path_or_dir", "load_ckpt_format", "only_save_strategy"),
        "its checkpoints load into any layout",
    ),
    **dict.fromkeys(("do_eval", "eval_dataset", "eval_dataset_task", "metric"), "that trainer does not evaluate"),
    "context.max_device_memory": "that trainer never applies it, so MindSpore takes 15/16 of the free memory",
    "runner_wrapper.scale_sense": "there is no loss scaling, so compute in bfloat16",
    "recompute_config.select_recompute": "these activations are kept, unless you list them under `select_module`",
    "swap_config": "nothing is swapped, unless you list the layers under `swap`",
    "optimizer.swap": "the optimizer's state stays on the device, so the job needs more memory",
    "optimizer.use_fused": "it has one kind of AdamW",
    "train_dataset.construct_args_key": "each column goes to the input of its own name",
    "train_dataset": "that trainer does not read it",
    "monitor_config": "these figures are not logged, unless you set them under `monitor`",
}


def to_pynative(move: Move) -> Job:
    job = move.job
    _refuse_what_it_lacks(job)
    for key in ("run_mode", "use_legacy", "use_parallel", "context.mode"):
        if move.take(key) is not None:
            move.dropped[key] = "the kind of file, and its launcher, now say this"
    move.carry("seed", "training.seed", 0)
    _training(move)
    _parallelism(move)
    _model(move)
    _optimizer(move)
    _dataset(move)
    _checkpoints(move)
    for old, new in KEYS.items():
        move.carry(old, new)
    new_job = move.finish(_REASONS, "that trainer has no such setting")
    chunks = job.chunks()
    if (len(chunks), len(chunks[0])) != (new_job.interleave, new_job.mesh.pp) or any(0 in row for row in chunks):
        chunks = balanced_chunks(job.layers, new_job.mesh.pp, new_job.interleave)  # a range cannot be empty
    counts = job.recomputed_layers()
    return new_job.changed(new_job.stage_changes(chunks, counts if new_job.mesh.pp > 1 else [sum(counts)]))


def _refuse_what_it_lacks(job: Job) -> None:
    model = job.model
    if not model.family.name:
        raise MsctxError(
            f"the model is not known, since {job.checkpoints.model_folder.if_known()} holds no config.json here"
        )
    if not (model.family.in_pynative and model.code.is_built_in):
        known = ", ".join(name for name, family in FAMILIES.items() if family.in_pynative)
        raise MsctxError(
            f"MindFormers 2 has no PyNative class for {model.code.name or model.family.name}, only for {known}"
        )
    for setting, value in (
        ("optimizer.type", job.optimizer.name.value),
        (f"{_NEW_LOADER}.type", job.config[f"{_LOADER}.type"]),
    ):
        if not LIMITS[setting].takes(value):
            names = " or ".join(LIMITS[setting].spellings)
            raise MsctxError(f"the PyNative trainer has no {to_yaml(value)}, only {names}")


def _training(move: Move) -> None:
    job = move.job
    clips = move.take("runner_wrapper.use_clip_grad", False)
    norm = float(move.take("runner_wrapper.max_grad_norm", 1.0))
    move.values |= {"training.global_batch_size": job.global_batch, "training.max_norm": norm if clips else NO_CLIPPING}
    stated = move.take("lr_schedule.total_steps", -1)
    samples = _samples(job)
    steps = stated if stated > 0 else None
    if samples:
        steps = job.task.epochs.value * (samples // job.global_batch)
    if steps is None:
        move.drop(
            "runner_config.epochs", f"that trainer counts steps: set `training.steps`, which is now {_DEFAULT_STEPS}"
        )
        move.notes.append(f"The size of the data is not known here, so `training.steps` is {_DEFAULT_STEPS}. Set it.")
    elif 0 < stated != steps:
        move.dropped["lr_schedule.total_steps"] = f"the schedule now spans the job's {steps:,} steps, not {stated:,}"
    move.take("runner_config.epochs")
    move.values["training.steps"] = steps or _DEFAULT_STEPS
    move.carry_section("lr_schedule", "lr_scheduler")


def _samples(job: Job) -> int | None:
    """Counts the samples of one epoch. Records count only where each becomes one sample."""
    loader = job.data.loader
    if loader.sizes.given:
        return loader.sizes.value[0]
    files = [each.path for each in job.inputs if each.content == "data" and each.path]
    keeps_records = all(each.class_name in ("AlpacaInstructDataHandler", "rename_columns") for each in loader.handlers)
    with suppress(OSError, ValueError, TypeError):
        return sum(_records(file) for file in files) if keeps_records else None
    return None


def _records(file: Path) -> int:
    with file.open(encoding="utf-8-sig") as text:
        is_a_list = text.read(4096).lstrip().startswith("[")
        text.seek(0)
        return len(json.load(text)) if is_a_list else sum(bool(line.strip()) for line in text)


def _parallelism(move: Move) -> None:
    job = move.job
    mesh = move.job.mesh
    parallelism = move.job.parallelism
    pp = mesh.pp if job.model.family.pynative_pipeline else 1
    if pp != mesh.pp:
        move.drop(parallelism.pp.key, "this model takes no pipeline there, so the stages become data-parallel ranks")
    dp, size, _ = move.split_batch(mesh.mp * mesh.cp * pp)
    chunks = job.interleave if 1 < pp <= job.layers // job.interleave else 1
    shards = job.layout.shard_size
    # Without a pipeline, only sharding keeps a rank's share of the weights as small as it was.
    is_sharded = job.layout.optimizer_level or pp != mesh.pp or mesh.ep > mesh.mp * mesh.cp
    new: dict[str, Any] = {
        "tensor_parallel": mesh.mp,
        "sequence_parallel": mesh.mp > 1,
        "context_parallel": mesh.cp,
        "pipeline_parallel": pp,
        "expert_parallel": mesh.ep,
        "pipeline_parallel_interleave_num": chunks,
    }
    takes_size = 0 < shards < dp and dp % shards == 0 and shards * mesh.mp * mesh.cp % mesh.ep == 0
    new["data_parallel_shard"] = 1
    if is_sharded:
        new["data_parallel_shard"] = shards if takes_size else -1
    schedule = "gpipe" if job.layout.scheduler == "gpipe" else "1f1b"
    new["pipeline_parallel_schedule"] = "interleaved_1f1b" if chunks > 1 else schedule
    if mesh.cp > 1:
        new["context_parallel_method"] = CP_METHODS.get(parallelism.cp_algorithm.value, "colossal")
        if "hybrid" in new.values():
            new["ulysses_degree_in_cp"] = parallelism.ulysses_degree.value
    if dispatcher := move.take(f"{MODEL}.moe_token_dispatcher_type"):
        new["moe_token_dispatcher_type"] = DISPATCHERS.get(dispatcher, "alltoall")
    move.values |= {f"parallelism.{name}": value for name, value in new.items()} | {"training.local_batch_size": size}
    move.carry(f"{MODEL}.npu_nums_per_device", "parallelism.npu_nums_per_device")
    if mesh.mp == 1:
        move.drop(parallelism.sequence_parallel.key, "it has no effect without tensor parallelism")
    batch = job.batch
    pipeline = job.pipeline
    optimizer = job.optimizer
    used: tuple[Setting[Any], ...] = (
        *parallelism.degrees.values(),
        parallelism.sequence_parallel,
        parallelism.cp_algorithm,
        parallelism.ulysses_degree,
        batch.size,
        batch.micro_batches,
        batch.accumulation,
        batch.interleaved_copies,
        job.recompute.layers,
    )
    for setting in (
        *used,
        pipeline.chunks,
        pipeline.offset,
        pipeline.interleaved,
        optimizer.sharded,
        optimizer.shard_size,
    ):
        move.take(setting.key)


def _model(move: Move) -> None:
    model = move.job.model
    release = RELEASES[MINDFORMERS_RELEASES[-1]]
    stored = mcore_keys(in_older_form(model.config_json), model.family, release) if model.stored else {}
    move.values |= {f"model.{name}": value for name, value in stored.items()}
    for name, reason in _NOT_IN_THE_MODEL.items():
        move.drop(f"{MODEL}.{name}", reason)
    if model.tuning.section.given:
        for name, default in (dict.fromkeys(LORA) | {"lora_dropout": model.tuning.dropout.value}).items():
            move.carry(f"{MODEL}.pet_config.{name}", f"lora_config.{name}", default)
        move.drop(f"{MODEL}.pet_config", "LoRA freezes every other weight there")
    if not model.flash_attention.value:
        move.drop(f"{MODEL}.use_flash_attention", "flash attention always runs there")
    deviation = model.field("init_method_std")
    if deviation.if_known() != _DEVIATION:
        move.drop(deviation.key, f"new weights always have a deviation of {_DEVIATION} there")
    move.carry_section(MODEL, "model")
    move.values["model.initializer_range"] = _DEVIATION
    if model.activation.if_known() == "swiglu" and not model.fused_activation.value:
        move.values["model.hidden_act"] = "silu"  # the same function, in a gated layer
    move.values |= {
        "model.model_type": model.family.name,
        "model.architectures": model.code.name,
        "model.seq_length": model.sequence.value,
        "model.use_flash_attention": True,
    }
    if move.job.mesh.cp > 1 and not move.job.data.loader.compressed_mask.value:
        move.values["model.use_attn_mask_compression"] = True


def _optimizer(move: Move) -> None:
    name = move.job.optimizer.name.value
    move.carry("optimizer.type", default=name)
    defaults = move.job.registry.release.signature("optimizer", name).defaults
    if name == "AdamW":
        move.carry("optimizer.betas", default=defaults["betas"])
        move.carry("optimizer.eps", default=defaults["eps"])
    move.values["optimizer.weight_decay"] = float(move.take("optimizer.weight_decay", defaults.get("weight_decay", 0)))
    move.drop("optimizer.learning_rate", "the schedule gives the learning rate, as it did before")
    if name != "AdamW":
        move.drop("optimizer.swap", _REASONS["optimizer.swap"])
        move.carry_section("optimizer", "optimizer")


def _dataset(move: Move) -> None:
    job = move.job
    loader = move.job.data.loader
    move.carry("train_dataset.input_columns", f"{_NEW_LOADER}.column_names", list(loader.columns) or None)
    if loader.is_megatron:
        move.carry(
            f"{_LOADER}.config.create_compressed_eod_mask", f"{_NEW_LOADER}.config.create_compressed_eod_mask", False
        )
    elif loader.options:
        move.carry(f"{_LOADER}.create_compressed_eod_mask", f"{_NEW_LOADER}.create_compressed_eod_mask", False)
    move.carry(f"{_LOADER}.dataset_dir", f"{_NEW_LOADER}.dataset_files")
    move.carry_section(_LOADER, _NEW_LOADER)
    for handler in move.values.get(f"{_NEW_LOADER}.handler", ()):
        if "tokenizer" in handler and (folder := job.checkpoints.model_folder.if_known()):
            handler["tokenizer"].setdefault("pretrained_model_dir", folder)


def _checkpoints(move: Move) -> None:
    job = move.job
    move.take("callbacks")
    move.values["checkpoint.enable_save"] = False
    for part in job.components:
        if part.role != "callback":
            continue
        if part.class_name == "CheckpointMonitor":
            defaults = job.registry.release.signature(part.role, part.class_name).defaults
            move.values |= {f"checkpoint.{new}": part[old].otherwise(defaults[old]) for old, new in SAVING.items()}
            folder = part["directory"].otherwise(job.output_dir({}))
            move.values |= {"checkpoint.enable_save": True, "checkpoint.save_path": f"{folder}/checkpoint"}
            others = (each for name, each in part.arguments.items() if name not in (*SAVING, "directory"))
            move.dropped |= {each.key: "that trainer saves in one way, as safetensors" for each in others}
        else:
            is_built_in = part.class_name in ("MFLossMonitor", BIAS_CALLBACK)
            move.dropped[part.key] = f"{part.class_name}: " + (
                "that trainer does this by itself" if is_built_in else "it will not run"
            )
    move.carry_section("checkpoint", "checkpoint")
    if not job.weights:
        move.drop("resume_training", "the config names no checkpoint to resume from")
    folder = move.take("pretrained_model_dir")
    load = move.take("load_checkpoint")
    resumes = move.take("resume_training")
    if load or folder:
        move.values |= {"checkpoint.load_path": load or folder, "checkpoint.no_load_optim": not resumes}
    move.notes.append(
        "For this model the PyNative trainer loads only `iteration_N` folders, and neither Hugging Face's weights "
        "nor `rank_N` folders. A job that needs those must stay in graph mode. Save into a new folder."
    )
