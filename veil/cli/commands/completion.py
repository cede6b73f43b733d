"""`veil completion`, and the answers that its script asks for."""

from typing import Annotated, Any, Literal

import typer
from typer.completion import completion_init, get_completion_script, shell_complete  # type: ignore[attr-defined]

from veil.cli.options import COMPLETION_VARIABLE, new_app
from veil.cli.output import out

app = new_app()


@app.command()
def completion(shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL")]) -> None:
    """Print the script that lets Tab complete Veil's commands and flags, for bash, zsh or fish.

    In ~/.bashrc: eval "$(veil completion bash)"
    """
    script = get_completion_script(prog_name="veil", complete_var=COMPLETION_VARIABLE, shell=shell)
    if shell == "zsh":  # Typer doubles an apostrophe, which zsh drops without this option
        script = script.replace("  eval ", "  setopt localoptions rcquotes\n  eval ")
    out(script)


def answer(command: Any, instruction: str) -> int:
    """Print what may follow the words that the script has put in the environment."""
    completion_init()
    return shell_complete(command, {}, "veil", COMPLETION_VARIABLE, instruction)
