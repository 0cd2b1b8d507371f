"""Finding the best layout for a cluster, and writing it into a config."""
