"""The built-in engines, and the code that they share."""
