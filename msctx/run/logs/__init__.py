"""Why a job died or hangs: from its logs, its exit statuses and its ranks' stacks."""
