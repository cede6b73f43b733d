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
from veil_engines.claude.account import Access, find_access, pays_by_token
from veil_engines.claude.failures import no_login
from veil_engines.claude.journal import Journal
from veil_engines.claude.process import ClaudeProcess, start
from veil_engines.claude.toolset import Toolset

_PATIENCE = 30


async def examine(settings: ClaudeProvider, site: Site) -> list[Finding]:
    findings: list[Finding] = []
    topic, access = "binary", find_access(settings, site.cwd)
    try:
        with anyio.fail_after(_PATIENCE), ungrouped():
            binary = launch.binary(settings)
            findings.append(Finding("binary", "ok", binary))
            topic = "version"
            findings.append(_version(await _version_line(settings, site, binary)))
            topic = "login"
            findings += _payer(settings, access, await _account(settings, site), binary)
    except TimeoutError:
        findings.append(Finding(topic, "error", f"Claude Code gave no answer within {_PATIENCE} s."))
    except (EngineError, OSError) as error:
        findings.append(Finding(topic, "error", str(error)))
    for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"):
        if os.environ.get(name) and not settings.api_key and name not in (*settings.env, *access.variables):
            entry = f'"api_key": "${{{name}}}"' if "KEY" in name else f'"env": {{"{name}": "${{{name}}}"}}'
            advice = f"To pay with it, give the provider {entry}."
            findings.append(Finding("account", "warning", f"The exported {name} is not passed on. {advice}"))
    return findings


async def _version_line(settings: ClaudeProvider, site: Site, binary: str) -> str:
    with site.children.scratch() as folder:
        async with site.children.spawn(
            [binary, "--version"],
            cwd=site.cwd,
            env=launch.environment(settings, Access(), folder),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            assert process.stdout is not None
            return (await anext(child.lines(process.stdout), b"")).decode(errors="replace")


def _version(line: str) -> Finding:
    """Any will do that passes the hand-over which `veil doctor` then tries on it."""
    if found := re.match(r"\d{1,9}\.\d{1,9}\.\d{1,9}", line):
        return Finding("version", "ok", found[0])
    return Finding("version", "warning", "It does not say which version it is.")


async def _account(settings: ClaudeProvider, site: Site) -> JsonObject:
    """The CLI is asked who would pay, so that Veil never has to open its login."""

    async def mourn(process: ClaudeProcess) -> None:
        while await process.inbox.take() is not None:
            pass
        raise await process.death()

    brief = Brief(system_prompt="", model=settings.model, effort=settings.effort, ephemeral=True)
    async with (
        start(settings, site, brief, Toolset((), native=False), Journal("", (), ())) as process,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(process.follow_stderr)
        tasks.start_soon(mourn, process)
        account = await process.connect()
        tasks.cancel_scope.cancel()
    return account


def _payer(settings: ClaudeProvider, access: Access, account: JsonObject, binary: str) -> list[Finding]:
    saved = "Claude Code's saved login"
    match account:
        case {"apiProvider": str(cloud)} if cloud != "firstParty":
            login, payer = f"set up for {cloud}", f"The {cloud} account pays by the token."
        case {"apiKeySource": str()} if settings.api_key:
            login, payer = "not needed", "The provider's api_key pays by the token."
        case {"apiKeySource": str(source)}:
            login, payer = "an API key", f"An API key ({source}) pays by the token."
        case {"subscriptionType": str(plan)} if not pays_by_token(account):
            owner = f" of {account['email']}" if account.get("email") else ""
            login, payer = saved, f"The {plan} subscription{owner} pays."
        case {"tokenSource": str(source)} if source != "none":
            how = "by the token" if pays_by_token(account) else "from its subscription"
            login, payer = "a token", f"The account behind {source} pays {how}."
        case {"subscriptionType": str()}:
            login, payer = saved, "Its Console account pays by the token."
        case _:
            return [Finding("login", "error", no_login(binary))]
    if access.settings_file or access.variables:
        payer += f" Claude Code is set up by {access.settings_file or 'the exported variables'}."
    findings = [Finding("login", "ok", login), Finding("account", "ok", payer)]
    if access.passed_over and not pays_by_token(account):
        findings.append(Finding("account", "warning", access.warning))
    return findings
