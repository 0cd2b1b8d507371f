"""The values that MindFormers' trainer takes, where no signature says so. Unlike msctx, it converts nothing."""

from collections.abc import Sequence
from typing import Any

from msctx.config.schema.kinds import (
    BOOLEAN,
    EXACT_FLOAT,
    EXACT_LIST,
    EXACT_NUMBER,
    EXACT_TEXT,
    EXACT_WHOLE,
    Kind,
    choice_in_any_case,
    either,
    exact_choice,
    exact_list,
    exact_whole,
    exactly,
    list_of,
    matching,
)

# By the names in MindFormers' annotations and checks. Python takes a bool for an int.
PYTHON_TYPES: dict[str, Kind[Any]] = {
    "bool": BOOLEAN,
    "int": exactly(int, bool, expects="a whole number"),
    "float": EXACT_FLOAT,
    "str": EXACT_TEXT,
    "list": EXACT_LIST,
    "tuple": EXACT_LIST,
}


def is_weight(item: object) -> bool:
    return str(item).replace(".", "", 1).isdecimal()


def is_blend(items: Sequence[object]) -> bool:
    """Megatron's loader takes paths alone, or a weight before each path."""
    weights = [is_weight(item) for item in items]
    if not any(weights):
        return all(isinstance(item, str) for item in items)
    return weights == [True, False] * (len(items) // 2) and all(float(str(item)) for item in items[::2])


_COUNT = exact_whole(1)
_NATURAL = exact_whole(0)
_SEED = exact_whole(0, 2**32 - 1)
_POSITIVE = EXACT_NUMBER.where(lambda value: value > 0, "a positive number")
_NOT_NEGATIVE = EXACT_NUMBER.where(lambda value: value >= 0, "a number of at least 0")
_RATIO = EXACT_NUMBER.where(lambda value: 0 <= value <= 1, "a number from 0 to 1")
_POSITIVE_FLOAT = EXACT_FLOAT.where(lambda value: value > 0, "a positive number with a decimal point")
_DECAY = EXACT_FLOAT.where(lambda value: value >= 0, "a number of at least 0, with a decimal point")
_DROPOUT = EXACT_FLOAT.where(lambda value: 0 <= value < 1, "a number from 0.0 to below 1, with a decimal point")
_BETA = EXACT_FLOAT.where(lambda value: 0 < value < 1, "a number between 0 and 1")
_BETAS = exact_list(_BETA, 2, "two numbers between 0 and 1, such as [0.9, 0.95]")
_PREFIX = EXACT_TEXT.where(lambda text: "/" not in text and "rank" not in text, "a name without `/` or `rank`")
_CORPORA = EXACT_LIST.where(
    lambda items: "" not in items and is_blend(items),
    'a weight above 0 and then a path for each corpus, such as ["1", "data/corpus"]',
)
_SPLIT = EXACT_TEXT.where(
    lambda text: text.lstrip("0., ")[:1].isdecimal() and text.replace(" ", "")[:2] != "0,",
    'the shares of training, validation and test, such as "1, 0, 0"',
)
_NAMES = list_of(EXACT_TEXT, least=1).called("a list of names")
_WHERE_TO = either(exact_choice("log", "tensorboard"), list_of(exact_choice("log", "tensorboard"))).called(
    "log, tensorboard or both"
)
_FORMAT = exact_choice("ckpt", "safetensors")
_DTYPE = exact_choice(
    "float64", "fp64", "float32", "fp32", "bfloat16", "bf16", "float16", "fp16", "int8", "int16", "int32", "int64"
)
_LEGACY_DTYPE = choice_in_any_case("float32", "float16", "bfloat16", "int8")
_SAMPLES = EXACT_LIST.where(
    lambda sizes: len(sizes) >= 3 and all(size == 0 or EXACT_WHOLE.takes(size) for size in sizes),
    "the samples for training, validation and test, such as [1000, 0, 0]",
)
_ADAM = {"betas": _BETAS, "eps": _POSITIVE_FLOAT, "weight_decay": _DECAY}
# MindSpore takes no more workers than the host has CPUs.
_DATASET = {
    "prefetch_size": _COUNT,
    "num_parallel_workers": exact_whole(1, 1024),
    "numa_enable": BOOLEAN,
    "drop_remainder": BOOLEAN,
    "input_columns": _NAMES,
    "construct_args_key": _NAMES,
}
_SIZES = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "seq_length"), _COUNT)
_MCORE_COUNTS = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "pp_interleave_num",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
_MCORE_DTYPES = ("params", "compute", "layernorm_compute", "softmax_compute", "rotary", "moe_router")
_LEGACY_DTYPES = ("param_init_type", "compute_dtype", "layernorm_compute_type", "softmax_compute_type", "rotary_dtype")
_ROUTER = {
    "moe_router_load_balancing_type": exact_choice("sub_seq_aux_loss", "seq_aux_loss", "gbs_aux_loss"),
    "moe_token_dispatcher_type": exact_choice("alltoall", "alltoall_deredundency", "alltoall_zero_redundancy"),
    "moe_router_score_function": exact_choice("softmax", "sigmoid"),
}

