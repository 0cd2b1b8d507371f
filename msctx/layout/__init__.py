"""The typed job, and its arithmetic: the mesh of ranks, layers per stage, batches."""
