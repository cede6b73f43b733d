"""The one pipeline that every tool call passes, on every engine."""
