"""The operations under /v1, one module to a noun."""
