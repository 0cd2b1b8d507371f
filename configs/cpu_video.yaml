# A video pipeline on two CPU ranks. Both work on the same prompt, and each network is split in its own way.
base_config: cpu_sharded.yaml
run_mode: predict
seed: 42
msctx:
  sharding:
    networks:
      text_encoder: {model_parallel: 2}  # by the plan that the model carries
      transformer: {context_parallel: 2, shipped_policy: wan_transformer}
      vae: {model_parallel: 2, shipped_policy: wan_vae}
