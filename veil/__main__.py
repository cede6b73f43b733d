"""`python -m veil` is the `veil` command."""

from veil.cli.main import main

main()
