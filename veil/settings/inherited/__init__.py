"""Claude Code's and Codex's files, read where they lie and turned into Veil's own models."""
