"""Facts about the launch and the host, and the placement of ranks on CPUs."""
