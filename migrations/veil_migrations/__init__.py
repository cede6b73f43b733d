"""Alembic migrations of Veil's database."""
