"""Veil's own loop over any OpenAI-compatible API, by Chat Completions or Responses."""
