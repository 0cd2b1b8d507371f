"""From a PyNative file back to an mcore config of graph mode."""

from dataclasses import replace
from typing import Any

from msctx.authoring.migration.from_legacy import MODEL
from msctx.authoring.migration.move import Move
from msctx.authoring.migration.to_pynative import KEYS, LORA, NO_CLIPPING, SAVING
from msctx.config.schema.pynative import CP_METHODS, DISPATCHERS
from msctx.diagnostics import MsctxError
from msctx.job import Job
from msctx.job.families import BIAS_CALLBACK

_GRAPH_MODE: dict[str, Any] = {
    "use_legacy": False,
    "use_parallel": True,
    "trainer.type": "CausalLanguageModelingTrainer",
    "context.mode": 0,
    "parallel": {"parallel_mode": 1, "enable_alltoall": True, "full_batch": False},
    "runner_config.epochs": 1,
    "runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": 1.0},
    "train_dataset_task.type": "CausalLanguageModelDataset",
    "train_dataset.drop_remainder": True,
    f"{MODEL}.input_sliced_sig": True,
}
_REASONS = {
    "parallelism": "it steers FSDP or the schedule; only the speed or the memory changes",
    "context.max_device_memory": "it was never applied; graph mode's default of 58GB now holds",
    "training.rampup_batch_size": "graph mode has one global batch from the first step",
    **dict.fromkeys(
        ("recompute", "recompute_comm", "swap"), "these activations are kept, so the job needs more memory"
    ),
    "monitor": "these figures are not logged, unless you set them under `monitor_config`",
}


def from_pynative(move: Move) -> Job:
    job = move.job
    if not job.model.family.training_keys:
        raise MsctxError(f"mcore cannot train {job.model.code.name} in graph mode")
    move.values |= {
        "run_mode": "finetune" if job.weights else "train",
        **_GRAPH_MODE,
        "trainer.model_name": job.model.family.name,
    }
    move.carry("training.seed", "seed", job.field("training.seed").value)
    for old, new in KEYS.items():
        move.carry(new, old)
    norm = move.take("training.max_norm", 1.0)
    move.values["runner_wrapper"] = _GRAPH_MODE["runner_wrapper"] | {
        "use_clip_grad": norm < NO_CLIPPING,
        "max_grad_norm": norm,
    }
    for name in ("type", "weight_decay", *(("betas", "eps") if job.optimizer.name.value == "AdamW" else ())):
        move.carry(f"optimizer.{name}", default=job.field(f"optimizer.{name}").value)
    move.carry_section("optimizer", "optimizer")
    move.carry("lr_scheduler.learning_rate", "lr_schedule.learning_rate", job.field("lr_scheduler.learning_rate").value)
    move.carry_section("lr_scheduler", "lr_schedule")
    _model(move)
    _dataset(move)
    _checkpoints(move)
    return _laid_out(move)