# By the role of a section, or by its role and its class; and then by key.
REQUIRED_VALUES: dict[str, dict[str, Kind[Any]]] = {
    "top_level": {
        "seed": _SEED,
        "data_skip_steps": EXACT_WHOLE,
        "load_checkpoint": EXACT_TEXT,
        "lr_scale_factor": _POSITIVE,
        "profile_level": EXACT_WHOLE,
        "layer_scale": BOOLEAN.where(lambda value: not value, "false, since it is not supported"),
    },
    "runner_config": {"epochs": _POSITIVE},
    "recompute_config": {"mp_comm_recompute": BOOLEAN, "parallel_optimizer_comm_recompute": BOOLEAN},
    "swap_config": {"swap": BOOLEAN, "default_prefetch": _COUNT},
    "monitor_config": {
        "step_interval": _COUNT,
        "target": EXACT_LIST,
        **{
            f"{name}_format": _WHERE_TO
            for name in (
                "local_loss",
                "local_norm",
                "device_local_norm",
                "device_local_loss",
                "optimizer_state",
                "weight_state",
            )
        },
    },
    "checkpoint": {
        "save_max": _COUNT,
        "save_interleaved_steps": _COUNT,
        "reshard_worker_num": _COUNT,
        "prefix": _PREFIX,
    },
    "dataset_config": _DATASET,
    "optimizer AdamW": _ADAM,
    "optimizer PmaAdamW": _ADAM,
    "optimizer AdamWeightDecay": {"eps": _POSITIVE_FLOAT},
    "lr": {
        "warmup_ratio": _RATIO,
        "warmup_epochs": _NATURAL,
        "total_steps": either(EXACT_NUMBER, matching(r"^-?\d+$")),
    },
    "wrapper MFTrainOneStepCell": {"max_grad_norm": _POSITIVE},
    "wrapper MFPipelineWithLossScaleCell": {"max_grad_norm": _POSITIVE},
    "callback CheckpointMonitor": {
        "save_checkpoint_steps": _COUNT,
        "keep_checkpoint_max": _COUNT,
        "prefix": _PREFIX,
        "async_save": either(BOOLEAN, exact_choice("process", "thread")),
    },
    "dataset_loader BlendedMegatronDatasetDataLoader": {
        "datasets_type": exact_choice("GPTDataset"),
        "sizes": _SAMPLES,
    },
    "megatron_config": {
        "seq_length": _COUNT,
        "seed": _SEED,
        **dict.fromkeys(("data_path", "train_data_path", "valid_data_path", "test_data_path"), _CORPORA),
        "split": _SPLIT,
    },
    "mcore_config": {
        **_SIZES,
        **dict.fromkeys(_MCORE_COUNTS, _COUNT),
        **{f"{name}_dtype": _DTYPE for name in _MCORE_DTYPES},
        **dict.fromkeys(("beta_fast", "beta_slow"), _POSITIVE),
        "rms_norm_eps": EXACT_FLOAT,
        **dict.fromkeys(("mscale", "routed_scaling_factor", "rope_theta", "initializer_range"), EXACT_NUMBER),
        "pad_token_id": EXACT_WHOLE,
        "window_size": exact_list(EXACT_WHOLE, 2, "two whole numbers, such as [128, 0]"),
        "router_dense_type": _DTYPE,
        "hidden_dropout": _DROPOUT,
        "attention_dropout": _DROPOUT,
        "hidden_act": choice_in_any_case("gelu", "swiglu", "silu", "fusedswiglu"),
        "normalization": exact_choice("RMSNorm", "LayerNorm"),
        "moe_aux_loss_coeff": EXACT_NUMBER,
        "position_embedding_type": exact_choice("rope", "yarn", "none", "relative", "learned_absolute", "partial_rope"),
    },
    "mcore_config qwen3_moe": {
        "scoring_func": exact_choice("softmax", "sigmoid"),
        **_ROUTER,
    },
    "mcore_config deepseek_v3": _ROUTER,
    "config LlamaConfig": {
        **_SIZES,
        **dict.fromkeys(("num_layers", "num_heads", "n_kv_heads"), _COUNT),
        **dict.fromkeys(_LEGACY_DTYPES, _LEGACY_DTYPE),
        "rms_norm_eps": EXACT_FLOAT,
        "init_method_std": _NOT_NEGATIVE,
        "compute_dtype": choice_in_any_case("float32", "float16", "bfloat16"),
    },
    "lora": {
        "lora_rank": _COUNT,
        "lora_alpha": EXACT_NUMBER,
        "lora_dropout": _RATIO,
        "target_modules": EXACT_TEXT,
        "exclude_layers": _NAMES,
        "freeze_include": _NAMES,
        "freeze_exclude": _NAMES,
    },
}

