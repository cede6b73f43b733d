"""The callbacks of the presets that Veil ships. Their defaults are in veil-plugin.json."""
