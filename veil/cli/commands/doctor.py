"""`veil doctor`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer
from typer.core import TyperCommand

from veil.cli import describe, handover_checks, inventory
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import Style, err, out, out_json, paint, write
from veil.cli.running import run
from veil.core.engine import Finding
from veil.core.errors import NotFound, SettingsError, VeilError
from veil.core.wording import printable
from veil.gate.policy import Policy
from veil.runtime.probes import probe
from veil.runtime.routing import configured
from veil.runtime.runtime import Runtime
from veil.settings.loading import Configuration
from veil.settings.providers import VendorCliProvider
from veil.store.database import locate
from veil.tools import sandbox

app = new_app()

_MARKS: dict[str, tuple[str, Style]] = {
    "ok": ("✓", "green"),
    "warning": ("!", "yellow"),
    "error": ("✗", "red"),
}


@dataclass(frozen=True)
class Report:
    ok: bool
    setup: list[Finding]
    providers: dict[str, list[Finding]]


class _BareLive(TyperCommand):
    """Lets `--live` stand without its value, which Typer has no option for."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], "-"], strict=False)
        spelled = ["--live=" if word == "--live" and after.startswith("-") else word for word, after in pairs]
        return super().parse_args(ctx, spelled)


@app.command(cls=_BareLive)
@grouped
def doctor(
    *,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this provider. Can be repeated.")
    ] = None,
    live: Annotated[
        str | None,
        typer.Option(
            metavar="[NAME]",
            help="Also hand a tiny turn along your chain. With NAME, ask that provider's model instead: "
            "text, resume, image, MCP.",
        ),
    ] = None,
    json: Json = False,
    common: Common,
) -> None:
    """Check the settings and each provider, spending no tokens unless --live. Exit status 1 is an error."""
    told: list[str] = []
    names = list(dict.fromkeys([*(provider or ()), *([live] if live else ())]))
    if live is not None:
        err(f"This spends tokens: a few short requests to {live or 'each provider of your chain'}.", "yellow")
    report = run(common, lambda runtime: _examine(runtime, names, live, common, told), tell=told.append)
    if json:
        out_json(report)
    else:
        for title, findings in [("Veil", report.setup), *report.providers.items()]:
            _print(title, findings)
        out("No errors." if report.ok else "There are errors.", "green" if report.ok else "red")
    raise typer.Exit(0 if report.ok else 1)


async def _examine(
    runtime: Runtime, names: Sequence[str], live: str | None, common: Common, told: list[str]
) -> Report:
    config = runtime.config
    setup, providers = [*_setup(config), *_agents(config), *inventory.findings(config)], {}
    try:
        providers = await runtime.doctor(names)
        for name, findings in providers.items():
            findings += await _offline(runtime, name, findings)
        if live == "":
            setup += await _along_the_chain(runtime, providers, common)
        elif live and _sound(providers[live]):
            providers[live] += await probe(runtime.host, await runtime.configuration(), live)
        for status in await runtime.providers():
            if status.cooldown and status.name in providers:
                until = describe.moment(status.cooldown.until)
                text = f"In cooldown until {until} ({status.cooldown.kind}). `veil providers clear` ends it."
                providers[status.name].append(Finding("cooldown", "warning", text))
    except SettingsError as error:
        setup.append(Finding("providers", "error", str(error)))
    if providers and not config.settings.providers:
        setup.append(Finding("providers", "ok", told[-1]))
    return Report(all(map(_sound, (setup, *providers.values()))), setup, providers)


def _sound(findings: Sequence[Finding]) -> bool:
    return all(finding.level != "error" for finding in findings)


async def _offline(runtime: Runtime, name: str, findings: Sequence[Finding]) -> list[Finding]:
    """It needs no login, so a binary that was found is tested whatever else is wrong."""
    provider = (await runtime.configuration()).settings.providers[name]
    found = {finding.topic: finding.text for finding in findings if finding.level != "error"}
    if not isinstance(provider, VendorCliProvider) or "binary" not in found:
        return []
    binary, release, home = Path(found["binary"]), found.get("version", ""), runtime.config.home
    return [await handover_checks.offline(provider, binary, release, home, runtime.host.children)]


async def _along_the_chain(
    runtime: Runtime, providers: dict[str, list[Finding]], common: Common
) -> list[Finding]:
    """Without the providers that were not asked for or have failed already."""
    config = await runtime.configuration()
    usable = {name for name, findings in providers.items() if _sound(findings)}
    chain = [route for route in configured(config.settings, "default") if route.partition("/")[0] in usable]
    if not chain:
        return [Finding("handover", "warning", "Not tried: no provider of the chain is usable.")]
    sessions: list[str] = []
    try:
        return await handover_checks.live(chain, config.cwd, common.settings, common.trust, sessions)
    finally:
        for id in sessions:  # or `--continue` would pick one up
            with anyio.CancelScope(shield=True), suppress(NotFound):
                await runtime.sessions.delete(id)


def _setup(config: Configuration) -> Iterator[Finding]:
    yield Finding("settings", "ok", "\n".join(map(str, config.files)) or "No file, so the defaults apply.")
    for warning in config.warnings:
        yield Finding("settings", "warning", warning)
    if config.withheld:
        items = "; ".join(config.withheld)
        yield Finding("trust", "warning", f"These apply only after `veil trust`: {items}.")
    else:
        yield Finding("trust", "ok", f"{config.root} {'is trusted' if config.trusted else 'needs none'}.")
    url = locate(config.database_url(), config.home)
    # Neither the user nor the query, since either may carry a password.
    where = url.database if url.host is None else f"PostgreSQL at {url.host}, {url.database}"
    yield Finding("database", "ok", str(where))


def _agents(config: Configuration) -> Iterator[Finding]:
    sound: list[str] = []
    warnings: list[str] = []
    for name in config.agent_names():
        try:
            agent = config.agent(name, warn=warnings.append)
            reason = Policy.of(config, agent, "default").against_file_twins
            if reason and any(isinstance(p, VendorCliProvider) for p in config.settings.providers.values()):
                warnings.append(f"{name}: Claude Code and Codex lose their own file tools, because {reason}.")
            if agent.sandbox.mode != "off":
                sandbox.require()
            sound.append(name)
        except VeilError as error:
            yield Finding("agents", "error", f"{name}: {error}")
    yield from (Finding("agents", "warning", warning) for warning in dict.fromkeys(warnings))
    if sound:
        yield Finding("agents", "ok", ", ".join(sound))


def _print(title: str, findings: Sequence[Finding]) -> None:
    out(title, "bold")
    for finding in findings:
        mark = paint(*_MARKS[finding.level], sys.stdout)
        text = printable(f"{finding.topic:<9} {finding.text}").replace("\n", "\n" + " " * 14)
        write(sys.stdout, f"  {mark} {text}\n")
    out()
