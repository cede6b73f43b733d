"""The flags that shape a turn, in groups for `options.grouped`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from veil.cli.options import positive
from veil.core.errors import UsageError
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode, TurnOptions

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime


def _named(value: str | None) -> str | None:
    """An unset shell variable must not pass for a flag that was left out."""
    if value is not None and not value.strip():
        raise typer.BadParameter("It is empty.")
    return value and value.strip()


def _text(value: str | None) -> str | None:
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise typer.BadParameter("It is not UTF-8. Convert it, with iconv for one.") from None
    return _named(value)


@dataclass(frozen=True)
class SessionFlags:
    """Which session a turn belongs to."""

    agent: Annotated[str | None, typer.Option(metavar="NAME", callback=_named, help="The agent.")] = None
    session: Annotated[
        str | None, typer.Option(metavar="ID", callback=_named, help="Go on with this session.")
    ] = None
    latest: Annotated[
        bool, typer.Option("--continue", "-c", help="Go on with this folder's latest session.")
    ] = False

    def __post_init__(self) -> None:
        if self.session and self.latest:
            raise UsageError("Give --session or --continue, not both.")

    async def session_id(self, runtime: "Runtime") -> str | None:
        """None for a new session."""
        return (await runtime.sessions.latest(runtime.place.cwd)).session_id if self.latest else self.session


@dataclass(frozen=True)
class TurnFlags:
    """Who runs a turn, and within what bounds."""

    provider: Annotated[
        str | None, typer.Option(metavar="NAME", callback=_named, help="Run on this provider alone.")
    ] = None
    model: Annotated[
        str | None, typer.Option(metavar="NAME", callback=_named, help="The first provider's model.")
    ] = None
    effort: Annotated[
        str | None, typer.Option(metavar="LEVEL", callback=_named, help="Such as low, medium or high.")
    ] = None
    permission_mode: Annotated[
        PermissionMode | None,
        typer.Option(metavar="MODE", help="default, acceptEdits, bypassPermissions or plan."),
    ] = None
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", callback=positive, help="Stop after this many model calls.")
    ] = None
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", callback=positive, help="Stop after this many tokens.")
    ] = None
    max_usd: Annotated[
        float | None, typer.Option(metavar="X", callback=positive, help="Stop after this many dollars.")
    ] = None
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", callback=positive, help="Stop after this long.")
    ] = None
    wait: Annotated[
        bool, typer.Option("--wait", help="Sleep through usage limits and a spent daily budget.")
    ] = False
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Run this unasked, as in 'bash(pytest *)'. Can be repeated."),
    ] = None
    deny: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Never run this. Can be repeated.")
    ] = None
    fail_on_denial: Annotated[
        bool, typer.Option("--fail-on-denial", help="End as failed if any call was denied.")
    ] = False
    instructions: Annotated[
        str | None,
        typer.Option(metavar="TEXT", callback=_text, help="Add this to the agent's system prompt."),
    ] = None

    def options(self, output_schema: JsonObject | None = None) -> TurnOptions:
        given = {name: tuple(v) if isinstance(v, list) else v for name, v in vars(self).items() if v}
        return replace(TurnOptions(**cast(dict[str, Any], given)), output_schema=output_schema)


@dataclass(frozen=True)
class Judging:
    """How a task's result is judged."""

    verify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", callback=_named, help="The task is done when this succeeds."),
    ] = None
    race: Annotated[
        str | None,
        typer.Option(metavar="P,Q", callback=_named, help="Run on these providers at once, in worktrees."),
    ] = None

    def added_to(self, options: TurnOptions) -> TurnOptions:
        race = None if self.race is None else tuple(self.race.replace(",", " ").split())
        return replace(options, verify=self.verify, race=race)
