"""Child processes and scratch folders that never outlive Veil."""
