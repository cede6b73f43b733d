"""An example plugin for Veil."""
