# For examples/vision_language.py. The language model is split over both ranks, and the others split the batch.
base_config: cpu_sharded.yaml
parallel_config:
  data_parallel: null  # it takes the ranks that are left
msctx:
  sharding:
    networks:
      vision: {model_parallel: 1}
      projector: {model_parallel: 1}
      language: {model_parallel: 2}
