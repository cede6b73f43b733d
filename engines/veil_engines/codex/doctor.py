"""What `veil doctor` reports about a Codex provider. Nothing here asks a model."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from veil.core.engine import Finding
from veil.core.errors import EngineError
from veil.settings.providers import CodexProvider
from veil_engines.codex.rpc import RpcRefused
from veil_engines.codex.server import AppServer


async def examine(
    settings: CodexProvider, cwd: Path, visit: AbstractAsyncContextManager[AppServer]
) -> list[Finding]:
    findings = []
    try:
        async with visit as server:
            findings += [
                Finding("binary", "ok", str(server.program)),
                Finding("version", "ok", server.version),
            ]
            findings += await _model(settings, server) + await _hooks(server, cwd)
            findings += await _payer(settings, server)
    except EngineError as error:
        findings.append(Finding("login" if error.kind == "auth" else "binary", "error", str(error)))
    if not settings.api_key and "CODEX_API_KEY" in os.environ:
        advice = 'To pay with it, give the provider "api_key": "${CODEX_API_KEY}".'
        findings.append(Finding("account", "warning", f"CODEX_API_KEY is set and not passed on. {advice}"))
    return findings


async def _model(settings: CodexProvider, server: AppServer) -> list[Finding]:
    model = settings.model or (await server.configuration())["config"].get("model")
    if not model or server.catalog.find(model):
        return []
    window = server.catalog.usable_window(model, settings.context_window)
    text = (
        f"{model} is not in the catalog of Codex {server.version}. It runs without apply_patch and Codex's "
        f"prompt, and is taken to hold {window:,} tokens. Use a newer Codex, or set context_window."
    )
    return [Finding("model", "warning", text)]


async def _hooks(server: AppServer, cwd: Path) -> list[Finding]:
    try:
        await server.list_hooks(cwd)
    except EngineError as error:
        return [Finding("hooks", "error", str(error))]
    return []


async def _payer(settings: CodexProvider, server: AppServer) -> list[Finding]:
    if settings.api_key:
        return [
            Finding("login", "ok", "None is needed."),
            Finding("account", "ok", "The provider's api_key pays, by use."),
        ]
    subscribed = await server.is_subscribed()
    if server.provider and not server.provider.uses_login:
        payer = f"{server.provider.name}, the model_provider in Codex's config.toml, pays, by use."
        return [Finding("login", "ok", "None is needed."), Finding("account", "ok", payer)]
    login = Finding("login", "ok", f"Saved for {server.home}.")
    if not subscribed:
        return [login, Finding("account", "ok", "The API key that `codex login` saved pays, by use.")]
    try:
        account = (await server.rpc.request("account/read")).get("account") or {}
    except RpcRefused as error:
        return [login, Finding("account", "warning", f"A ChatGPT plan pays, but which is unknown. {error}")]
    payer = f"The ChatGPT {account.get('planType')} plan of {account.get('email') or 'this login'} pays."
    beyond = "credits do, by use" if settings.extra_usage else "Veil hands over, and spends no credits"
    return [login, Finding("account", "ok", f"{payer} Once it is used up, {beyond}.")]
