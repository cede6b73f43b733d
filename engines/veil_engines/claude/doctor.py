"""What `veil doctor` says of a Claude Code provider. No request is made to a model."""

import os
import re
import subprocess

import anyio

from veil.core.engine import Brief, Finding, Site
from veil.core.errors import EngineError, ungrouped
from veil.core.messages import JsonObject
from veil.settings.providers import ClaudeProvider
from veil_engines import child
from veil_engines.claude import launch
from veil_engines.claude.failures import no_login
from veil_engines.claude.link import Link, open_link
from veil_engines.claude.toolset import Toolset

TESTED = (2, 1, 358)
"""The version that the tests run on. Later patches of it are taken to keep its formats."""

_PATIENCE = 30


async def examine(settings: ClaudeProvider, site: Site) -> list[Finding]:
    findings: list[Finding] = []
    topic = "binary"
    try:
        with anyio.fail_after(_PATIENCE), ungrouped():
            binary = launch.binary(settings)
            findings.append(Finding("binary", "ok", binary))
            topic = "version"
            findings.append(_version(await _version_line(settings, site, binary)))
            topic = "login"
            findings += _payer(settings, await _account(settings, site), binary)
    except TimeoutError:
        findings.append(Finding(topic, "error", f"Claude Code gave no answer within {_PATIENCE} s."))
    except (EngineError, OSError) as error:
        findings.append(Finding(topic, "error", str(error)))
    if (
        os.environ.get("ANTHROPIC_API_KEY")
        and not settings.api_key
        and "ANTHROPIC_API_KEY" not in settings.env
    ):
        advice = 'To pay with it, give the provider "api_key": "${ANTHROPIC_API_KEY}".'
        findings.append(
            Finding("account", "warning", f"The exported ANTHROPIC_API_KEY is not passed on. {advice}")
        )
    return findings


async def _version_line(settings: ClaudeProvider, site: Site, binary: str) -> str:
    with site.children.scratch() as folder:
        async with site.children.spawn(
            [binary, "--version"],
            cwd=site.cwd,
            env=launch.environment(settings, folder),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            assert process.stdout is not None
            return (await anext(child.lines(process.stdout), b"")).decode(errors="replace")


def _version(line: str) -> Finding:
    tested = ".".join(map(str, TESTED))
    advice = f"Veil is tested with {tested}. Without `path`, the provider uses the SDK's bundled binary."
    if not (found := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", line)):
        return Finding("version", "warning", f"It does not say which version it is. {advice}")
    version = tuple(map(int, found.groups()))
    if version >= TESTED and version[:2] == TESTED[:2]:
        return Finding("version", "ok", f"{found[0]} (tested with {tested})")
    return Finding("version", "warning", f"{found[0]} is outside the tested range. {advice}")


async def _account(settings: ClaudeProvider, site: Site) -> JsonObject:
    """The CLI is asked who would pay, so that Veil never has to open its login."""

    async def mourn(link: Link) -> None:
        while await link.inbox.take() is not None:
            pass
        raise await link.death()

    brief = Brief(system_prompt="", model=settings.model, effort=settings.effort, ephemeral=True)
    async with (
        open_link(settings, site, brief, Toolset((), native=False), "", ()) as link,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(link.follow_stderr)
        tasks.start_soon(mourn, link)
        account = await link.connect()
        tasks.cancel_scope.cancel()
    return account


def _payer(settings: ClaudeProvider, account: JsonObject, binary: str) -> list[Finding]:
    saved = "Claude Code's saved login"
    match account:
        case {"apiProvider": str(cloud)} if cloud != "firstParty":
            login, payer = f"set up for {cloud}", f"The {cloud} account pays by the token."
        case {"apiKeySource": str()} if settings.api_key:
            login, payer = "not needed", "The provider's api_key pays by the token."
        case {"apiKeySource": str(source)}:
            login, payer = "an API key", f"An API key ({source}) pays by the token."
        case {"subscriptionType": str(plan)}:
            owner = f" of {account['email']}" if account.get("email") else ""
            login, payer = saved, f"The {plan} subscription{owner} pays."
        case {"tokenSource": str(source)} if source != "none":
            login, payer = "a token", f"The account behind {source} pays."
        case _:
            return [Finding("login", "error", no_login(binary))]
    return [Finding("login", "ok", login), Finding("account", "ok", payer)]
