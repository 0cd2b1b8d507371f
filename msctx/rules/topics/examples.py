"""Short names for keys, for the rules' examples. A rule's logic reads the typed job instead."""

DP = "parallel_config.data_parallel"
MP = "parallel_config.model_parallel"
CP = "parallel_config.context_parallel"
PP = "parallel_config.pipeline_stage"
EP = "parallel_config.expert_parallel"
MICRO_BATCHES = "parallel_config.micro_batch_num"
SEQUENCE_PARALLEL = "parallel_config.use_seq_parallel"
CP_ALGORITHM = "parallel_config.context_parallel_algo"
ULYSSES = "parallel_config.ulysses_degree_in_cp"
PARALLEL_MODE = "parallel.parallel_mode"
FULL_BATCH = "parallel.full_batch"
DATASET_STRATEGY = "parallel.dataset_strategy"
SHARD_OPTIMIZER = "parallel.enable_parallel_optimizer"
SHARD_SIZE = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
SHARD_LEVEL = "parallel.parallel_optimizer_config.optimizer_level"
SHARD_ACCUMULATOR = "parallel.parallel_optimizer_config.gradient_accumulation_shard"
INTERLEAVE = "parallel.pipeline_config.pipeline_interleave"
SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
RECOMPUTE = "recompute_config.recompute"
BATCH_SIZE = "runner_config.batch_size"
SINK_MODE = "runner_config.sink_mode"
SPEED_UP_FILE = "context.ascend_config.parallel_speed_up_json_path"
MAX_MEMORY = "context.max_device_memory"
LOADER = "train_dataset.data_loader"
MODEL = "model.model_config"
LAYERS = f"{MODEL}.num_hidden_layers"
HEADS = f"{MODEL}.num_attention_heads"
KV_HEADS = f"{MODEL}.num_key_value_heads"
FLASH = f"{MODEL}.use_flash_attention"
OFFSET = f"{MODEL}.offset"
CHUNKS = f"{MODEL}.pp_interleave_num"
TIED = f"{MODEL}.tie_word_embeddings"
ACCUMULATION = "runner_config.gradient_accumulation_steps"
TWO_STAGES = {DP: 4, PP: 2, MICRO_BATCHES: 2}
CORPUS = {
    f"{LOADER}.type": "BlendedMegatronDatasetDataLoader",
    f"{LOADER}.datasets_type": "GPTDataset",
    f"{LOADER}.sizes": [64, 0, 0],
    f"{LOADER}.config": {
        "seq_length": 256,
        "split": "1, 0, 0",
        "data_path": ["corpus"],
        "create_attention_mask": False,
    },
    "train_dataset_task.type": "CausalLanguageModelDataset",
    "train_dataset.drop_remainder": True,
    "train_dataset.input_columns": ["input_ids", "labels", "loss_mask", "position_ids"],
}
HANDLERS = f"{LOADER}.handler"
ALPACA = {"type": "AlpacaInstructDataHandler", "seq_length": 256, "tokenizer": {"padding_side": "right"}}
PACKING = {"type": "PackingHandler", "seq_length": 256, "pack_strategy": "pack"}
LORA = {"pet_type": "lora", "lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0.0, "target_modules": ".*linear_qkv"}
FROZEN = {"freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
RESHARDS = {"load_ckpt_format": "safetensors", "auto_trans_ckpt": True}
LOADS_HUGGING_FACE = {**RESHARDS, f"{MODEL}.qkv_concat": True}
FINE_TUNES = {"pretrained_model_dir": "ends_with_2", **LOADS_HUGGING_FACE}
RATE = {"type": "ConstantWarmUpLR", "learning_rate": 1.0e-5, "warmup_steps": 1}
RECORDS = {f"{LOADER}.type": "HFDataLoader", f"{LOADER}.path": "json", "pretrained_model_dir": "with_tokenizer"}
COMPRESSED_CORPUS = {
    f"{MODEL}.seq_length": 2048,
    f"{LOADER}.config.seq_length": 2048,
    f"{LOADER}.config.create_compressed_eod_mask": True,
    f"{LOADER}.config.eod": 1,
    "train_dataset.input_columns": None,
    "parallel.dataset_strategy": None,
}
PREPARED = {
    f"{LOADER}.type": "HFDataLoader",
    f"{LOADER}.path": "parquet",
    f"{LOADER}.data_files": "rows_of_256.parquet",
    f"{LOADER}.create_attention_mask": True,
}
STREAMING = {f"{LOADER}.streaming": True, f"{LOADER}.size": 64, f"{LOADER}.dataset_state_dir": "state"}
PYNATIVE_EXPERTS: dict[str, object] = {
    "model.model_type": "deepseek_v3",
    "model.architectures": "DeepseekV3ForCausalLM",
    "model.moe_grouped_gemm": True,
    "model.moe_intermediate_size": 128,
    "model.first_k_dense_replace": 1,
    "model.num_nextn_predict_layers": 0,
    "model.n_routed_experts": 16,
    "model.num_key_value_heads": 8,
}
