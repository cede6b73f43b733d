"""The files that a session works on."""
