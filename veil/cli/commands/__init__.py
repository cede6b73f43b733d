"""One module a command, each with a Typer named `app`. `veil.cli.main.COMMANDS` lists them."""
