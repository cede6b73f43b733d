"""The commands that give the terminal to a CLI's own UI."""

import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer
from typer.core import TyperCommand

from veil.cli.options import Common, SessionId, grouped
from veil.cli.output import err, is_terminal
from veil.cli.running import importing, stop_signals, working_folder
from veil.core.errors import UsageError

if TYPE_CHECKING:
    from veil.core.native import CommandLine
    from veil.core.tasks import Place
    from veil.relay.relay import Relay, ToChat
    from veil.settings.loading import Configuration


class Verbatim(TyperCommand):
    """Every argument is the CLI's, `--` and `--help` too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def has_terminal() -> bool:
    return is_terminal(sys.stdin) and is_terminal(sys.stdout)


def run_cli(kind: str, context: typer.Context) -> NoReturn:
    """`veil claude` and `veil codex`. Veil's own flags stand before that word."""
    assert context.parent is not None
    common = Common(context.parent.params["settings"], context.parent.params["trust"])
    with importing():
        from veil.relay.relay import first_of
        from veil_engines.uis import CLIS

    line = CLIS[kind].command_line(context.args)
    if not (folder := working_folder() / line.folder).is_dir():
        raise UsageError(f"There is no folder {line.folder}.")
    place, config = _settings(common, folder)
    route = first_of(config, kind)
    if not line.runs_agent or line.unwatchable or not has_terminal():
        _run_bare(kind, line, config)
    relay(common, lambda relay: relay.start(route, line), (place, config))


def _run_bare(kind: str, line: "CommandLine", config: "Configuration") -> NoReturn:
    from veil.core.engine import Site
    from veil.process.children import Children
    from veil.process.presence import present
    from veil.relay.guard import Guard
    from veil.relay.relay import first_of
    from veil_engines.uis import CLIS

    cli, route = CLIS[kind], first_of(config, kind)
    with present(config.home / "run") as presence, closing(Children(presence)) as children:
        argv, env = cli.ui(route.settings, Site(route.provider, config.cwd, children)).bare(line.given)
        if line.runs_agent:
            how = f"with `{line.unwatchable}`" if line.unwatchable else "without a terminal"
            if Guard(config, config.agent(None, "chat"), cli.name, children).active:
                raise UsageError(
                    f"Veil cannot hold {cli.title} to your rules {how}. "
                    f"Use `veil task` or `veil chat`, or run `{cli.name}` by itself."
                )
            err(f"Veil neither records {cli.title} nor switches at a limit {how}.", "dim")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a program would inherit that
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        raise UsageError(f"Cannot start {argv[0]}: {error.strerror}.") from None


@grouped
def open_in(
    *,
    id: SessionId,
    cli: Annotated[
        Literal["claude", "codex"], typer.Option("--in", metavar="claude|codex", help="Whose UI.")
    ],
    common: Common,
) -> None:
    """Open a session in Claude Code's or Codex's own UI."""
    if not has_terminal():
        raise UsageError("A CLI's own UI needs a terminal. Without one, use `veil task --session ID`.")

    async def work(relay: "Relay") -> "int | ToChat":
        from veil.relay.relay import Leg, first_of

        records = await relay.records()
        info = await records.runtime.sessions.get(id)
        place = records.place(info.cwd)
        await records.linked.catch_up(info.session_id)
        config = await records.runtime.configuration(place, providers=False)
        route, mode = first_of(config, f"{cli}-cli"), await records.mode(info.session_id, config)
        err((await records.standing(info.session_id, place.cwd))[0], "dim")
        leg = Leg(route=route, cwd=place.cwd, session_id=info.session_id, agent=info.agent, mode=mode)
        return await relay.run(relay.no_wider(leg))

    relay(common, work)


def relay(
    common: Common,
    work: Callable[["Relay"], Awaitable["int | ToChat"]],
    loaded: "tuple[Place, Configuration] | None" = None,
) -> NoReturn:
    """Ends with the last UI's exit status, or that of the chat in which the conversation went on."""
    with importing():
        import asyncio

        import anyio

        from veil.relay.relay import open_relay

    place, config = loaded or _settings(common, working_folder())
    outcomes: list[int | ToChat] = []

    async def guarded() -> None:
        scope, loop = anyio.CancelScope(), asyncio.get_running_loop()

        def stop(number: int) -> None:
            outcomes.append(128 + number)
            scope.cancel()

        for number in stop_signals():
            loop.add_signal_handler(number, stop, number)
        for number in (signal.SIGINT, signal.SIGQUIT):  # the UI gets these from the terminal too
            loop.add_signal_handler(number, lambda: None)
        async with open_relay(place, config, lambda line: err(line, "yellow")) as relay:
            with scope:
                outcomes.append(await work(relay))

    anyio.run(guarded)
    if isinstance(outcome := outcomes[0], int):
        raise typer.Exit(outcome)
    from veil.cli.chat.start import start
    from veil.cli.flags import SessionFlags

    first = "/retry" if outcome.open_turn else None
    raise typer.Exit(start(common, SessionFlags(session=outcome.session_id), outcome.options, first))


def _settings(common: Common, folder: Path) -> "tuple[Place, Configuration]":
    from veil.core.tasks import Place
    from veil.settings.loading import load

    file = Path(common.settings).resolve() if common.settings else None
    config = load(folder, settings_file=file, trust=common.trust)
    return Place(str(config.cwd), str(file) if file else None, common.trust), replace(config, attended=True)
