"""Compiling one rank of a cluster in MindSpore's dry run, on a machine with no Ascend device."""
