"""The flags that every command takes, and the means to declare a group of flags once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

COMPLETION_VARIABLE = "_VEIL_COMPLETE"
_MOST = 10**15
"""Every database can hold this."""


def new_app(**settings: Any) -> typer.Typer:
    """Help is plain, because rich takes as long to import as all the rest of `veil --help`."""
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the fields of each dataclass parameter as flags, and pass them on as that dataclass."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: p.annotation for name, p in signature.parameters.items() if is_dataclass(p.annotation)
    }
    flat = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for name, p in signature.parameters.items()
        for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [p])
    ]

    @wraps(command)
    def regroup(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        command(**flags)

    regroup.__annotations__ = {flag.name: flag.annotation for flag in flat}
    regroup.__dict__["__signature__"] = signature.replace(parameters=flat)
    return regroup


def _inherit(context: typer.Context, flag: typer.CallbackParam, value: Any) -> Any:
    """A flag counts whether it stands before or after a subcommand."""
    return value or (context.parent and context.parent.params.get(flag.name or "")) or value


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value <= _MOST:
        raise typer.BadParameter("Give a number above 0, and at most 10^15.")
    return value


def _natural(value: int) -> int:
    if not 0 <= value <= _MOST:
        raise typer.BadParameter("Give a number from 0 to 10^15.")
    return value


SettingsFile = Annotated[
    Path | None,
    typer.Option("--settings", metavar="FILE", callback=_inherit, help="Settings to put on top of the rest."),
]
Trust = Annotated[bool, typer.Option("--trust", callback=_inherit, help="Trust this project for this run.")]
Json = Annotated[bool, typer.Option("--json", callback=_inherit, help="Print the result as JSON.")]
SessionId = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or four or more of its start.")]


@dataclass(frozen=True)
class Common:
    """Where the settings come from."""

    settings: SettingsFile = None
    trust: Trust = False


@dataclass(frozen=True)
class PageFlags:
    """The part of a list to print."""

    limit: Annotated[
        int | None, typer.Option(metavar="N", callback=positive, help="At most this many. [default: all]")
    ] = None
    offset: Annotated[int, typer.Option(metavar="N", callback=_natural, help="Skip this many.")] = 0
