"""The arithmetic of a job: the mesh of ranks, the model's shape, layers per stage, batches."""
