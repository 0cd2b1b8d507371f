"""ZeRO: weights, gradients and optimizer state that the data-parallel ranks share."""
