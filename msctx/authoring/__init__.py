"""Writing configs: `init`, `search`, `migrate` and `diff`."""
