"""`veil chat`. `start` is the way in."""
