"""Veil: one conversation, any engine."""
