"""Veil's own loop over any OpenAI-compatible Chat Completions API."""
