"""Agents that start other agents, and wait for them."""
