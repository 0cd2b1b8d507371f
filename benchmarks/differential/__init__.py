"""`check` beside MindFormers' trainer, on seeded mutations of whole configs."""
