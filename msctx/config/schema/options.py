"""Every option, one row each. Validation, the JSON Schema, the plan and the reference follow from here."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from msctx.config.schema import kinds
from msctx.config.schema.kinds import (
    COUNT,
    DEGREE,
    FLAG,
    MEMORY,
    NATURAL,
    NUMBER,
    SECTION,
    TEXT,
    Kind,
    choice,
    whole,
)

Release = tuple[int, ...]
RELEASES: dict[str, Release] = {
    name: tuple(map(int, name.split("."))) for name in ("2.7", "2.7.1", "2.7.2", "2.8", "2.9", "2.10")
}
MEASURED_PARTS = {
    "compute": "the time of computing",
    "node": "the time of traffic within a host",
    "network": "the time of traffic between hosts",
    "overhead": "the fixed costs of a step",
    "memory": "the memory of the activations",
}
DEVICE_NAMES = ("910B1", "910B2", "910B3", "910B4", "A3", "950")


@dataclass(frozen=True)
class Option:
    """A key of the config.

    `via` says how the value reaches MindSpore: `function` (its only argument), `function:keyword`,
    `function:*` (under the key's own name), `function:?` (called if true) or `$VARIABLE`. An option
    without `via` is read by msctx or by MindFormers' trainer, unless `inert` says why it has no effect.
    """

    key: str
    kind: Kind[Any]
    about: str
    via: str = ""
    _: KW_ONLY
    default: Any = None
    file_default: Any = None  # MindFormers gives a file other defaults than a dict
    removed_in: Release | None = None
    inert: str = ""


def release_name(release: Release) -> str:
    return "MindSpore " + ".".join(map(str, release))


def _section(name: str, *options: Option, via: str = "") -> list[Option]:
    return [replace(row, key=f"{name}.{row.key}", via=row.via or via) for row in options]


def _inert(key: str, reason: str) -> Option:
    return Option(key, kinds.ANYTHING, "", inert=reason)


SECTION_CALLS = {"context": "set_context:*", "parallel": "set_auto_parallel_context:*"}
_CONTEXT = SECTION_CALLS["context"]
_MEMORY = "runtime.set_memory"
_PRECISION = "device_context.ascend.op_precision"
_TUNING = "device_context.ascend.op_tuning"
_DEBUG = "device_context.ascend.op_debug"
_JIT_LEVEL = choice("O0", "O1", "O2")
_ON_OFF = choice("on", "off")
_SEARCH_MODE = choice("recursive_programming", "sharding_propagation", "dynamic_programming")
_RUN_MODE = choice("train", "finetune", "eval", "predict", "predict_with_train_model")
_SCHEDULER = choice("1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v")
_PRECISION_MODE = choice(
    "force_fp16",
    "force_fp32",
    "must_keep_origin_dtype",
    "allow_fp32_to_fp16",
    "allow_fp32_to_bf16",
    "allow_mix_precision",
    "allow_mix_precision_fp16",
    "allow_mix_precision_bf16",
)
_STRATEGY = "./ckpt_strategy.ckpt"
_NO_LONGER_READ = "MindSpore no longer reads it"

# fmt: off
_GENERAL = [
    Option("run_mode", _RUN_MODE, "What the job does"),
    Option("use_parallel", FLAG, "Start cluster communication", default=False),
    Option("use_legacy", FLAG, "MindFormers' legacy models, not mcore", default=True),
    Option("output_dir", TEXT, "Folder for strategy files, graphs and logs", default="./output"),
    Option("pretrained_model_dir", TEXT, "Folder whose config.json gives the model's shape"),
    Option("micro_batch_interleave_num", COUNT,
           "Parts of a micro batch whose computing and communication overlap", default=1),
    Option("train_precision_sync", FLAG, "Deterministic training"),
    Option("infer_precision_sync", FLAG, "Deterministic prediction"),
    Option("auto_trans_ckpt", FLAG, "Reshard the checkpoint on load", default=False),
    Option("transform_process_num", kinds.WHOLE, "Ranks that reshard the checkpoint", default=1),
]

_CONTEXT_ROWS = _section(
    "context",
    Option("device_target", choice("Ascend", "CPU", "GPU"), "Type of device", "set_device:device_target",
           default="Ascend"),
    Option("device_id", whole(0, 4095), "Device, where no launcher names one", "set_device:device_id", default=0),
    Option("mode", kinds.MODE, "Graph mode (0) or PyNative mode (1)", _CONTEXT, default=kinds.Mode.GRAPH_MODE),
    Option("max_device_memory", MEMORY, "Most device memory that MindSpore may use", f"{_MEMORY}:max_size",
           default="1024GB", file_default="58GB"),
    Option("mempool_block_size", MEMORY, "Size of each block of the memory pool", f"{_MEMORY}:increase_size"),
    Option("memory_optimize_level", choice("O0", "O1"), "Memory reuse", f"{_MEMORY}:optimize_level"),
    Option("max_call_depth", COUNT, "Recursion limit of the compiler", "set_recursion_limit", file_default=10000),
    Option("deterministic", choice(meanings={"ON": True, "OFF": False}), "Deterministic kernels",
           "set_deterministic"),
    Option("jit_config.jit_level", _JIT_LEVEL, "Optimisation level of the compiler", _CONTEXT),
    Option("jit_config.infer_boost", _ON_OFF, "Inference kernels", _CONTEXT),
    Option("jit_level", _JIT_LEVEL, "Short for `jit_config.jit_level`"),
    Option("infer_boost", _ON_OFF, "Short for `jit_config.infer_boost`"),
    Option("jit_syntax_level", choice(0, 1, 2),
           "Python syntax that the compiler accepts: 0 is strict, 2 is lax", _CONTEXT),
    Option("exec_order", choice("bfs", "dfs", "gpto"), "Order of kernels", _CONTEXT),
    Option("debug_level", choice(0, 1), "Debug information in compile errors", _CONTEXT),
    Option("save_graphs", kinds.GRAPH_DETAIL, "Write the compiler's graphs", "$MS_DEV_SAVE_GRAPHS"),
    Option("save_graphs_path", TEXT, "Folder for those graphs", "$MS_DEV_SAVE_GRAPHS_PATH"),
    Option("enable_dump", FLAG, "Dump the first step's tensors; on a device, their statistics"),
    Option("save_dump_path", TEXT, "Folder for that dump"),
    Option("precompile_only", FLAG, "Compile without running", "$MS_DEV_PRECOMPILE_ONLY"),
    Option("enable_compile_cache", FLAG, "Reuse compiled graphs", "$MS_COMPILER_CACHE_ENABLE"),
    Option("compile_cache_path", TEXT, "Folder for compiled graphs", "$MS_COMPILER_CACHE_PATH"),
    Option("graph_kernel_flags", TEXT, "Flags of kernel fusion", "$MS_DEV_GRAPH_KERNEL_FLAGS"),
    Option("pynative_synchronize", FLAG, "Run each kernel synchronously", "runtime.launch_blocking:?"),
    Option("inter_op_parallel_num", NATURAL, "Threads that launch kernels", "runtime.dispatch_threads_num"),
    Option("runtime_num_threads", NATURAL, "Threads of CPU kernels", "device_context.cpu.op_tuning.threads_num"),
    Option("op_timeout", NATURAL, "Seconds that a kernel may take", f"{_DEBUG}.execute_timeout"),
    Option("aoe_tune_mode", choice("online", "offline"),
           "Mode of the Ascend Optimization Engine (AOE)", f"{_TUNING}.aoe_tune_mode"),
    Option("aoe_config.job_type", choice("1", "2"), "Tune subgraphs or operators", f"{_TUNING}.aoe_job_type"),
    Option("dataset_broadcast_opt_level", whole(0, 3), "Read data on one rank and broadcast it", _CONTEXT),
    Option("check_bprop", FLAG, "Check gradients' shapes and types", _CONTEXT),
    Option("enable_reduce_precision", FLAG, "Use a lower precision where a kernel lacks the wanted one", _CONTEXT),
    Option("disable_format_transform", FLAG, "Keep tensors in NCHW on a GPU", _CONTEXT),
    Option("reserve_class_name_in_scope", FLAG, "Class names in operators' scopes", _CONTEXT),
    Option("print_file_path", TEXT, "File for the Print operator", _CONTEXT),
    Option("grad_for_scalar", FLAG, "Differentiate scalars", _CONTEXT, removed_in=(2, 10)),
    Option("memory_offload", choice("ON", "OFF"), "Move idle tensors to the host", _CONTEXT, removed_in=(2, 7, 1)),
    Option("gpu_config", SECTION, "Options of GPU kernels", _CONTEXT),
    Option("affinity_config", kinds.AFFINITY_CONFIG, "CPUs of each device and of MindSpore's threads"),
    Option("affinity_cpu_list", kinds.CPU_LISTS, "CPUs of each device"),
    _inert("enable_graph_kernel", "kernel fusion follows `jit_config.jit_level`: O1 turns it on"),
    _inert("variable_memory_max_size", "`max_device_memory` replaces it"),
    _inert("save_compile_cache", "`enable_compile_cache` replaces it"),
    _inert("load_compile_cache", "`enable_compile_cache` replaces it"),
    _inert("enable_profiling", "mindspore.profiler replaces it"),
    _inert("profiling_options", "mindspore.profiler replaces it"),
    _inert("enable_auto_mixed_precision", "mindspore.amp replaces it"),
    _inert("auto_tune_mode", "`aoe_tune_mode` replaces it"),
    _inert("exclude_cann_cpu", "msctx always leaves out the CANN work queue's CPUs"),
    _inert("enable_sparse", _NO_LONGER_READ),
    _inert("env_config_path", _NO_LONGER_READ),
    _inert("enable_parallel_split", _NO_LONGER_READ),
)

_ASCEND_ROWS = _section(
    "context.ascend_config",
    Option("precision_mode", _PRECISION_MODE, "Mixed precision of kernels", f"{_PRECISION}.precision_mode"),
    Option("op_precision_mode", TEXT, "File of precisions by operator", f"{_PRECISION}.op_precision_mode"),
    Option("matmul_allow_hf32", FLAG, "HF32 in matrix products", f"{_PRECISION}.matmul_allow_hf32"),
    Option("conv_allow_hf32", FLAG, "HF32 in convolutions", f"{_PRECISION}.conv_allow_hf32"),
    Option("jit_compile", FLAG, "Compile kernels online", f"{_TUNING}.op_compile"),
    Option("op_debug_option", choice("oom"), "Detect accesses out of bounds", f"{_DEBUG}.debug_option"),
    Option("parallel_speed_up_json_path", TEXT, "File of communication optimisations", _CONTEXT),
    Option("atomic_clean_policy", choice(0, 1), "Clear atomic memory together or apart", _CONTEXT),
    Option("ge_options", SECTION, "Options of CANN's graph engine", _CONTEXT),
    Option("host_scheduling_max_threshold", NATURAL, "Size of graph that the host schedules", _CONTEXT),
    Option("hccl_watchdog", FLAG, "Watch collectives for faults", _CONTEXT),
    Option("topo_order", SECTION, "Traversal order by graph", _CONTEXT),
    Option("need_ckpt", FLAG, "Checkpoint state of the graph engine", _CONTEXT),
    *(Option(name, NATURAL, "Checkpoint state of the graph engine", _CONTEXT)
      for name in ("cur_step_num", "save_checkpoint_steps", "last_triggered_step")),
    _inert("exception_dump", "MindSpore 2.6 removed it for `op_debug.aclinit_config()`"),
)

_PARALLEL_ROWS = _section(
    "parallel",
    Option("parallel_mode", kinds.PARALLEL_MODE, "Parallel mode: 0 is data parallel, 1 is semi-auto, 2 is auto",
           default=kinds.ParallelMode.DATA_PARALLEL, file_default=kinds.ParallelMode.SEMI_AUTO_PARALLEL),
    Option("device_num", whole(1, kinds.MAX_RANKS), "Replaced by the size of the cluster"),
    Option("search_mode", _SEARCH_MODE, "How auto mode finds strategies", file_default="sharding_propagation"),
    Option("auto_parallel_search_mode", _SEARCH_MODE, "Older name of `search_mode`"),
    Option("sharding_propagation", FLAG, "Derive the strategies of operators from those of their neighbours"),
    Option("gradients_mean", FLAG, "Average gradients instead of adding them", file_default=False),
    Option("gradient_fp32_sync", FLAG, "Reduce gradients in float32"),
    Option("force_fp32_communication", FLAG, "Reduce everything in float32"),
    Option("loss_repeated_mean", FLAG, "Average a loss that several ranks compute"),
    Option("parameter_broadcast", FLAG, "Start from rank 0's parameters"),
    Option("full_batch", FLAG, "Every rank reads the whole batch", file_default=True),
    Option("dataset_strategy", kinds.DATASET_STRATEGY, "How each column of the dataset is split"),
    Option("enable_alltoall", FLAG, "Allow the AlltoAll collective", file_default=False),
    Option("enable_parallel_optimizer", FLAG,
           "Optimizer parallelism: shard weights and optimizer state over dp", file_default=False),
    Option("parallel_optimizer_config.optimizer_level", choice("level1", "level2", "level3"),
           "level2 also shards gradients; level3 gathers weights again for the backward pass"),
    Option("parallel_optimizer_config.gradient_accumulation_shard", FLAG, "Shard the gradient accumulator"),
    Option("parallel_optimizer_config.parallel_optimizer_threshold", NATURAL,
           "Weights smaller than this many KB are not sharded"),
    Option("parallel_optimizer_config.optimizer_weight_shard_size", kinds.SIZE_OR_ALL,
           "Ranks over which a weight is sharded"),
    Option("optimizer_weight_shard_size", kinds.SIZE_OR_ALL, "Older place of the option above"),
    Option("optimizer_weight_shard_aggregated_save", FLAG, "Gather sharded weights to save them"),
    Option("pipeline_stages", DEGREE, "Replaced by `parallel_config.pipeline_stage` above 1"),
    Option("pipeline_config.pipeline_interleave", FLAG, "Interleaved pipeline (VPP)"),
    Option("pipeline_config.pipeline_scheduler", _SCHEDULER, "Schedule of the pipeline"),
    Option("pipeline_result_broadcast", FLAG, "Send the last stage's output to all"),
    Option("pipeline_segments", COUNT, "Segments of a folded pipeline"),
    Option("auto_pipeline", FLAG, "Let MindSpore choose the stages"),
    Option("grad_accumulation_step", COUNT, "MindSpore takes only 1"),
    Option("all_reduce_fusion_config", kinds.COUNTS, "Parameter indices that end a fused AllReduce"),
    Option("comm_fusion", SECTION, "Fusion of each kind of collective"),
    Option("communi_parallel_mode", choice("all_group_parallel", "same_server_group_parallel", "no_group_parallel"),
           "Which groups communicate at once"),
    Option("strategy_ckpt_save_file", TEXT, "Name of the strategy files", default=_STRATEGY),
    Option("strategy_ckpt_load_file", TEXT, "Strategy file to compile with"),
    Option("strategy_ckpt_config.save_file", TEXT, "Other spelling of `strategy_ckpt_save_file`"),
    Option("strategy_ckpt_config.load_file", TEXT, "Other spelling of `strategy_ckpt_load_file`"),
    Option("strategy_ckpt_config.only_trainable_params", FLAG, "Leave frozen weights out of strategy files"),
    Option("group_ckpt_save_file", TEXT, "File for the communication groups"),
    Option("dump_local_norm", FLAG, "Report each parameter's gradient norm"),
    Option("dump_local_norm_path", TEXT, "Folder for those norms"),
    Option("dump_device_local_norm", FLAG, "Report each device's gradient norm"),
    Option("init_param_in_compile", FLAG, "Initialise parameters while compiling"),
    Option("auto_parallel_new_interface", FLAG, "Behave as under `mindspore.parallel.AutoParallel`"),
    via=SECTION_CALLS["parallel"],
) + _section("parallel", _inert("global_rank", "the cluster gives each process its rank"))

_LAYOUT_ROWS = _section(
    "parallel_config",
    Option("data_parallel", DEGREE, "Data-parallel degree (dp)", default=1),
    Option("model_parallel", kinds.DEGREE_OR_AUTO, "Tensor-parallel degree (mp)", default=1),
    Option("context_parallel", kinds.DEGREE_OR_AUTO, "Context-parallel degree (cp)", default=1),
    Option("pipeline_stage", DEGREE, "Pipeline stages (pp)", default=1),
    Option("expert_parallel", DEGREE, "Expert-parallel degree (ep)", default=1),
    Option("micro_batch_num", COUNT, "Micro batches in a pipeline step", default=1),
    Option("seq_split_num", COUNT, "Parts into which the pipeline splits a sequence (Seq-Pipe)", default=1),
    Option("use_seq_parallel", FLAG, "Sequence parallelism: split norms and residuals over mp", default=False),
    Option("vocab_emb_dp", FLAG, "Keep the embedding whole on each mp rank", default=True),
    Option("context_parallel_algo", choice("colossalai_cp", "ulysses_cp", "hybrid_cp"), "How cp splits attention",
           default="colossalai_cp"),
    Option("ulysses_degree_in_cp", DEGREE, "With `hybrid_cp`, the part of cp that uses Ulysses", default=1),
    Option("gradient_aggregation_group", COUNT, "Fusion groups of gradients"),
    Option("optimizer_shard", FLAG, "Read by MindFormers' legacy layers"),
    Option("mem_coeff", NUMBER, "Weight of memory in auto mode's search"),
) + _section(
    "recompute_config",
    Option("recompute", kinds.RECOMPUTE, "Recompute whole layers", default=False),
    Option("select_recompute", kinds.SELECT_RECOMPUTE, "Recompute the feed-forward activation", default=False),
    Option("select_comm_recompute", kinds.SELECT_RECOMPUTE,
           "Recompute the AllGather of sequence parallelism", default=False),
    Option("recompute_slice_activation", FLAG, "Split the saved outputs of recomputed layers", default=False),
) + _section(
    "runner_config",
    Option("batch_size", kinds.either(COUNT, choice(-1)).called(COUNT.expects), "Samples in a micro batch", default=1),
    Option("gradient_accumulation_steps", COUNT, "Micro batches in a step without a pipeline", default=1),
    Option("sink_mode", FLAG, "Data sink mode: send the data to the device through a queue", default=True),
    Option("sink_size", kinds.WHOLE, "Steps that each data sink runs", default=1),
)

_PYNATIVE_ROWS = _section(
    "parallelism",
    *(Option(name, DEGREE, "Degree in a MindFormers 2 PyNative file", default=1)
      for name in ("tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel")),
    Option("pipeline_parallel_interleave_num", DEGREE, "Chunks of layers in each stage (VPP)", default=1),
    Option("data_parallel_shard", kinds.SIZE_OR_ALL, "Ranks over which a weight is sharded", default=-1),
    Option("sequence_parallel", FLAG, "Sequence parallelism"),
) + _section(
    "training",
    Option("global_batch_size", COUNT, "Samples in a step"),
    Option("local_batch_size", COUNT, "Samples in a micro batch", default=1),
)

_OWN_ROWS = _section(
    "msctx",
    Option("ignore", kinds.NAMES, "Rules to skip", default=()),
    Option("bind_cpus", choice("on", "off", "required"), "Bind CPUs; `required` fails where that is denied"),
    Option("compare_ranks", FLAG, "Stop when ranks have different settings", default=True),
    Option("reduce_degrees", FLAG, "In inference, lower mp and cp if there are too few devices", default=False),
    Option("model_dir", TEXT, "In pre-training, the folder from which `export` takes the tokenizer"),
    Option("sharding", SECTION, "The policy of `ctx.shard`"),
    Option("cluster.device", choice(*DEVICE_NAMES), "The chip"),
    Option("cluster.nodes", whole(1, 2**16), "Hosts"),
    Option("cluster.devices_per_node", whole(1, 1024), "Devices in a host"),
    Option("cluster.memory", MEMORY, "Memory of a device"),
    Option("cluster.tflops", NUMBER, "Dense bfloat16 TFLOPS of a device"),
    Option("cluster.node_bandwidth", NUMBER, "GB/s of a device within its host"),
    Option("cluster.network_bandwidth", NUMBER, "GB/s of a device between hosts"),
    *(Option(f"cluster.{part}_factor", NUMBER, f"Multiplies {what}") for part, what in MEASURED_PARTS.items()),
)
# fmt: on

OPTIONS = {
    option.key: option
    for rows in (
        _GENERAL,
        _CONTEXT_ROWS,
        _ASCEND_ROWS,
        _PARALLEL_ROWS,
        _LAYOUT_ROWS,
        _PYNATIVE_ROWS,
        _OWN_ROWS,
    )
    for option in rows
}
SECTIONS = {key[:end] for key in OPTIONS for end, char in enumerate(key) if char == "."}

TOP_LEVEL_KEYS = frozenset(key.partition(".")[0] for key in OPTIONS) | {
    "seed",
    "load_checkpoint",
    "model",
    "trainer",
    "optimizer",
    "lr_schedule",
    "runner_wrapper",
    "callbacks",
    "train_dataset",
    "eval_dataset",
    "processor",
    "moe_config",
    "swap_config",
    "monitor_config",
    "checkpoint",
}

# Ranks compare the options whose keys begin so, and these whole sections.
SHARED_OPTIONS = (
    "run_mode",
    "use_legacy",
    "micro_batch_interleave_num",
    "context.mode",
    "context.device_target",
    "context.jit_",
    "parallel.",
    "parallel_config.",
    "parallelism.",
    "recompute_config.",
    "runner_config.",
    "training.",
    "msctx.sharding",
)
SHARED_SECTIONS = (
    "model",
    "moe_config",
    "optimizer",
    "lr_schedule",
    "training",
    "parallelism",
    "lr_scheduler",
    "recompute",
    "swap",
    "lora_config",
)

# An unknown key is an error in these sections. In the others it belongs to someone else.
# What `build_context` gives to MindSpore or to the process, and cannot take back.
APPLIED_KEYS = frozenset(
    {
        "context",
        "parallel",
        "parallel_config",
        "parallelism",
        "use_parallel",
        "use_legacy",
        "run_mode",
        "output_dir",
        "seed",
        "train_precision_sync",
        "infer_precision_sync",
    }
)

OWN_SECTIONS = ("context", "parallel", "parallel_config", "msctx")

# MindFormers lets its own settings stand in `context` too. The bridge hands them over.
MINDFORMERS_CONTEXT_KEYS = frozenset(
    f"context.{name}"
    for names in (
        "seed output_dir run_mode use_legacy pretrained_model_dir train_precision_sync infer_precision_sync",
        "load_checkpoint src_strategy_path_or_dir auto_trans_ckpt only_save_strategy resume_training",
        "use_legacy_format balanced_load reshard_worker_num postprocess_use_numpy use_graceful_exit",
        "monitor_local_loss monitor_device_local_loss profile profile_level profile_start_step profile_stop_step",
    )
    for name in names.split()
)


def needs_ascend(option: Option) -> bool:
    return option.key.startswith("context.ascend_config.") or option.via.startswith("device_context.ascend.")
