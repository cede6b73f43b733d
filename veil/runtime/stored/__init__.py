"""Stored sessions and tasks, read and changed without running a turn."""
