"""The `veil` command: it finds the subcommand, and turns every expected failure into an exit status."""

import atexit
import io
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from veil.cli.options import COMPLETION_VARIABLE, SettingsFile, Trust, new_app
from veil.cli.output import err, out
from veil.cli.running import Interrupted, importing, stop_signals
from veil.core.changes import Conflict
from veil.core.errors import NotFound, SettingsError, StoreError, UsageError, VeilError

COMMANDS = {
    "chat": "Talk with an agent.",
    "claude": "Run Claude Code itself, and go on elsewhere at a usage limit.",
    "codex": "Run Codex itself, and go on elsewhere at a usage limit.",
    "continue": "Finish the open turn of this folder's latest session, wherever it ran.",
    "task": "Have an agent do one job, and print its answer.",
    "tasks": "List, follow, answer, resume and cancel tasks, and take their changes.",
    "batches": "List batches, and show their progress and results.",
    "worker": "Run background tasks, batches and daemons.",
    "sessions": "List, search, fork, undo, rewind, export and import sessions.",
    "demo": "Watch a turn change engines. Needs no key and no network.",
    "init": "Write a starter .veil folder.",
    "trust": "Let this project's own settings apply in full.",
    "doctor": "Check the settings and each provider, spending no tokens.",
    "agents": "List the agents, or show one's prompt.",
    "providers": "Show the providers, inspect one, and clear cooldowns.",
    "plugins": "List the installed engines and presets.",
    "serve": "Serve the web page and the HTTP API on this machine.",
    "acp": "Be an editor's agent, by the Agent Client Protocol.",
    "mcp": "Offer the agents to other agents, as MCP tools.",
    "usage": "Report tokens and cost by day, agent and provider.",
    "completion": "Print a script for Tab completion in bash, zsh or fish.",
}
"""Each is the `app` of a module in `veil.cli.commands`, which is imported only to be run."""

_FAILURES = (
    (SettingsError, "settings", 2),
    (NotFound, "not_found", 2),
    (UsageError, "usage", 2),
    (Interrupted, "interrupted", 130),
    (Conflict, "conflict", 1),
    (StoreError, "store", 1),
    (VeilError, "error", 1),
)

_RESUME = "Go on with `veil chat --continue`, `veil chat --session ID` or `veil tasks resume ID`."
_ONE_JOB = 'For one answer with no chat, use `veil task "PROMPT"`.'
_BYPASS = "Veil spells it `--permission-mode bypassPermissions`."
_HABITS = {
    **dict.fromkeys(("resume", "--resume", "-r"), _RESUME),
    **dict.fromkeys(("exec", "--print", "-p"), _ONE_JOB),
    **dict.fromkeys(("--dangerously-skip-permissions", "--yolo"), _BYPASS),
    **{name: f"Use `veil sessions {name} ID`, or /{name} in a chat." for name in ("diff", "undo", "redo")},
    "review": "Use /review in a chat, or `echo /review | veil chat --continue`.",
}
"""What users of the chat, Claude Code and Codex type, and what does that here."""


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # Tab was pressed, and an error would land in the user's line
                return None
            if " " in cmd_name.strip():
                ctx.fail('A prompt needs a command before it, as in `veil task "Fix the failing test"`.')
            if cmd_name in _HABITS:
                ctx.fail(f"No such command {cmd_name!r}. {_HABITS[cmd_name]}")
            near = get_close_matches(cmd_name, COMMANDS, 1)
            ctx.fail(f"No such command {cmd_name!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
        with importing():
            command = typer.main.get_command(import_module(f"veil.cli.commands.{cmd_name}").app)
        command.help = command.help or COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


app = new_app(cls=_Commands, invoke_without_command=True)


@app.callback()
def _veil(
    context: typer.Context,
    settings: SettingsFile = None,
    trust: Trust = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """One conversation, any engine."""
    if version:
        from importlib import metadata

        out(f"veil {metadata.version('veil')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        out(context.get_help())


def execute(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        command = typer.main.get_command(app)
        if instruction := os.environ.get(COMPLETION_VARIABLE):
            from veil.cli.commands.completion import answer

            return answer(command, instruction)
        with command.make_context("veil", list(arguments)) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as mistake:
        return _fail(UsageError(_explain(mistake)), arguments)
    except (KeyboardInterrupt, typer.Abort):
        return _fail(Interrupted(), arguments)
    except BrokenPipeError:  # Typer prints help by itself
        return 0
    except VeilError as error:
        return _fail(error, arguments)
    return 0


def _explain(mistake: typer.TyperException) -> str:
    """Typer's message as whole sentences, and where to find help."""
    where = getattr(mistake, "ctx", None)
    text = mistake.format_message().replace("Value error, ", "").replace("\n\t", " ")
    if (option := getattr(mistake, "option_name", "")) in _HABITS:
        text = f"No such option: {option}. {_HABITS[option]}"
    if not text.endswith((".", "?")):
        text += "."
    if "extra argument" in text:
        text += " Put quotes around a text of several words."
    return f"{text} See `{where.command_path if where else 'veil'} --help`."


def _fail(error: VeilError, arguments: list[str]) -> int:
    kind, status = next((kind, status) for type, kind, status in _FAILURES if isinstance(error, type))
    err(f"veil: {error}", "red")
    # The flags are looked for here, since the mistake may be the very one that kept them from being parsed.
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--json" in flags or "--stream-json" in flags:
        outcome = "interrupted" if isinstance(error, Interrupted) else "failed"
        failure = {"kind": kind, "message": str(error)}
        with suppress(VeilError):
            out(json.dumps({"type": "error", "status": outcome, "error": failure}))
    return status


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # first, so that it runs after all that is registered later
    statuses.append(execute(sys.argv[1:]))
    # Python waits for threads before it exits, and one that was left behind in a read may never end.
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        patience = threading.Timer(0.25, _leave, [statuses])
        patience.daemon = True
        patience.start()
    sys.exit(statuses[0])


def _leave(statuses: list[int]) -> None:
    """Everything is closed by now, and tearing down the modules would add a fifth to a short task."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    if statuses:
        os._exit(statuses[0])
