"""`veil doctor`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from veil.cli import describe
from veil.cli.options import Common, Json, grouped, new_app
from veil.cli.output import Style, out, out_json, paint, write
from veil.cli.running import run
from veil.core.engine import Finding
from veil.core.errors import SettingsError, VeilError
from veil.core.wording import printable
from veil.gate.policy import Policy
from veil.runtime.probes import probe
from veil.runtime.runtime import Runtime
from veil.settings.loading import Configuration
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


@app.command()
@grouped
def doctor(
    *,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this provider. Can be repeated.")
    ] = None,
    live: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also ask this provider's model: text, resume, image, MCP."),
    ] = None,
    json: Json = False,
    common: Common,
) -> None:
    """Check the settings and each provider, spending no tokens unless --live. Exit status 1 is an error."""
    told: list[str] = []
    names = list(dict.fromkeys([*(provider or ()), *([live] if live else ())]))
    report = run(common, lambda runtime: _examine(runtime, names, live, told), tell=told.append)
    if json:
        out_json(report)
    else:
        for title, findings in [("Veil", report.setup), *report.providers.items()]:
            _print(title, findings)
        out("No errors." if report.ok else "There are errors.", "green" if report.ok else "red")
    raise typer.Exit(0 if report.ok else 1)


async def _examine(runtime: Runtime, names: Sequence[str], live: str | None, told: list[str]) -> Report:
    config = runtime.config
    setup, providers = [*_setup(config), *_agents(config)], {}
    try:
        providers = await runtime.doctor(names)
        if live and all(finding.level != "error" for finding in providers[live]):
            providers[live] += await probe(runtime.host, await runtime.configuration(), live)
        for status in await runtime.providers():
            if status.cooldown and status.name in providers:
                until = describe.moment(status.cooldown.until)
                text = f"It rests until {until} ({status.cooldown.kind}). `veil providers clear` ends that."
                providers[status.name].append(Finding("cooldown", "warning", text))
    except SettingsError as error:
        setup.append(Finding("providers", "error", str(error)))
    if providers and not config.settings.providers:
        setup.append(Finding("providers", "ok", told[-1]))
    everything = (finding for findings in (setup, *providers.values()) for finding in findings)
    return Report(all(finding.level != "error" for finding in everything), setup, providers)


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
            Policy.of(config, agent, "default")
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
