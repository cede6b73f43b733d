"""A seeded run of faults against the real `veil` command. docs/reliability.md describes it."""
