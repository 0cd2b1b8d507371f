"""What must hold while a sharded job runs, whatever its script does."""
