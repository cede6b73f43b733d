"""The values and protocols that every other layer speaks."""
