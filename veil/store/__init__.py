"""The database: the only SQL outside the migrations."""
