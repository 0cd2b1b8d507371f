"""Saving and loading the state of a sharded network."""