# The trainer starts with other values, but then fails later or does something else.
EXPECTED_VALUES: dict[str, dict[str, Kind[Any]]] = {
    "top_level": {"load_ckpt_format": _FORMAT},
    "dataset_config": {"seed": _SEED},
    "lr": {"learning_rate": _POSITIVE, "decay_steps": _COUNT},
    "lora": {"lora_b_init": exact_choice("zero", "zeros").called("zeros, so that the job starts as the base model")},
    "megatron_config": dict.fromkeys(("eod", "pad", "eod_pad_length"), EXACT_WHOLE),
    "callback CheckpointMonitor": {"checkpoint_format": _FORMAT},
}

# The arguments that the trainer passes itself, whatever the config says.
SUPPLIED = {
    "optimizer": ("params", "learning_rate", "model"),
    "lr": ("total_steps",),
    "wrapper": ("network", "optimizer", "parallel_config", "micro_batch_num"),
    "callback MFLossMonitor": (
        "learning_rate",
        "micro_batch_num",
        "origin_epochs",
        "dataset_size",
        "global_batch_size",
    ),
    "callback TrainingStateMonitor": ("origin_epochs", "dataset_size", "initial_epoch", "initial_step", "config"),
    "callback StressDetectCallBack": ("dataset_size",),
    "callback TrainFaultTolerance": ("ckpt_save_path",),
    "dataset_loader": ("dataset_files", "dataset_dir", "column_names", "columns_list", "tokenizer", "source"),
}

# Classes whose signature takes any further argument, but whose code refuses all except these.
ONLY_MORE = {"optimizer Adam": ("use_lazy", "use_offload")}

# What nearly every config names in these sections.
USUAL_CLASSES = {
    "trainer": "CausalLanguageModelingTrainer",
    "runner_wrapper": "MFTrainOneStepCell",
    "optimizer": "AdamW",
    "train_dataset_task": "CausalLanguageModelDataset",
    "eval_dataset_task": "CausalLanguageModelDataset",
}
# By role, and by Hugging Face's name. MindSpore's own Perplexity is another measure.
CLASSES_BY_OTHER_NAMES = {
    ("metric", "perplexity"): "PerplexityMetric",
    ("metric", "ppl"): "PerplexityMetric",
    ("optimizer", "adamw_torch"): "AdamW",
    ("optimizer", "adamw_hf"): "AdamW",
    ("lr", "constant"): "ConstantWarmUpLR",
    ("lr", "warmup_stable_decay"): "WarmUpStableDecayLR",
    ("lr", "wsd"): "WarmUpStableDecayLR",
}

KINDS_OF_TUNING = ("lora", "slora", "ptuning2", "prefixtuning")
PACK_STRATEGIES = ("pack", "truncate")
HUGGING_FACE_READERS = ("load_dataset", "load_from_disk")
# Endings of files whose format `load_dataset` knows under another name.
HUGGING_FACE_FORMATS = {"jsonl": "json", "ndjson": "json", "txt": "text"}

# The methods of a `datasets` dataset that return a dataset, and so can be handlers.
HUGGING_FACE_METHODS = (
    "take",
    "skip",
    "select",
    "shard",
    "shuffle",
    "sort",
    "repeat",
    "batch",
    "map",
    "filter",
    "flatten",
    "decode",
    "add_column",
    "add_item",
    "remove_columns",
    "rename_column",
    "rename_columns",
    "select_columns",
    "cast",
    "cast_column",
    "class_encode_column",
    "align_labels_with_mapping",
    "flatten_indices",
    "to_iterable_dataset",
    "with_format",
    "with_transform",
)

# Those of HFDataLoader itself, and the usual ones that it passes on to `datasets`.
HUGGING_FACE_OPTIONS = (
    "load_func",
    "handler",
    "shuffle",
    "create_attention_mask",
    "create_compressed_eod_mask",
    "use_broadcast_data",
    "compressed_eod_mask_length",
    "streaming",
    "size",
    "dataset_state_dir",
    "save_step",
    "resume_step",
    "batch_size",
    "packing",
    "adaptor_config",
    "dataset_dir",
    "column_names",
    "python_multiprocessing",
    "num_parallel_workers",
    "path",
    "dataset_path",
    "name",
    "names",
    "data_files",
    "data_dir",
    "split",
    "cache_dir",
    "field",
    "token",
)
