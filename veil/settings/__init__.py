"""What users configure: settings files, agent definitions and trust."""
