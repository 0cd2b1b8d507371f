"""Starting a job through msrun, and watching it."""
