"""What Hugging Face's Trainer, peft, LLaMA-Factory, Megatron and MindFormers' other mode call a setting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msctx.job import Job

Convert = Callable[[Any], Any]
Place = str | Callable[[Job], str]

_LORA = "model.model_config.pet_config"
_LOADER = "train_dataset.data_loader"
_PYNATIVE_LOADER = "train_dataset.dataloader"
_WORKERS = "train_dataset.num_parallel_workers"
_MAKE_A_LORA = "write a `pet_config` section under `model.model_config`, with `pet_type: lora`"


@dataclass(frozen=True)
class OtherName:
    names: str  # with spaces between them
    graph: Place = ""  # the key that does this; empty if there is none
    pynative: Place = ""
    convert: Convert | None = lambda value: value  # None: that key takes another kind of value
    within: str | None = None  # the role of the only section in which the names mean this
    advice: str = ""  # in graph mode

    def key_in(self, job: Job) -> str:
        place = self.pynative if job.config.is_pynative_file else self.graph
        return place if isinstance(place, str) else place(job)


def _of_model(names: str, field: str, convert: Convert | None = lambda value: value) -> OtherName:
    def key(job: Job) -> str:
        return job.model.field(field).key

    return OtherName(names, key, key, convert)


def _of_schedule(names: str, name: str, convert: Convert | None = lambda value: value) -> OtherName:
    return OtherName(names, f"lr_schedule.{name}", f"lr_scheduler.{name}", convert)


def _of_lora(names: str, name: str, within: str | None = None) -> OtherName:
    return OtherName(names, f"{_LORA}.{name}", f"lora_config.{name}", within=within)


def _of_corpus(names: str, name: str) -> OtherName:
    return OtherName(names, f"{_LOADER}.config.{name}", f"{_PYNATIVE_LOADER}.config.{name}", within="megatron_config")


def _of_saver(names: str, in_callback: str, in_section: str) -> OtherName:
    """The `checkpoint` section beats the callback."""

    def key(job: Job) -> str:
        savers = [each.key for each in job.components if each.class_name == "CheckpointMonitor"]
        uses_callback = savers and "checkpoint" not in job.config
        return f"{savers[-1]}.{in_callback}" if uses_callback else f"checkpoint.{in_section}"

    return OtherName(f"{names} {in_callback} {in_section}", key, f"checkpoint.{in_section}")


def _of_degree(names: str, graph: str, pynative: str) -> OtherName:
    return OtherName(f"{names} {graph} {pynative}", f"parallel_config.{graph}", f"parallelism.{pynative}")


def _weights(job: Job) -> str:
    return job.checkpoints.load.key


OTHER_NAMES = (
    _of_corpus("eod_token_id eos_token_id eod_id eos_id eos eod_token", "eod"),
    _of_corpus("pad_token_id pad_id pad_token", "pad"),
    _of_corpus("data_cache_path cache_dir", "path_to_cache"),
    _of_corpus("sequence_length max_length", "seq_length"),
    _of_corpus("random_seed", "seed"),
    _of_corpus("eval_data_path validation_data_path val_data_path", "valid_data_path"),
    _of_lora("r rank", "lora_rank", "lora"),
    _of_lora("alpha", "lora_alpha", "lora"),
    _of_lora("dropout", "lora_dropout", "lora"),
    _of_lora("exclude_modules", "exclude_layers", "lora"),
    _of_lora("lora_r lora_rank lora_dim", "lora_rank"),
    _of_lora("lora_alpha", "lora_alpha"),
    _of_lora("lora_dropout", "lora_dropout"),
    OtherName("lora_target lora_target_modules", f"{_LORA}.target_modules", "lora_config.target_modules", None),
    OtherName("modules_to_save additional_target", f"{_LORA}.freeze_exclude", convert=None),
    OtherName("pet_config", _LORA, "lora_config"),
    OtherName("lora lora_config peft peft_config use_lora use_peft", _LORA, "lora_config", None, advice=_MAKE_A_LORA),
    OtherName("finetuning_type peft_type pet_type", f"{_LORA}.pet_type", "lora_config", None, advice=_MAKE_A_LORA),
    OtherName("use_dora use_rslora rank_pattern alpha_pattern layers_to_transform loraplus_lr_ratio"),
    OtherName("neftune_noise_alpha label_smoothing_factor load_best_model_at_end early_stopping_patience"),
    _of_schedule("lr learning_rate max_lr peak_lr base_lr init_lr", "learning_rate"),
    _of_schedule("min_lr lr_min min_learning_rate end_lr end_learning_rate final_lr eta_min lr_end", "lr_end"),
    _of_schedule("min_lr_ratio min_lr_rate", "lr_end", None),
    _of_schedule("num_warmup_steps lr_warmup_iters lr_warmup_steps warmup_iters warmup_steps", "warmup_steps"),
    _of_schedule("lr_warmup_fraction warmup_proportion warmup_fraction warmup_ratio", "warmup_ratio"),
    _of_schedule("lr_warmup_init warmup_start_lr", "warmup_lr_init"),
    _of_schedule("lr_decay_iters num_decay_steps decay_steps", "decay_steps"),
    _of_schedule("lr_scheduler_type lr_decay_style", "type", None),
    OtherName("lr_scheduler lr_schedule scheduler", "lr_schedule", "lr_scheduler"),
    OtherName("adam_beta1 adam_beta2 beta1 beta2", "optimizer.betas", "optimizer.betas", None),
    OtherName("adam_epsilon adam_eps epsilon", "optimizer.eps", "optimizer.eps"),
    OtherName("wd weight_decay", "optimizer.weight_decay", "optimizer.weight_decay"),
    OtherName("optim", "optimizer.type", "optimizer.type", None),
    OtherName(
        "max_grad_norm max_norm clip_grad clip_norm clip_grad_norm grad_clip gradient_clipping gradient_clip_val",
        "runner_wrapper.max_grad_norm",
        "training.max_norm",
    ),
    OtherName("runner_wrapper", "runner_wrapper", "training.max_norm", None),
    OtherName("loss_scale initial_loss_scale", "runner_wrapper.scale_sense", convert=None),
    OtherName("num_train_epochs num_epochs max_epochs epoch epochs", "runner_config.epochs"),
    OtherName(
        "max_steps train_iters train_steps num_training_steps max_train_steps train_samples steps",
        pynative="training.steps",
        advice="the job runs for `runner_config.epochs` over its data; Megatron's loader takes the samples in `sizes`",
    ),
    OtherName(
        "per_device_train_batch_size micro_batch_size local_batch_size train_micro_batch_size_per_gpu",
        "runner_config.batch_size",
        "training.local_batch_size",
    ),
    OtherName(
        "global_batch_size train_batch_size",
        pynative="training.global_batch_size",
        advice="the global batch is `runner_config.batch_size` times `data_parallel` times the micro batches",
    ),
    OtherName(
        "gradient_accumulation_steps grad_accumulation_steps accumulation_steps accumulate_grad_batches",
        "runner_config.gradient_accumulation_steps",
    ),
    OtherName("gradient_checkpointing activation_checkpointing use_recompute", "recompute_config.recompute"),
    OtherName(
        "recompute recompute_granularity recompute_num_layers", "recompute_config.recompute", "recompute.mode", None
    ),
    OtherName("recompute_config", "recompute_config", "recompute", None),
    _of_saver("save_steps save_interval checkpointing_steps", "save_checkpoint_steps", "save_interleaved_steps"),
    _of_saver("save_total_limit max_to_keep keep_last_n", "keep_checkpoint_max", "save_max"),
    _of_saver("save save_dir checkpoint_dir", "directory", "save_path"),
    OtherName("checkpoint_config", "checkpoint", "checkpoint"),
    OtherName("eval_steps eval_interval", "eval_step_interval"),
    OtherName(
        "resume_from_checkpoint resume auto_resume",
        "resume_training",
        "checkpoint.load_path",
        None,
        advice="name the saves in `load_checkpoint`, and set `resume_training: true`; or use `msctx launch --resume`",
    ),
    OtherName("resume_training", "resume_training", "checkpoint.no_load_optim", lambda value: not value),
    OtherName(
        "load load_dir load_path load_checkpoint load_ckpt checkpoint_path ckpt_path pretrained_checkpoint",
        _weights,
        "checkpoint.load_path",
    ),
    OtherName(
        "model_name_or_path pretrained_model_name_or_path pretrained_model_path model_path model_dir "
        "pretrained_model_dir",
        "pretrained_model_dir",
        "checkpoint.load_path",
    ),
    OtherName("seed random_seed", "seed", "training.seed"),
    OtherName("full_determinism deterministic train_precision_sync", "train_precision_sync", "training.deterministic"),
    OtherName("profile", "profile", "profiler.enable_profiling"),
    OtherName("swap_config", "swap_config", "swap", None),
    OtherName("monitor_config monitor", "monitor_config", "monitor", None),
    OtherName("training runner_config", "runner_config", "training", None),
    OtherName("parallelism parallel_config", "parallel_config", "parallelism", None),
    OtherName("logging_dir tensorboard_dir", "tensorboard.tensorboard_dir", "monitor.tensorboard.output_dir"),
    OtherName("dataloader_drop_last drop_last", "train_dataset.drop_remainder", "train_dataset.drop_remainder"),
    OtherName("dataloader_num_workers num_workers", _WORKERS, _WORKERS),
    OtherName("shuffle", f"{_LOADER}.shuffle", f"{_PYNATIVE_LOADER}.shuffle"),
    OtherName("dataloader data_loader", _LOADER, _PYNATIVE_LOADER, None),
    _of_degree("tensor_model_parallel_size tensor_parallel_size tp tp_size", "model_parallel", "tensor_parallel"),
    _of_degree("pipeline_model_parallel_size pipeline_parallel_size pp pp_size", "pipeline_stage", "pipeline_parallel"),
    _of_degree("context_parallel_size cp cp_size", "context_parallel", "context_parallel"),
    _of_degree("expert_model_parallel_size expert_parallel_size ep ep_size", "expert_parallel", "expert_parallel"),
    _of_degree("sequence_parallelism", "use_seq_parallel", "sequence_parallel"),
    OtherName("use_distributed_optimizer", "parallel.enable_parallel_optimizer"),
    OtherName("deepspeed zero_stage zero_optimization fsdp", "parallel.enable_parallel_optimizer", convert=None),
    _of_model("cutoff_len max_seq_length max_seq_len model_max_length sequence_length seq_len", "seq_length"),
    _of_model("bf16", "compute_dtype", lambda _: "bfloat16"),
    _of_model("fp16", "compute_dtype", lambda _: "float16"),
    _of_model("untie_embeddings_and_output_weights", "tie_word_embeddings", lambda value: not value),
    _of_model("share_embeddings_and_output_weights tie_embeddings tie_weights", "tie_word_embeddings"),
    _of_model("router_aux_loss_coef aux_loss_alpha aux_loss_factor aux_loss_coef", "moe_aux_loss_coeff"),
    _of_model("router_z_loss_coef z_loss_factor", "moe_z_loss_coeff"),
    _of_model("num_local_experts expert_num n_routed_experts num_experts", "num_moe_experts"),
    _of_model("num_experts_chosen", "moe_router_topk"),
    _of_model("use_flash_attn", "use_flash_attention"),
    _of_model("norm_epsilon norm_eps layer_norm_eps", "layernorm_epsilon"),
    _of_model("rope_base theta", "rotary_base"),
    _of_model("dropout resid_pdrop hidden_dropout_prob", "hidden_dropout"),
    _of_model("attn_pdrop attention_probs_dropout_prob", "attention_dropout"),
    _of_model("use_sliding_window", "window_size", None),
)
