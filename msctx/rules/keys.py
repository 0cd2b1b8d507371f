"""Short names for the keys that many rules mention."""

from msctx.layout.mesh import DEGREE_KEYS

DP, MP, CP, PP, EP = (DEGREE_KEYS[axis] for axis in ("dp", "mp", "cp", "pp", "ep"))
MICRO_BATCHES = "parallel_config.micro_batch_num"
SEQUENCE_PARALLEL = "parallel_config.use_seq_parallel"
PARALLEL_MODE = "parallel.parallel_mode"
FULL_BATCH = "parallel.full_batch"
DATASET_STRATEGY = "parallel.dataset_strategy"
SHARD_OPTIMIZER = "parallel.enable_parallel_optimizer"
SHARD_SIZE = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
INTERLEAVE = "parallel.pipeline_config.pipeline_interleave"
SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
RECOMPUTE = "recompute_config.recompute"
ACCUMULATION = "runner_config.gradient_accumulation_steps"
MODEL = "model.model_config"
