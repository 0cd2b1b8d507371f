"""Memory and step time, without MindSpore."""
