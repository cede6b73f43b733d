"""The Python front end. Users import its names from `veil`."""