def _model(move: Move) -> None:
    job = move.job
    move.carry_section("model", MODEL)
    move.values |= {f"{MODEL}.architectures": [job.model.code.name], f"{MODEL}.seq_length": job.model.sequence.value}
    move.values[f"{MODEL}.params_dtype"] = "float32"  # graph mode keeps no master copy
    if job.model.tuning.section.given:
        lora: dict[str, Any] = {name: job.field(f"lora_config.{name}").value for name in LORA}
        frozen = {"pet_type": "lora", "freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
        move.values[f"{MODEL}.pet_config"] = {name: value for name, value in lora.items() if value is not None} | frozen
        move.values["parallel.strategy_ckpt_config.only_trainable_params"] = False
        for name in LORA:
            move.take(f"lora_config.{name}")
    if dispatcher := move.take("parallelism.moe_token_dispatcher_type"):
        graph_names = {new: old for old, new in DISPATCHERS.items()}
        if job.model.expert_count:
            move.values[f"{MODEL}.moe_token_dispatcher_type"] = graph_names.get(dispatcher)


def _dataset(move: Move) -> None:
    job = move.job
    columns = list(job.data.columns.value)
    steps = move.take("training.steps", job.field("training.steps").value)
    move.take(job.data.columns.key)
    move.carry_section("train_dataset.dataloader", "train_dataset.data_loader")
    move.values |= {
        "train_dataset.input_columns": columns,
        "train_dataset.construct_args_key": columns,
        "parallel.dataset_strategy": [[1] * (4 if name == "attention_mask" else 2) for name in columns],
    }
    move.values["lr_schedule.total_steps"] = steps
    if job.data.loader.sizes.given:
        move.values["train_dataset.data_loader.sizes"] = [steps * job.global_batch, *job.data.loader.sizes.value[1:]]
    else:
        move.dropped["training.steps"] = (
            f"graph mode counts epochs: set `runner_config.epochs` to reach {steps:,} steps"
        )


def _checkpoints(move: Move) -> None:
    job = move.job
    callbacks: list[dict[str, Any]] = [{"type": "MFLossMonitor"}]
    if job.model.expert_count and job.model.experts.has_bias.value:
        callbacks.append({"type": BIAS_CALLBACK})
    saving = {old: move.take(f"checkpoint.{new}", job.field(f"checkpoint.{new}").value) for old, new in SAVING.items()}
    if folder := move.take("checkpoint.save_path"):
        saving["directory"] = folder.removesuffix("/checkpoint")
    if move.take("checkpoint.enable_save", True):
        callbacks.append(
            {"type": "CheckpointMonitor", **saving, "integrated_save": False, "checkpoint_format": "safetensors"}
        )
    move.values |= {"callbacks": callbacks, "load_ckpt_format": "safetensors"}
    skips_optimizer = move.take("checkpoint.no_load_optim")
    if load := move.take("checkpoint.load_path"):
        move.values |= {"load_checkpoint": load, "auto_trans_ckpt": True, f"{MODEL}.qkv_concat": True}
        if not skips_optimizer:
            move.dropped["checkpoint.no_load_optim"] = "only the weights are loaded, so the job does not resume"
    move.notes.append(
        "Graph mode cannot resume from the PyNative trainer's saves. Convert the weights to Hugging Face's form."
    )


def _laid_out(move: Move) -> Job:
    job = move.job
    mesh = move.job.mesh
    dp, size, count = move.split_batch(mesh.size // mesh.dp)
    parallelism = job.parallelism
    pipeline = job.pipeline
    used = (
        *parallelism.degrees.values(),
        parallelism.sequence_parallel,
        parallelism.weight_shards,
        parallelism.cp_algorithm,
    )
    for setting in (
        *used,
        job.batch.size,
        job.batch.global_size,
        pipeline.chunks,
        pipeline.layer_ranges,
        job.recompute.layers,
    ):
        move.take(setting.key)
    for key in ("run_mode", "context.mode", "recompute.mode", "parallelism.pipeline_parallel_schedule"):
        move.take(key)
    move.carry("parallelism.ulysses_degree_in_cp", "parallel_config.ulysses_degree_in_cp")
    new = move.finish(_REASONS, "graph mode has no such setting")
    is_sharded = dp * mesh.cp > 1 and parallelism.weight_shards.value != 1
    layout = replace(
        job.layout,
        mesh=replace(mesh, dp=dp),
        micro_batch_size=size,
        micro_batches=count,
        optimizer_level=int(is_sharded),
    )
    layout = replace(layout, sequence_parallel=mesh.mp > 1)
    changes = new.changes_for(layout) | new.stage_changes(job.chunks(), job.recomputed_layers())
    if mesh.cp > 1:
        changes[new.parallelism.cp_algorithm] = {new: old for old, new in CP_METHODS.items()}[
            parallelism.cp_algorithm.value
        ]
    return new.changed(changes)
