"""From a job's save to a Hugging Face folder. `command` has the order of the steps."""
