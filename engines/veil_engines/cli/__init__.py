"""The `cli` engine: any AI command line, as its settings or a preset declare it."""
