"""Batches: reading their files, and running their items through the queue."""
