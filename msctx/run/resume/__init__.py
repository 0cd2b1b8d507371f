"""Finds the last whole save of a MindFormers job, and the settings that go on from it."""
