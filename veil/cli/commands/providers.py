"""`veil providers`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli import describe
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import err, out, out_json, out_table
from veil.cli.running import run
from veil.core.errors import NotFound

if TYPE_CHECKING:
    from veil.runtime.providers import ProviderStatus
    from veil.runtime.runtime import Runtime

app = new_app(invoke_without_command=True)


@app.callback()
@grouped
def _providers(
    *,
    context: typer.Context,
    clear: Annotated[bool, typer.Option("--clear", help="End every cooldown.")] = False,
    json: Json = False,
    common: Common,
) -> None:
    if context.invoked_subcommand is None:
        _show(run(common, _cleared if clear else lambda runtime: runtime.providers()), json)


@app.command("list")
@grouped
def list_providers(*, json: Json = False, common: Common) -> None:
    """Show the providers, their cooldowns, and how much of each plan is used."""
    _show(run(common, lambda runtime: runtime.providers()), json)


@app.command()
@grouped
def clear(
    *,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this provider's.")] = None,
    json: Json = False,
    common: Common,
) -> None:
    """End cooldowns, so that the first choice is tried again."""
    _show(run(common, lambda runtime: _cleared(runtime, name)), json)


@app.command()
@grouped
def inspect(
    *, name: Annotated[str, typer.Argument(metavar="NAME")], json: Json = False, common: Common
) -> None:
    """Show a provider's settings as they apply, and where each comes from. Runs nothing."""
    from veil.cli import inspection

    inspection.show(run(common, lambda runtime: inspection.inspect(runtime, name)), json)


async def _cleared(runtime: "Runtime", name: str | None = None) -> list["ProviderStatus"]:
    from veil.settings.mistakes import suggest

    known = (await runtime.configuration()).settings.providers
    if name is not None and name not in known:
        raise NotFound(f"There is no provider {name!r}. {suggest(name, known)}")
    await runtime.clear_cooldowns(name)
    err(f"Cleared the cooldowns of {name or 'every provider'}.", "dim")
    return await runtime.providers()


def _show(providers: list["ProviderStatus"], json: bool) -> None:
    if json:
        out_json(providers)
        return
    in_order = sorted(providers, key=lambda provider: provider.position or len(providers) + 1)
    out_table(
        (">order", "provider", "type", "model", "cooldown"),
        ((p.position or "-", p.name, p.type, p.model or "(its default)", _rest(p)) for p in in_order),
    )
    if plans := [(p.name, describe.plan(window)) for p in in_order for window in p.quota]:
        out("")
        out_table(("provider", "plan"), plans)
    if any(provider.cooldown for provider in providers):
        err("End a cooldown with: veil providers clear [NAME]", "dim")


def _rest(provider: "ProviderStatus") -> str:
    if (rest := provider.cooldown) is None:
        return "none"
    left = describe.duration(rest.until - time.time())
    return f"{left} more, until {describe.moment(rest.until)} ({rest.kind}: {rest.message})"
