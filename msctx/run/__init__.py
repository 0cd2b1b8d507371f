"""A job's run: its record, and launching it, resuming it and reading its logs."""
