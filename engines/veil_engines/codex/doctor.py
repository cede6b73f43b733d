"""What `veil doctor` reports about a Codex provider. Nothing here asks a model."""

import os
from contextlib import AbstractAsyncContextManager

from veil.core.engine import Finding
from veil.core.errors import EngineError
from veil.settings.providers import CodexProvider
from veil_engines.codex import binary
from veil_engines.codex.rpc import Refused
from veil_engines.codex.server import Server


async def examine(settings: CodexProvider, visit: AbstractAsyncContextManager[Server]) -> list[Finding]:
    findings = []
    try:
        async with visit as server:
            findings += [Finding("binary", "ok", str(server.program)), _version(server.version)]
            findings += _instructions(server)
            findings += await _payer(settings, server)
    except EngineError as error:
        findings.append(Finding("login" if error.kind == "auth" else "binary", "error", str(error)))
    if not settings.api_key and "CODEX_API_KEY" in os.environ:
        advice = 'To pay with it, give the provider "api_key": "${CODEX_API_KEY}".'
        findings.append(Finding("account", "warning", f"CODEX_API_KEY is set and not passed on. {advice}"))
    return findings


def _version(version: str) -> Finding:
    if binary.is_tested(version):
        return Finding("version", "ok", version)
    return Finding("version", "warning", f"{version} is untested. Veil knows Codex {binary.tested_range()}.")


def _instructions(server: Server) -> list[Finding]:
    # Codex 0.169 has no setting that leaves out the file in its own folder.
    files = [server.home / name for name in ("AGENTS.override.md", "AGENTS.md")]
    found = [file for file in files if file.is_file() and file.stat().st_size]
    return [Finding("prompt", "warning", f"Codex adds {file} to Veil's prompt.") for file in found[:1]]


async def _payer(settings: CodexProvider, server: Server) -> list[Finding]:
    if settings.api_key:
        return [
            Finding("login", "ok", "None is needed."),
            Finding("account", "ok", "The provider's api_key pays, by use."),
        ]
    subscribed = await server.is_subscribed()
    login = Finding("login", "ok", f"Saved for {server.home}.")
    if not subscribed:
        return [login, Finding("account", "ok", "The API key that `codex login` saved pays, by use.")]
    try:
        account = (await server.rpc.request("account/read")).get("account") or {}
    except Refused as error:
        return [login, Finding("account", "warning", f"A ChatGPT plan pays, but which is unknown. {error}")]
    payer = f"The ChatGPT {account.get('planType')} plan of {account.get('email') or 'this login'} pays."
    return [login, Finding("account", "ok", payer)]
