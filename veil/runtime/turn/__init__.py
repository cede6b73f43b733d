"""One turn, from its set-up to its outcome, across every provider that it meets."""
