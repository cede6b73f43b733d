"""The `veil` command: parse, call the runtime, render."""
