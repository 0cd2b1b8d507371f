"""Which keys of a config take effect: those that its release reads, and whose values nothing overrides."""
