"""Codex's own terminal UI, attached through Veil to an app-server that has the user's whole set-up."""

import os
import re
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import Process

from veil.core.engine import Site
from veil.core.errors import EngineError, SessionBusy, ungrouped
from veil.core.messages import JsonObject
from veil.core.native import CommandLine, Handover, UiGuard, UiWatcher, Unguarded
from veil.core.tasks import PermissionMode
from veil.process.hooks import TIMEOUT, HookSocket, socket_folder
from veil.settings import programs
from veil.settings.files import read_toml
from veil.settings.providers import CodexProvider
from veil_engines import uis
from veil_engines.codex import lockdown, logfile, native, ui_arguments
from veil_engines.codex.patches import PLACEHOLDERS
from veil_engines.codex.ui_backstop import HOOK, Backstop
from veil_engines.codex.ui_proxy import UiProxy, hook_trust, settings_in
from veil_engines.codex.ui_socket import Peer, connected, listening

_START_SECONDS = 60
_OWN_FILES = re.compile(r"/(\.codex|\.agents)/")
_PROJECT_FILES = ("AGENTS.md", "AGENTS.override.md")
_CODE_MODE = re.compile(r"gpt-(5\.[6-9]|[6-9])")
"""The models that call tools from scripts. For another, the history has plain calls, which any can read."""


