"""Begins the chat that suits stdin and stdout."""

import sys
from itertools import chain

from veil.cli.flags import SessionFlags
from veil.cli.inputs import read_prompt
from veil.cli.options import Common
from veil.cli.output import is_terminal
from veil.cli.running import importing, run
from veil.core.tasks import TurnOptions


def start(common: Common, conversation: SessionFlags, options: TurnOptions, prompt: str | None) -> int:
    """The exit status. `prompt` is the first line."""
    first = None if prompt in (None, "-") else read_prompt(prompt)
    if is_terminal(sys.stdin) and is_terminal(sys.stdout):
        with importing():
            import anyio

            from veil.cli.chat.terminal import Terminal

        return anyio.run(lambda: Terminal().run(common, conversation, options, first))
    with importing():
        from veil.cli.chat.piped import converse, stdin_lines

    lines = chain(filter(None, [first]), stdin_lines())
    return run(common, lambda runtime: converse(runtime, conversation, options, lines))