class CodexUi:
    def __init__(self, settings: CodexProvider, site: Site) -> None:
        self._settings, self._site = settings, site
        self._home = uis.home(settings, "CODEX_HOME", "~/.codex")
        self._proxy: UiProxy | None = None

    @property
    def mode(self) -> PermissionMode | None:
        return self._proxy.mode if self._proxy else None

    @property
    def parting(self) -> str:
        """Its UI says that the work goes on, and how to reconnect."""
        thread = self._proxy and self._proxy.thread
        return f"Codex's server has ended too. Go on with: veil codex resume {thread}" if thread else ""

    def bare(self, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        settings = self._settings
        found = programs.find(settings.path or "codex") or (not settings.path and programs.bundled_codex())
        if not found:
            missing = f"There is no program at {settings.path}" if settings.path else "Codex is missing"
            advice = "Install it, or Veil's `codex` extra, or correct the provider's `path`."
            raise EngineError("unavailable", f"{missing}. {advice}")
        key = {lockdown.KEY_VARIABLE: settings.api_key} if settings.api_key else {}
        env = uis.environment(settings) | key
        return [str(found), *lockdown.as_flags(self._overrides()), *arguments], env

    async def run(self, watcher: UiWatcher, line: CommandLine, handover: Handover | None) -> int:
        (program, *overrides), env = self.bare(())
        before = self._proxy.settings if self._proxy else {}
        held = handover is not None and handover.held
        guarded = watcher.guard.active or held
        async with AsyncExitStack() as stack:
            stack.enter_context(ungrouped())
            folder = stack.enter_context(socket_folder(self._site.children))
            hooks, address, front = HookSocket(folder), folder / "app.sock", folder / "ui.sock"
            flags = [*overrides, *ui_arguments.for_server(line.given)]
            self._proxy = proxy = UiProxy(address, watcher, handover)
            backstop = Backstop(folder, proxy.answer_hook)
            if guarded:
                flags += lockdown.as_flags(_guarding(hooks, watcher.guard) | backstop.config)
            for name in PLACEHOLDERS:  # which a sandbox that is killed leaves behind
                if not os.path.lexists(self._site.cwd / name):
                    stack.enter_context(self._site.children.drafts(self._site.cwd, f"{name}/"))
            # In this order, so that a call which waits for its hook is still held when the server ends.
            await stack.enter_async_context(hooks.serving(backstop.answer_hook))
            await stack.enter_async_context(backstop.serving())
            serving = self._server([program, "app-server", *flags], env, address)
            proxy.halt = (await stack.enter_async_context(serving)).kill
            arguments = ui_arguments.without_folder(line.given)
            if guarded or handover:
                # It stays, since a thread that has no client is loaded anew, without these options.
                server = await stack.enter_async_context(_client(address))
                proxy.trust = await self._trust(server, line) if guarded else {}
                if handover:
                    thread_id = await self._hand_over(server, watcher, handover, proxy.trust, before)
                    proxy.handed_over(thread_id)
                    arguments = ["resume", thread_id, *line.lasting, *handover.prompt]
            await stack.enter_async_context(uis.unless_lost(hooks))
            await stack.enter_async_context(listening(front, proxy.serve))
            # A subcommand's own -c would hide those before it.
            at = next((n + 1 for n, word in enumerate(arguments[:1]) if word in ("resume", "fork")), 0)
            # Attached, it asks for trust in a folder, and lists that folder's threads, only if it is named.
            ours = [f"--remote=unix://{front}", f"--cd={self._site.cwd}", *overrides]
            argv = [program, *arguments[:at], *ours, *arguments[at:]]
            return await uis.show(self._site, argv, env)

    def _overrides(self) -> JsonObject:
        """The provider's entry. Where it can, it keeps the user's `model_provider`, which a resume needs."""
        settings, file = self._settings, self._home / "config.toml"
        chosen = {"model": settings.model, "model_reasoning_effort": settings.effort}
        values: JsonObject = {key: value for key, value in chosen.items() if value}
        if not (settings.base_url or settings.api_key):
            return values
        config = read_toml(file) if os.access(file, os.F_OK) else {}
        name = str(config.get("model_provider", "openai"))
        key: JsonObject = {"env_key": lockdown.KEY_VARIABLE} if settings.api_key else {}
        entries = config.get("model_providers")
        match entries.get(name) if isinstance(entries, dict) else None:
            case {"base_url": settings.base_url}:
                return values | ({"model_providers": {name: key}} if key else {})
        if name == "openai" and not key:
            return values | {"openai_base_url": settings.base_url}
        provider = {"name": self._site.provider, "base_url": settings.base_url or "https://api.openai.com/v1"}
        provider_entry = provider | (key or {"requires_openai_auth": True})
        return values | {"model_provider": lockdown.PROVIDER, "model_providers.veil": provider_entry}

    @asynccontextmanager
    async def _server(self, argv: list[str], env: dict[str, str], address: Path) -> AsyncIterator[Process]:
        children, null = self._site.children, subprocess.DEVNULL
        async with AsyncExitStack() as stack:
            errors = stack.enter_context(children.scratch()) / "stderr"
            try:
                with errors.open("wb") as file:
                    argv = [*argv, f"--listen=unix://{address}"]
                    spawning = children.spawn(
                        argv, cwd=self._site.cwd, env=env, stdin=null, stdout=null, stderr=file, grace=0.5
                    )
                    process = await stack.enter_async_context(spawning)
            except OSError as error:
                raise EngineError("unavailable", f"Cannot start {argv[0]}: {error.strerror}.") from None
            deadline = anyio.current_time() + _START_SECONDS
            while not address.exists():
                if process.returncode is not None or anyio.current_time() > deadline:
                    said = errors.read_text(errors="replace").strip()[-1000:]
                    raise EngineError("crashed", f"Codex's app-server did not start. {said}")
                await anyio.sleep(0.005)
            yield process

    async def _trust(self, server: Peer, line: CommandLine) -> JsonObject:
        """Codex skips a hook that is not trusted, without a word."""
        if any(re.match(r"\s*hooks\b", word) for word in ui_arguments.for_server(line.given)):
            raise Unguarded("A `-c hooks…` argument and Veil's own hook would replace each other.")
        return await hook_trust(server, str(self._site.cwd))

    async def _hand_over(
        self, server: Peer, watcher: UiWatcher, handover: Handover, trust: JsonObject, before: JsonObject
    ) -> str:
        cwd = self._site.cwd
        loaded = (await server.request("config/read", cwd=str(cwd)))["config"]
        config: JsonObject = {"hooks.state": trust} if trust else {}
        projects = loaded.get("projects") or {}
        known: JsonObject = next(
            (projects[str(each)] for each in (cwd, *cwd.parents) if str(each) in projects), {}
        )
        if not (trusted := known.get("trust_level") == "trusted"):
            # Codex would otherwise write its trust in the folder into config.toml, unasked.
            config["projects"] = {str(each): {"trust_level": "untrusted"} for each in (cwd, *cwd.parents)}
        options = {"cwd": str(cwd), "config": config, "model": self._settings.model}
        if handover.external_id:
            try:
                thread_id = handover.external_id
                opened = await server.request(
                    "thread/resume", threadId=thread_id, excludeTurns=True, **options
                )
            except EngineError as error:  # a thread has one writer, and Codex's daemon keeps those it has had
                raise SessionBusy(f"{str(error).rstrip('.')}.") from None
        else:
            texts = [text for path, text in handover.guidance.items() if not self._reads(path, trusted)]
            instructions = "\n\n".join(filter(None, [loaded.get("developer_instructions"), *texts]))
            opened = await server.request(
                "thread/start", developerInstructions=instructions or None, **options
            )
        thread = opened["thread"]
        if settings := _held(opened, handover.mode) if handover.held else before:
            if "permissions" in settings:
                settings = {key: value for key, value in settings.items() if key != "sandboxPolicy"}
            await server.request("thread/settings/update", threadId=thread["id"], **settings)
        code_mode = _CODE_MODE.match(opened["model"]) is not None
        if items := await anyio.to_thread.run_sync(
            lambda: native.to_items(handover.messages, code_mode=code_mode)
        ):
            await server.request("thread/inject_items", threadId=thread["id"], items=items)
        if not handover.external_id:
            title = next((m.text for m in handover.messages if m.role == "user" and not m.automatic), "")
            name = " ".join(title.split())[:80] or "From Veil"
            await server.request("thread/name/set", threadId=thread["id"], name=name)
        end = {"path": thread["path"], "at": logfile.end(Path(thread["path"]))}
        await watcher.handed_over(thread["id"], handover.position | end)
        return str(thread["id"])

    def _reads(self, path: Path, trusted: bool) -> bool:
        in_project = path.name in _PROJECT_FILES and self._site.cwd.is_relative_to(path.parent)
        own = path.is_relative_to(self._home) or _OWN_FILES.search(str(path)) is not None
        return own or (in_project and trusted)


def _guarding(hooks: HookSocket, guard: UiGuard) -> JsonObject:
    """No hook sees what is typed into a command's terminal, or a search that the provider runs."""
    command = {"type": "command", "command": hooks.guarding, "timeout": TIMEOUT}
    values = {
        "hooks.PreToolUse": [{"hooks": [command, HOOK]}],
        "hooks.UserPromptSubmit": [{"hooks": [command]}],
        "features.unified_exec_tty": False,
    }
    offline = any(tool in ("web_search", "web_fetch") for tool, _ in guard.denied)
    return values | ({"web_search": "disabled"} if offline else {})


def _held(opened: JsonObject, mode: PermissionMode) -> JsonObject:
    """Every command and patch becomes a question. The user's own sandbox stays around them."""
    settings: JsonObject = settings_in(opened) | {"approvalPolicy": "untrusted", "approvalsReviewer": "user"}
    if settings["sandboxPolicy"]["type"] == "readOnly" and mode != "plan":
        settings["sandboxPolicy"] = {"type": "workspaceWrite"}  # or what is accepted would fail all the same
    chosen = {"model": opened["model"], "reasoning_effort": opened.get("reasoningEffort")}
    return settings | {
        "collaborationMode": {"mode": "plan" if mode == "plan" else "default", "settings": chosen}
    }


@asynccontextmanager
async def _client(address: Path) -> AsyncIterator[Peer]:
    async with connected(address) as server, anyio.create_task_group() as group:

        async def drain() -> None:
            async for _ in server.messages():
                pass

        group.start_soon(drain)
        client = {"name": "veil", "version": "1"}
        await server.request("initialize", clientInfo=client, capabilities={"experimentalApi": True})
        yield server
        group.cancel_scope.cancel()
